"""The installed libraries as a C programmer meets them."""

import re

from helpers.native import build, run, tool

from strata._binding.native import DIRECTORY


def exports(library):
    return set(run(tool("nm"), "--dynamic", "--defined-only", "--format=just-symbols", library).split())


def test_a_c99_program_drives_the_engine_which_prints_nothing(tmp_path):
    assert run(build("abi", DIRECTORY, tmp_path)) == ""


def test_the_engine_exports_what_its_header_declares_and_no_more():
    header = (DIRECTORY / "include" / "strata.h").read_text()
    declared = set(re.findall(r"^STRATA_API \w+ (strata_\w+)\(", header, re.MULTILINE))
    assert exports(DIRECTORY / "libstrata.so") == declared


def test_each_backend_exports_one_function():
    found = {frozenset(exports(library)) for library in DIRECTORY.glob("libstrata-*.so")}
    assert found == {frozenset(["strata_backend_open"])}
