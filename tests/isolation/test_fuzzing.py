"""A short run of the fuzzer, with a fixed seed."""

import pytest

from tests.isolation.fuzzer.calls import generate_call
from tests.isolation.fuzzer.session import fuzz


def test_a_call_depends_only_on_its_seed_and_index():
    assert all(generate_call(1, index) == generate_call(1, index) for index in range(30))


@pytest.mark.slow
def test_generated_calls_cause_no_crash_hang_or_server_error(tiny):
    report = fuzz(tiny, seed=0, indexes=range(400))

    assert report.faults == []
    for outcome in ("HTTP 200", "HTTP 400", "gRPC OK", "gRPC INVALID_ARGUMENT"):
        assert report.outcomes[outcome] >= 20
