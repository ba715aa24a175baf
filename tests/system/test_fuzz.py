"""No input to a parser of ours may crash, hang, or raise anything but the error that the docs name."""

import json
import struct

import numpy as np
import pytest
from helpers.fuzzing import Targets
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import strata


def uniform_bytes(seed, length):
    """hypothesis's own lean to zeros, and so to each input's first fields."""
    return np.random.default_rng(seed).bytes(length)


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return Targets(tmp_path_factory.mktemp("fuzz"))


@pytest.mark.parametrize("name", Targets.NAMES)
def test_no_input_gets_past_the_checks(targets, name, slow):
    @settings(
        max_examples=1500 if name == "program" else 120 if slow else 60,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.binary(min_size=4, max_size=24) | st.builds(uniform_bytes, st.integers(0), st.integers(4, 24)))
    def check(data):
        targets(name, data)

    check()


def test_what_fuzzing_has_found(targets):
    folder, path = targets.models[0]
    name = b"general.architecture"
    header = struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, len(name)) + name
    nested = struct.pack("<IQ", 9, 600) + struct.pack("<IQ", 0, 0) * 600
    for value, cause in [
        (struct.pack("<IIQ", 9, 0, 0), "not a string"),
        (struct.pack("<IIQ", 9, 9, 600) + nested * 600, "nested arrays"),
    ]:
        path.with_name("found.gguf").write_bytes(header + value)
        with pytest.raises(strata.ModelFileError, match=cause):
            strata.Model(path.with_name("found.gguf"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["added_tokens"][0]["content"] = 7
    targets.convert_with(folder / "tokenizer.json", json.dumps(tokenizer).encode())
