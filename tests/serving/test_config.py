"""`--config` and the PHASESPLIT_* variables, on the real commands' flags."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import typer.main

from phasesplit import PhasesplitError
from phasesplit.rpc import credentials
from phasesplit_app.cli.config.command import SERVERS
from phasesplit_app.cli.config.flags import Catalog
from phasesplit_app.cli.config.variables import PREFIX, prefix_of, upper
from phasesplit_app.cli.main import app

ROOT = typer.main.get_command(app)
CATALOG = Catalog.of(ROOT.commands, SERVERS)


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Parse a command line with a file and variables, and return the values that it would get."""
    monkeypatch.chdir(tmp_path)

    def parse(line, file=None, **variables):
        name, *arguments = line.split()
        if file is not None:
            Path("c.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            arguments += ["--config", "c.yaml"]
        with monkeypatch.context() as patch:
            for each, value in variables.items():
                patch.setenv(PREFIX + each, value)
            parent = typer.Context(ROOT)
            values = ROOT.commands[name].make_context(name, arguments, parent).params
        del values["config"]
        return {key: list(each) if type(each) is tuple else each for key, each in values.items()}

    return parse


def test_a_file_and_variables_give_what_the_command_line_gives(parse):
    expected = parse(
        "serve org/model --prefill 2 --ttft 1.5 --quantization int8 --no-prefix-cache --tls-cert a"
        " --allow-no-key --served-model-name no --served-model-name 1.10 --log-level debug"
    )
    file = """
        model: org/model
        prefill: 2
        ttft: 1.5  # Seconds.
        quantization: int8
        prefix-cache: false
        tls-cert: a
        allow-no-key: yes
        served-model-name: [no, 1.10]
        log-level: DEBUG
        decode:
        mixed: null
    """
    variables = {"MODEL": "org/model", "PREFILL": "2", "TTFT": "1.5", "QUANTIZATION": "int8"}
    variables |= {"NO_PREFIX_CACHE": "1", "TLS_CERT": "a", "ALLOW_NO_KEY": "true", "DECODE": ""}
    variables |= {"SERVED_MODEL_NAME": '["no", "1.10"]', "LOG_LEVEL": "debug"}

    assert parse("serve", file) == parse("serve", **variables) == expected != parse("serve m")


def test_a_flag_beats_a_variable_which_beats_the_file(parse):
    section = "port: 5\nrouter:\n  port: 4\n"
    assert parse("router m --port 1", section, ROUTER_PORT="2", PORT="3")["port"] == 1
    assert parse("router m", section, ROUTER_PORT="2", PORT="3")["port"] == 2
    assert parse("router m", section, PORT="3")["port"] == 3
    assert parse("router m", section)["port"] == 4
    assert parse("worker m", section, ROUTER_PORT="2")["port"] == 5
    assert parse("router m", "# Nothing yet.\n")["port"] == 50051
    assert parse("router m", "no-prefix-cache: true", PREFIX_CACHE="on")["prefix_cache"]
    assert parse("router m --mixed c:1", "mixed: [a:1, b:1]")["mixed"] == ["c:1"]


def test_one_file_serves_every_server_command(parse):
    file = """
        model: m
        dtype: float32
        max-queued: 7
        serve: {prefill: 3}
        worker:
        router:
          prefill: &both
            - a:1
            - "[::1]:2"
          decode: *both
    """
    assert (parse("serve", file)["prefill"], parse("serve", file)["max_queued"]) == (3, 7)
    assert parse("worker", file)["dtype"] == "float32"
    assert parse("router", file)["decode"] == ["a:1", "[::1]:2"]
    assert parse("router", CONFIG="c.yaml")["prefill"] == ["a:1", "[::1]:2"]
    assert parse("router m", MIXED="[::1]:2")["mixed"] == ["[::1]:2"]


def test_a_flag_may_have_the_name_of_a_command(parse):
    assert str(parse("loadtest", "report: a.html")["report"]) == "a.html"


@pytest.mark.parametrize(
    "file",
    [
        b"\xef\xbb\xbf---\r\nmax-queued: 7\r\n",
        "max-queued: 7".encode("utf-16"),
        "MAX_QUEUED: '7'",
        "--max-queued: 7",
        '{"max-queued": 7}',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(parse, file):
    assert parse("router m", file)["max_queued"] == 7


def test_a_tilde_is_the_home_folder(parse):
    assert Path(parse("worker m", "kv-cache-dir: ~/kv")["kv_cache_dir"]) == Path.home() / "kv"


def test_the_variables_of_kubernetes_services_are_ignored(parse, capsys):
    links = {}
    for service in ("", "ROUTER_", "HTTP_"):
        links |= {f"{service}PORT": "tcp://10.0.0.1:80", f"{service}PORT_80_TCP_PORT": "80"}
        links |= {f"{service}SERVICE_HOST": "10.0.0.1", f"{service}SERVICE_PORT": "80"}

    assert parse("router m", **links) == parse("router m")
    assert capsys.readouterr().err == ""
    assert parse("router m", "port: 7", **links)["port"] == 7


@pytest.mark.parametrize("line", ["scale --decode 2", "loadtest", "generate a", "status"])
def test_a_servers_variables_do_not_reach_other_commands(parse, line):
    Path("server.yaml").write_text("prefill: 4\nttft: 2\napi-key-file: keys\n")
    variables = {"PREFILL": "4", "TTFT": "2", "MODEL": "m", "API_KEY_FILE": "keys"}

    assert parse(line, CONFIG="server.yaml", **variables) == parse(line)


def test_other_commands_have_their_own_variables_and_files(parse):
    assert parse("status", ADDRESS="a:1")["address"] == "a:1"
    assert parse("scale", SCALE_PREFILL="4")["prefill"] == 4
    assert parse("loadtest", "ttft: 2")["ttft"] == 2
    assert parse("loadtest", LOADTEST_CONFIG="c.yaml")["ttft"] == 2


def test_no_variable_has_two_meanings():
    plain = {PREFIX + upper(key) for flags in CATALOG.by_command.values() for key in flags}
    own = [prefix_of(n) + upper(key) for n, flags in CATALOG.by_command.items() for key in flags]
    released = [value for name, value in vars(credentials).items() if name.endswith("_VARIABLE")]

    assert [name for name, uses in Counter([*plain, *own, *released]).items() if uses > 1] == []


def test_a_server_says_what_it_took_from_where_and_warns_of_a_typo(parse, capsys):
    parse("router m --port 1", "port: 2\nttft: 3", HOST="::1", MAX_QUEUD="4", VERSION="5")

    assert capsys.readouterr().err.splitlines() == [
        "PHASESPLIT_MAX_QUEUD is ignored. Did you mean PHASESPLIT_MAX_QUEUED?",
        "From the environment: PHASESPLIT_HOST",
        "From c.yaml: ttft",
    ]


ALIAS_BOMB = "served-model-name: &a0 [a, a]\n" + "".join(
    f"key{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 40)
)
BAD_FILES = {
    "port: 1\nmax-queud: 4": r"line 2: serve has no flag 'max-queud' .*'4'.*max-queued\?",
    "colour: red": "no flag 'colour'.*phasesplit serve --help",
    "max-tokens: 4": "belongs under `generate:`",
    "api-key: hunter2": "^(?!.*hunter2).*Did you mean api-key-file",
    "worker:\n  max-queued: 4": "line 2: worker has no flag 'max-queued'.*`router:`",
    "wroker:\n  port: 4": r"Did you mean worker\?",
    "router: 4": "router is the value '4'. It must be a section",
    "\nprefill: many": "line 2: prefill is 'many'.*integer",
    "prefill: true": "prefill is 'true'.*integer",
    "port: 70000": "port is '70000'.*65535",
    "ttft: nan": "ttft is 'nan'.*86400",
    "policy: fast": "policy is 'fast'.*adaptive",
    "port: [1, 2]": r"port is \['1', '2'\]. It takes one value",
    "port: {a: 1}": "port has a mapping",
    "prefix-cache: maybe": "prefix-cache is 'maybe'. It must be true or false",
    "prefix-cache: on\nno-prefix-cache: on": "line 2.*prefix-cache sets the same flag",
    "port: 1\nport: 2": "line 2: port is already set on line 1",
    "config: other.yaml": "cannot include another",
    "worker: &w {port: 1}\nrouter: {<<: *w}": "Merge keys",
    "port=1": "expected lines of `flag: value`",
    "[a]: 1": "a key must be a flag's name",
    "port: 1\nhost: 'a\nttft: 2": 'line 2: cannot read "host: \'a" as YAML',
    "router:\n\tport: 1": "line 2.*Use spaces",
    "router:\n\xa0\xa0port: 1": "line 2.*no-break space",
    "port: 1\n---\nport: 2": "single document",
    "port: *a": "undefined alias",
    'tls-cert: "a\\0"': "tls-cert has the value",
    'tls-cert: "\\UFFFFFFFF"': "not plain text",
    b"host: caf\xe9": "Save it as UTF-8",
    "port: !!python/object/apply:os.getpid []": "It takes one value",
    "port: " + "[" * 60_000: "limit of 4 levels",
    "#" * 70_000: "limit of 65536 bytes",
    "served-model-name: &a [*a]": "has a list where",
    f"served-model-name: [&a {'a' * 30_000}{', *a' * 5000}]": "limit of 65536 characters",
    ALIAS_BOMB: "no flag 'key1' \\(a list\\)",
}


@pytest.mark.parametrize("file", BAD_FILES, ids=[repr(each[:24]) for each in BAD_FILES])
def test_a_bad_file_gives_a_short_error_that_says_where(parse, file):
    with pytest.raises(PhasesplitError, match=BAD_FILES[file]) as raised:
        parse("serve m", file)
    assert str(raised.value).startswith("c.yaml")
    assert len(str(raised.value)) < 300


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PORT": "http"}, "PHASESPLIT_PORT is 'http'.*integer"),
        ({"SERVE_PREFIX_CACHE": "2"}, "PHASESPLIT_SERVE_PREFIX_CACHE is '2'.*true or false"),
        ({"SERVED_MODEL_NAME": "['a']"}, "A list must be JSON"),
        ({"CONFIG": "missing.yaml"}, "missing.yaml: No such file"),
        ({"CONFIG": "/dev/zero"}, "larger than the limit"),
    ],
)
def test_a_bad_variable_gives_an_error_with_its_value(parse, variables, message):
    with pytest.raises(PhasesplitError, match=message):
        parse("serve m", **variables)


def test_a_bad_flag_is_not_blamed_on_the_file(parse):
    with pytest.raises(typer.BadParameter):
        parse("serve m --port x", "port: 1")


def test_a_child_process_logs_at_its_parents_level():
    child = "from phasesplit_app import logs; logs.configure_logging(); print(logs.log_level())"
    parent = f"""
import subprocess, sys
from phasesplit_app import logs
logs.configure_logging(logs.LogLevel.DEBUG)
subprocess.run([sys.executable, "-c", {child!r}])
"""
    result = subprocess.run([sys.executable, "-c", parent], capture_output=True, text=True)

    assert result.stdout == "debug\n"
    assert len(set(re.findall(r"DEBUG \S+\[(\d+)\]", result.stderr))) == 2


@pytest.mark.parametrize("given", [{"file": "api-key-file:"}, {"API_KEY_FILE": ""}])
def test_an_empty_key_file_setting_does_not_start_an_open_server(parse, given):
    with pytest.raises(PhasesplitError, match=r"(?i)api.key.file is empty"):
        parse("serve org/model", **given)


def test_broken_yaml_does_not_show_a_key(parse):
    with pytest.raises(PhasesplitError, match="cannot read the line as YAML") as refusal:
        parse("serve org/model", 'api-key: "sk-private')
    assert "private" not in str(refusal.value)
