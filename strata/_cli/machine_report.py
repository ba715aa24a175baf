"""The lines about the machine that reports begin with."""

import platform
from collections.abc import Iterator
from importlib import metadata

from strata._binding.engine import machine
from strata._binding.native import lib
from strata._support import host
from strata._support.sizes import show_bytes


def version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} missing"


def describe_strata() -> str:
    abi = lib.strata_abi_version()
    return f"{version('strata-llm')}, ABI {abi >> 16}.{abi & 0xFFFF}"


def describe_host() -> Iterator[str]:
    found = machine()
    yield f"Python {platform.python_version()} on {platform.platform()}"
    processor = host.machine.processor_name()
    yield f"{processor}: {found.threads} threads and {show_bytes(found.memory)} of memory may be used"
    if found.free_commit:
        yield f"{show_bytes(found.free_commit)} is left below the commit limit"
