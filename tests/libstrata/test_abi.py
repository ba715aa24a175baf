"""The installed libraries as a C programmer meets them."""

import re

from helpers.native import build, run, tool
from helpers.systems import WINDOWS

from strata._binding.native import DIRECTORY, ENGINE_LIBRARY, library_name


def exports(library):
    if WINDOWS:
        return set(re.findall(r"^ +\d+ +0x\w+ +(\S+)$", run(tool("objdump"), "-p", library), re.MULTILINE))
    return set(run(tool("nm"), "--dynamic", "--defined-only", "--format=just-symbols", library).split())


def test_a_c99_program_drives_the_engine_which_prints_nothing(tmp_path):
    assert run(build("abi", DIRECTORY, tmp_path)) == ""


def test_the_engine_exports_what_its_header_declares_and_no_more():
    header = (DIRECTORY / "include" / "strata.h").read_text()
    declared = set(re.findall(r"^STRATA_API \w+ (strata_\w+)\(", header, re.MULTILINE))
    assert exports(ENGINE_LIBRARY) == declared


def test_each_backend_exports_one_function():
    found = {frozenset(exports(library)) for library in DIRECTORY.glob(library_name("*"))}
    assert found == {frozenset(["strata_backend_open"])}
