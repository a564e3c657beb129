"""A client's connection settings: the address, the API key, TLS and the proxy."""

import math
import os
from pathlib import Path

import grpc

from phasesplit.client.requests import checked_timeout
from phasesplit.core.errors import InvalidRequest, StartupError
from phasesplit.rpc.channels import CHANNEL_OPTIONS, uses_proxy
from phasesplit.rpc.credentials import API_KEY_VARIABLE, bearer, read_authority, read_keys

Tls = bool | str | os.PathLike[str]
RESUME_FOR_S = 60.0


class Connection:
    """Opens channels to one router, and holds the state that a client's requests share."""

    def __init__(
        self, address: str, api_key: str | None, tls: Tls, resume_for_s: float | None = 0
    ) -> None:
        self.address = address
        limit_s = checked_timeout(resume_for_s, "resume_for")
        self.resume_for_s = math.inf if limit_s is None else limit_s
        # `has_answered` means that the server has replied at least once, so the address is right.
        self.has_answered = self.is_closed = False
        proxy = {"grpc.enable_http_proxy": int(uses_proxy(address))}
        self._options = list((dict(CHANNEL_OPTIONS) | proxy).items())
        self._credentials = None
        try:
            if api_key is None and os.environ.get(API_KEY_VARIABLE):
                api_key = read_keys(API_KEY_VARIABLE)[0]
            self.metadata = bearer(api_key)
            if tls:
                authority = None if tls is True else read_authority(Path(tls))
                self._credentials = grpc.ssl_channel_credentials(authority)
        except StartupError as error:
            raise InvalidRequest(str(error)) from None

    def open(self) -> grpc.Channel:
        if self._credentials:
            return grpc.secure_channel(self.address, self._credentials, self._options)
        return grpc.insecure_channel(self.address, self._options)

    def open_async(self) -> grpc.aio.Channel:
        if self._credentials:
            return grpc.aio.secure_channel(self.address, self._credentials, self._options)
        return grpc.aio.insecure_channel(self.address, self._options)
