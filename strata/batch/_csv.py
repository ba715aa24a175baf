"""The rows again, for a spreadsheet."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path

from strata._support.atomic import claim
from strata.batch._rows import Row

_FIELDS = ("document", "question", "answer", "error", "finish_reason", "probabilities", "parts")
_TELLING_FIELDS = 5  # a header that begins with this many of ours is taken for a job's
_HEADER_LENGTH = 1000  # more than ours; another file's first line may be of any length
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")
_SECONDS = ("prompt_seconds", "decode_seconds")
# A spreadsheet that expects another delimiter also starts a cell after a semicolon, a tab or a line end.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"\0]*+[-+=@\uff0b\uff0d\uff1d\uff20])|^(?=[\t\r])""")


def check_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_file():  # opening a pipe would wait for its writer
        raise ValueError(f"{path} cannot hold a job's rows, since it is not a regular file")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        names = re.findall(r"\w+", file.readline(_HEADER_LENGTH))
    if names and tuple(names[:_TELLING_FIELDS]) != _FIELDS[:_TELLING_FIELDS]:
        raise ValueError(f"{path} is not the output of a job, so it is left as it is: write to another file")


def write_csv(rows: Iterable[Row], path: Path) -> None:
    with claim(path, private=True) as draft:
        # Without the BOM, Excel does not take it for UTF-8.
        with draft.path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow((*_FIELDS, *_COUNTS, *_SECONDS))
            for row in rows:
                figures = (*map(row["usage"].get, _COUNTS), *map(row["timings"].get, _SECONDS))
                writer.writerow(map(_cell, (*map(row.get, _FIELDS), *figures)))
        draft.publish()


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    return _FORMULA.sub("'", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
