"""Output files: a failed write loses neither the earlier file nor another output."""

import errno
import os
import resource
import stat
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest

from phasesplit import PhasesplitError
from phasesplit_app.files.lines import FileError
from phasesplit_app.files.outputs import independent_outputs, write_output
from tests.support.cluster import run
from tests.support.mock_openai import MockOpenAi
from tests.support.processes import COMMAND, assert_short_error, phasesplit

SAVED = Path(__file__).parents[1] / "saved"
FULL_DISK = Path("/dev/full")
pytestmark = pytest.mark.skipif(not FULL_DISK.exists(), reason="It needs Linux's /dev/full.")


def test_a_write_that_fails_part_way_keeps_the_earlier_file(tmp_path):
    (output := tmp_path / "saved.json").write_text("earlier")

    def limit_file_size():  # The kernel then cuts a write short, as when a disk fills up.
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    flags = ("--dry-run", "--json", output)
    done = phasesplit("loadtest", *flags, preexec_fn=limit_file_size, env=environment)

    assert_short_error(done, "saved.json: it cannot be written: File too large")
    assert output.read_text() == "earlier"
    assert list(tmp_path.iterdir()) == [output]


def test_a_full_disk_that_shows_only_on_syncing_keeps_the_earlier_file(tmp_path, monkeypatch):
    (output := tmp_path / "saved.json").write_text("earlier")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))

    with pytest.raises(FileError, match="No space left"):
        write_output(output, b"new")

    assert output.read_text() == "earlier"


def test_a_replaced_file_keeps_its_permissions_and_the_link_to_it(tmp_path):
    (output := tmp_path / "saved.json").write_text("earlier")
    output.chmod(0o600)
    (link := tmp_path / "latest.json").symlink_to(output)

    write_output(link, b"new")

    assert (link.is_symlink(), output.read_text()) == (True, "new\n")
    assert stat.S_IMODE(output.stat().st_mode) == 0o600


def test_a_file_that_cannot_be_replaced_is_written_in_place(tmp_path, monkeypatch):
    (output := tmp_path / "mounted.json").write_text("earlier")
    monkeypatch.setattr(Path, "replace", Mock(side_effect=OSError(errno.EBUSY, "Busy")))

    write_output(output, b"new")

    assert [path.read_text() for path in tmp_path.iterdir()] == ["new\n"]


def test_every_failed_output_is_named(tmp_path):
    paths = (FULL_DISK, tmp_path / "good", tmp_path / "no" / "folder")

    failure = pytest.raises(PhasesplitError, match=r"/dev/full: .*No space.*no/folder: ")
    with failure, independent_outputs() as write:
        written = [write(path, b"new") for path in paths]

    assert written == [False, True, False]


def test_a_load_test_shows_its_metrics_and_writes_its_report_when_its_json_fails(tmp_path):
    mock, report = run(MockOpenAi(ttft_s=0, gap_s=0).__aenter__()), tmp_path / "report.html"
    try:
        outputs = ("--json", FULL_DISK, "--report", report)
        done = phasesplit("loadtest", mock.url, "--requests", 1, *outputs)
    finally:
        run(mock.__aexit__())

    assert done.returncode == 1
    assert done.stderr.endswith("/dev/full: it cannot be written: No space left on device.\n")
    assert "TTFT" in done.stdout
    assert report.read_text().rstrip().endswith("</html>")


def test_a_plan_writes_its_report_when_its_json_fails(tmp_path):
    flags = "--machines 2 --prompt-tokens 30 --output-tokens 2 --requests 10 --ttft 0.5"
    outputs = ("--json", FULL_DISK, "--report", report := tmp_path / "report.html")

    done = phasesplit("plan", "--profile", SAVED / "profile-1.json", *flags.split(), *outputs)

    assert_short_error(done, "/dev/full: it cannot be written")
    assert report.read_text().rstrip().endswith("</html>")


def test_a_full_stdout_gives_one_error():
    with FULL_DISK.open("w") as full:
        line = [*COMMAND, "loadtest", "--dry-run", "--json", "-"]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, check=False)

    assert done.returncode == 1
    assert done.stderr.endswith("error: -: it cannot be written: No space left on device.\n")
