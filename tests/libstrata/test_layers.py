"""Each folder of libstrata includes only those below it."""

import re

import pytest
from helpers import ROOT

BELOW = {
    "engine": {"offload", "program", "sampling", "quant", "base"},
    "offload": {"program", "quant", "base"},
    "cpu": {"program", "quant", "simd", "base"},
    "gpu": {"sampling", "quant", "base"},
    "program": {"quant", "base"},
    "base": set(),
}


@pytest.mark.parametrize("folder", BELOW)
def test_includes_point_downward(folder):
    sources = "".join(path.read_text() for path in (ROOT / "libstrata" / folder).rglob("*.*"))
    assert set(re.findall(r'#include "(\w+)/', sources)) <= BELOW[folder] | {folder}
