"""Advice for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing_extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"{error}: run `pip install 'strata-llm[{name}]'`"
        raise ModuleNotFoundError(advice, name=error.name) from error
