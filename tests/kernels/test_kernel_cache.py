"""The cache of compiled kernels on disk. Each test has a folder of its own."""

import errno

import pytest
from numba import types
from numba.core.caching import IndexDataCacheFile

from phasesplit.kernels.cpu import jit


def triple(value):
    return 3 * value


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "CACHE_FOLDER", tmp_path)
    return tmp_path


def run_kernel():
    """Return the result, and whether the code came from the cache."""
    compiled = jit.kernel(triple)
    return compiled(5), bool(compiled.stats.cache_hits)


def run_c_function():
    compiled = jit.compile_for_c(triple, types.int64(types.int64))
    return compiled.ctypes(5), bool(compiled.cache_hits)


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("run", [run_kernel, run_c_function])
@pytest.mark.parametrize("suffix", [".nbi", ".nbc"], ids=["index", "code"])
def test_a_damaged_file_is_compiled_again_and_replaced(folder, run, suffix):
    assert run() == (15, False)
    (file,) = folder.rglob(f"*{suffix}")

    for damage in (lambda _: b"", lambda old: old[:-20], lambda old: bytes(len(old)), flip_a_bit):
        file.write_bytes(damage(file.read_bytes()))
        assert [run(), run()] == [(15, False), (15, True)]


def test_code_that_was_compiled_for_other_types_is_never_run(folder):
    compiled = jit.kernel(triple)
    assert (compiled(5), compiled(0.5)) == (15, 1.5)
    for_integers, for_floats = sorted(folder.rglob("*.nbc"))
    for_floats.replace(for_integers)

    assert run_kernel() == (15, False)


def test_a_kernel_runs_when_the_disk_is_too_full_to_cache_it(folder, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", fail)
    assert run_kernel() == (15, False)
