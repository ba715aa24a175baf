"""The modules for the system that this is."""

import sys

if sys.platform == "win32":
    from strata._support.windows import children, files, gpus, machine, terminal
else:
    from strata._support.linux import children, files, gpus, machine, terminal

__all__ = ["children", "files", "gpus", "machine", "terminal"]
