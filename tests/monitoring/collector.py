"""A mock OTLP collector on loopback, which decodes spans with the official protobufs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.cluster import eventually


def attributes(message):
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes
    }


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.resource, self.headers = [], {}, {}
        self.answers = threading.Event()
        """While it is cleared, an export hangs."""
        self.answers.set()
        self._grpc = grpc.server(ThreadPoolExecutor(4))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_address = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if is_known := self.path == "/v1/traces":
                    request = trace_service_pb2.ExportTraceServiceRequest.FromString(body)
                    collector.add(request, self.headers)
                self.send_response(200 if is_known else 404)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"

    def Export(self, request, context):
        self.add(request, context.invocation_metadata())
        return trace_service_pb2.ExportTraceServiceResponse()

    def add(self, request, headers):
        self.headers = dict(headers)
        self.answers.wait()
        for batch in request.resource_spans:
            self.resource = attributes(batch.resource)
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]

    def trace(self, trace_id):
        """A trace's spans by name. The call's own span is the last to be sent."""

        def found():
            spans = {each.name: each for each in self.spans if each.trace_id.hex() == trace_id}
            return "llm_request" in spans and spans

        return eventually(found)

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answers.set()
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()
