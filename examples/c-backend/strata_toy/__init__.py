from pathlib import Path

from strata.backends import NativeBackend


def open_device(index: str = "0") -> NativeBackend:
    """For `device="toy"` or "toy:1"."""
    return NativeBackend(Path(__file__).with_name("libtoy.abi3.so"), int(index))
