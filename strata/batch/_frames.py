"""The rows of other libraries' tables. They are known by their methods, so that none has to be imported."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

_BATCH_ROWS = 256  # are turned into Python's objects at a time


class Frame(Protocol):
    """What DataFrames, Arrow tables and Datasets have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...


def is_table(source: object) -> bool:
    methods = ("itertuples", "iter_rows", "to_batches", "with_format")
    return not isinstance(source, Mapping) and any(hasattr(source, name) for name in methods)


def rows(table: Any) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Each with the id that it has if no column names it: its label in pandas, or else its place from 0."""
    if hasattr(table, "itertuples"):
        yield from _pandas_rows(table)
        return
    if hasattr(table, "iter_rows"):
        found = table.iter_rows(named=True)
    elif hasattr(table, "to_batches"):
        found = (row for batch in table.to_batches(_BATCH_ROWS) for row in batch.to_pylist())
    else:
        found = table.with_format(None)
    for number, row in enumerate(found):
        yield str(number), row


def _pandas_rows(frame: Any) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    if not frame.columns.is_unique:
        raise ValueError("two columns of the DataFrame have the same name: rename one")
    for start in range(0, len(frame), _BATCH_ROWS):
        batch = frame.iloc[start : start + _BATCH_ROWS]
        cells = batch.astype(object).where(batch.notna(), None).to_dict("records")
        for place, (label, row) in enumerate(zip(batch.index, cells, strict=True), start):
            yield str(label if frame.index.is_unique else place), row
