"""The format of key files, and reloading them."""

import logging
import os
from pathlib import Path

import pytest

from phasesplit.core.errors import StartupError
from phasesplit.rpc.credentials import (
    ADMIN_KEY_VARIABLE,
    API_KEY_VARIABLE,
    read_keys,
    read_keys_with_settings,
)
from phasesplit.rpc.key_list import KeySettings, parse_keys
from phasesplit_app.cli.access import _api_access
from phasesplit_app.key_reload import KeyFiles

SEARCH = KeySettings("search", 60, 9000)


@pytest.mark.parametrize(
    "content",
    [
        "a,b name=search rpm=60 tpm=9000\nc==",
        "a , b\ttpm=9000  rpm=60\tname=search # rotating, until May\nc== # no name\n",
        "\ufeff# keys\r\na name=search rpm=60 tpm=9000\r\n\r\nb name=search rpm=60 tpm=9000\r\nc==",
    ],
)
def test_keys_may_have_a_name_and_limits(content):
    keys = parse_keys(content.encode(), "keys", allows_settings=True)
    assert list(keys.items()) == [("a", SEARCH), ("b", SEARCH), ("c==", KeySettings())]


def test_the_variable_takes_settings_too_and_a_client_sends_only_the_key(monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "a name=search rpm=60 tpm=9000")
    assert read_keys_with_settings(API_KEY_VARIABLE) == {"a": SEARCH}
    assert read_keys(API_KEY_VARIABLE) == ("a",)
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, "a name=ops rpm=1")
    with pytest.raises(StartupError, match="Only API keys"):
        read_keys(ADMIN_KEY_VARIABLE)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("search SECRET", "Cannot read line 2"),
        ("SECRET name=x rmp=5", "Cannot read line 2"),
        ("SECRET name=two words", "Cannot read line 2"),
        ("name=x SECRET", "in place of a key on line 2"),
        ("SECRET,name=x,rpm=5", "in place of a key on line 2"),
        ("SECRET, Name=x", "in place of a key on line 2"),
        ("SECRET name=x tpm=100,000", "line 2.*tpm=.*no commas"),
        ("SECRET name=x rpm=0", "line 2.*rpm=.*above 0"),
        ("SECRET name=x rpm=1 rpm=2", "line 2.*once"),
        ('SECRET name="x"', "line 2.*name=.*letters"),
        ("SECRET name=team#1 rpm=5", "line 2.*name=.*letters"),
        ("SECRET rpm=5", "line 2.*needs name="),
        ("SECRET name=first rpm=5", "line 2.*other limits"),
        ("SECRET-1 name=second", "line 2.*other settings"),
        ("SECRET name=SECRET", "is also a key"),
        ("SECRETé", "line 2.*ASCII"),
    ],
)
def test_a_mistake_is_named_by_its_line_and_shows_no_key(line, message):
    with pytest.raises(StartupError, match=message) as refusal:
        parse_keys(f"SECRET-1 name=first\n{line}\n".encode(), "keys", allows_settings=True)
    assert "SECRET" not in str(refusal.value)


@pytest.fixture
def files(tmp_path, caplog):
    caplog.set_level(logging.INFO, "router.keys")
    (tmp_path / "api").write_text("old-key name=search\n")
    (tmp_path / "admin").write_text("admin-key\n")
    files = KeyFiles(_api_access(tmp_path / "api", tmp_path / "admin"))
    assert changes(files) == []
    return files


def changes(files):
    return [access for _ in range(4) if (access := files.poll())]


def test_a_change_is_loaded_once_it_has_stopped_changing(files, tmp_path, caplog):
    (tmp_path / "api").write_text("new-key name=search\n")
    assert files.poll() is None
    (tmp_path / "api").write_text("new-key name=search\nthird name=ads rpm=5\n")
    (tmp_path / "admin").write_text("new-admin-key\n")
    (access,) = changes(files)

    assert (access.api_keys, access.admin_keys) == (("new-key", "third"), ("new-admin-key",))
    assert access.key_settings["third"] == KeySettings("ads", 5)
    assert caplog.messages == ["Reloaded the keys: 3 added, 2 removed, 3 in all."]


def test_a_secret_that_kubernetes_swaps_by_a_symbolic_link_is_loaded(tmp_path):
    for version in ("one", "two"):
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys").write_text(f"key-{version}")
    (tmp_path / "..data").symlink_to("one")
    (tmp_path / "keys").symlink_to("..data/keys")
    files = KeyFiles(_api_access(tmp_path / "keys"))
    assert changes(files) == []
    (tmp_path / "next").symlink_to("two")
    (tmp_path / "next").replace(tmp_path / "..data")
    assert [each.api_keys for each in changes(files)] == [("key-two",)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        ("", "holds no key"),
        ("old-key name=search\nnew-k", "half-written"),
        ("old-key name=search rpm=\n", "line 1"),
        ("\0" * 20 + "\n", "line 1"),
        ("admin-key\n", "also an API key"),
    ],
)
def test_a_broken_file_keeps_the_old_keys_and_logs_one_line(
    files, tmp_path, caplog, content, message
):
    path = tmp_path / "api"
    path.unlink() if content is None else path.write_text(content)
    assert changes(files) == []
    (line,) = caplog.messages
    assert message in line
    assert "-key" not in line.replace(str(tmp_path), "")

    path.write_text("new-key\n")
    assert [each.api_keys for each in changes(files)] == [("new-key",)]


def test_a_pipe_is_not_read_again():
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        pipe.write("key\n")
    with os.fdopen(reading):
        access = _api_access(Path(f"/dev/fd/{reading}"))
        assert (access.api_keys, KeyFiles(access).paths) == (("key",), [])


def test_a_renamed_file_needs_no_newline_and_a_broken_one_holds_up_no_other(files, tmp_path):
    (tmp_path / "admin").unlink()
    (tmp_path / "next").write_text("new-key")
    (tmp_path / "next").replace(tmp_path / "api")
    assert [(each.api_keys, each.admin_keys) for each in changes(files)] == [
        (("new-key",), ("admin-key",))
    ]
