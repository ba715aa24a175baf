"""What reports say of the machine."""

import platform
import re
import signal
from contextlib import suppress
from pathlib import Path


def processor_name() -> str:
    """Only the architecture, where Linux gives no name, as on Arm."""
    with suppress(OSError):
        listing = Path("/proc/cpuinfo").read_text("utf-8")
        if found := re.search(r"^model name\s*: (.*)", listing, re.MULTILINE):
            return found[1]
    return platform.machine()


def advice() -> list[str]:
    """On settings of the system that stand in strata's way."""
    return []


def describe_ending(status: int) -> str:
    """Such as "status 1" or "Segmentation fault"."""
    if status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    return f"status {status}"
