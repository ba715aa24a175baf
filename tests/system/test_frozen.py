"""Released names and layouts stay as they are, and code built for another version 1 of the ABI runs."""

import re

import frozen
import pytest
from helpers import ROOT
from helpers.native import build, build_backend, run

import strata
from strata._binding.native import DIRECTORY
from strata.backends import NativeBackend
from strata.testing import check_backend

VERSION_1 = frozen.HERE / "v1"
TOY = ROOT / "examples" / "c-backend" / "toy.c"
MODEL_CHECKS = "model/logits", "model/offloaded experts"


@pytest.mark.parametrize("name", frozen.LISTS)
def test_the_pinned_list_is_current(name):
    pinned = (frozen.HERE / name).read_text().splitlines()
    assert list(frozen.LISTS[name]()) == pinned, "if this only adds, run `python -m tests.frozen`"


def test_everything_in_version_1_still_holds():
    old, new = (set(frozen.abi(headers)) for headers in (VERSION_1, strata.get_include()))
    growing = {line.partition(".")[0] for line in old if ".size at 0" in line} - {"strata_op"}
    may_change = rf"sizeof ({'|'.join(growing)}) |STRATA_ABI_(MINOR|VERSION) |\w+\.reserved "
    assert [line for line in old - new if not re.match(may_change, line)] == []


def headers_with(folder, *edits):
    """Those of version 1, as another version might have them."""
    texts = {path.name: path.read_text() for path in VERSION_1.iterdir()}
    for pattern, replacement in edits:
        edited = {name: re.sub(pattern, replacement, text, flags=re.DOTALL) for name, text in texts.items()}
        assert edited != texts, pattern
        texts = edited
    for name, text in texts.items():
        (folder / name).write_text(text)
    return folder


GROWING = "device|device_info|config|engine_info|machine|sampling|work|backend|host|batch|offload"
VERSIONS = {
    "the same": [],
    # Each lacks the last fields that the programs here do not use.
    "older": [
        (r"  /\* Optional\. Allocates.*?(\} strata_backend;)", r"\1"),
        (r"  uint32_t upcoming;.*?(\} strata_work;)", r"\1"),
        (r"  uint32_t drafters;.*?(\} strata_sampling;)", r"\1"),
        (r"  uint64_t page_limit;.*?(\} strata_device;)", r"\1"),
        (r"  uint32_t flags;\n  uint32_t slice_rows;.*?(\} strata_config;)", r"\1"),
        (r"  uint64_t experts, .*?(\} strata_engine_info;)", r"\1"),
    ],
    "newer": [
        (rf"(\}} strata_({GROWING});)", r"uint64_t later[5]; \1"),
        ("STRATA_ABI_MINOR = 0", "STRATA_ABI_MINOR = 7"),
    ],
}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_c_client_runs(version, tmp_path):
    assert run(build("abi", DIRECTORY, tmp_path, headers=headers_with(tmp_path, *VERSIONS[version]))) == ""


def build_toy(headers, folder):
    """It claims the version of the headers."""
    source = folder / "toy.c"
    source.write_text(
        TOY.read_text().replace("abi_version = 1 << 16 | 0", "abi_version = STRATA_ABI_VERSION")
    )
    return build_backend(source, headers, folder / "toy.so")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_c_plug_in_runs(version, tmp_path):
    library = build_toy(headers_with(tmp_path, *VERSIONS[version]), tmp_path)
    report = check_backend(NativeBackend(library), checks=MODEL_CHECKS)
    assert [result.status for result in report.results] == ["passed"] * len(MODEL_CHECKS)


def test_a_plug_in_of_a_newer_major_version_is_refused_with_both_numbers(mini_path, tmp_path):
    headers = headers_with(tmp_path, ("STRATA_ABI_MAJOR = 1", "STRATA_ABI_MAJOR = 2"), *VERSIONS["newer"])
    library = build_toy(headers, tmp_path)
    with pytest.raises(strata.BackendError, match=r"built for ABI version 2\.7, .* has version 1\.\d"):
        strata.Model(mini_path, device=NativeBackend(library))
