"""Plug-in backends. A backend takes the ops that it wants, and the CPU backend runs the rest."""

from strata.backends._interface import Backend, Kernel, NativeBackend, Op, Span, Step, Weight
from strata.backends._numpy import NumpyBackend
from strata.backends._registry import register

__all__ = ["Backend", "Kernel", "NativeBackend", "NumpyBackend", "Op", "Span", "Step", "Weight", "register"]
