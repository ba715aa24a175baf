"""What comes of reading a file."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Record:
    """One document, or the reason why there is none.

    Attributes:
        number: its place among a table's rows, from 1. None if the record stands for the whole file.
        columns: a row's cells other than its id and text.
        values: the cells that questions name, as text.
        needs_no_text: the table has no text column, and those cells are all that the model gets.
        left_out: how many things of each kind the file holds that are not in `text`.
        pictures: the data URL for each reference to a picture in `text`.
    """

    text: str = ""
    error: str | None = None
    id: str | None = None
    number: int | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    needs_no_text: bool = False
    encoding: str | None = None
    left_out: dict[str, int] = field(default_factory=Counter)
    pictures: dict[str, str] = field(default_factory=dict)
