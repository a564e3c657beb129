"""One server that uses every dependency. `make check-oldest` runs this on their oldest versions."""

import json
import shutil
from urllib.request import urlopen

from openai import OpenAI
from tokenizers import Tokenizer

from phasesplit import Client
from phasesplit.model import source
from tests.support.models.checkpoints import REAL_MODEL, edit_json
from tests.support.processes import Server, phasesplit

PROMPT = "The capital of France is"


def test_serve_answers_over_both_apis(tmp_path):
    folder = source.locate(REAL_MODEL)
    source.fetch_weights(REAL_MODEL, folder)
    model = shutil.copytree(folder, tmp_path / "model")
    # As in DeepSeek-R1-Distill-Llama, a byte-level tokenizer that claims to be Llama's.
    edit_json(model / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    config = tmp_path / "server.yaml"
    config.write_text(f"model: {model}\nport: 0\nserved-model-name: smol\npolicy: static\n")

    with Server("serve", "--config", config) as server, Client(server.address) as client:
        reply = client.generate(PROMPT, max_tokens=8, temperature=0)
        assert reply.text.startswith(" Paris")
        assert reply.text == tokenizer.decode(reply.token_ids)
        assert reply.usage.prompt_tokens == len(tokenizer.encode(PROMPT).ids)
        assert reply.route.kv_bytes > 0

        schema = {"type": "object", "properties": {"is_true": {"type": "boolean"}}}
        schema |= {"required": ["is_true"], "additionalProperties": False}
        with OpenAI(base_url=f"{server.url}/v1", api_key="none") as openai:
            answer = openai.chat.completions.create(
                model="smol",
                messages=[{"role": "user", "content": "Is Paris in France?"}],
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": schema},
                },
                temperature=0,
                max_tokens=40,
            )
        assert list(json.loads(answer.choices[0].message.content)) == ["is_true"]
        with urlopen(f"{server.url}/metrics") as metrics:
            assert b"phasesplit_" in metrics.read()

        report = tmp_path / "report.html"
        workload = ("--requests", 3, "--prompt-tokens", 16, "--output-tokens", 4, "--rate", 10)
        result = phasesplit("loadtest", f"grpc://{server.address}", *workload, "--report", report)
        assert result.returncode == 0, result.stderr
        assert "image/svg+xml" in report.read_text()
        assert "decode-0" in phasesplit("status", "--address", server.address).stdout
        assert "Traceback" not in server.log


def test_every_command_shows_its_help():
    listing = phasesplit("--help")
    assert "serve" in listing.stdout, listing.stderr
    for command in ("serve", "loadtest", "plan"):
        assert "--config" in phasesplit(command, "--help").stdout
