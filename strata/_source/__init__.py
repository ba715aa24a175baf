"""From whatever names a model to a GGUF file on disk."""

from strata._source.lookup import resolve

__all__ = ["resolve"]
