"""Backends written in Python. A backend takes the ops that it wants, and the CPU backend runs the rest."""

from strata.backends._interface import Backend, Kernel, Op, Span, Step, Weight
from strata.backends._numpy import NumpyBackend

__all__ = ["Backend", "Kernel", "NumpyBackend", "Op", "Span", "Step", "Weight"]
