"""The CPU's products, compiled for instruction sets that few servers still have."""

import pytest

from phasesplit.kernels.cpu import jit
from tests.kernels.test_avx512 import check_products_for


@pytest.mark.skipif(not jit.HAS_AVX512, reason="this processor cannot run all of them")
@pytest.mark.parametrize(
    ("processor", "features", "tests"),
    [
        ("skylake-avx512", "+avx2,+avx512f,+avx512bw", "rounded_inputs and (int8 or MXFP4)"),
        ("ivybridge", "+avx,+f16c", "rounded_inputs and MXFP4"),
    ],
    ids=["AVX-512 without VNNI", "portable"],
)
def test_products_are_right_on_older_processors(tmp_path, processor, features, tests):
    check_products_for(tmp_path, processor, features, tests)
