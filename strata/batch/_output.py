"""A job's files: the JSONL file of rows, and the table that is made from it."""

import csv
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from strata._support.atomic import claim, draft_path
from strata.batch import _exports
from strata.batch._fingerprints import file_digest
from strata.batch._journal import Journal, open_journal, stored_rows
from strata.batch._results import FIRST_LONG_HEADER, Layout, grid, long_line

if TYPE_CHECKING:
    import pandas

_WRITERS = {".csv": _exports.write_csv, ".xlsx": _exports.write_xlsx, ".parquet": _exports.write_parquet}
_NEEDS = {".xlsx": ("xlsxwriter", "office"), ".parquet": ("pyarrow", "tables")}
# JSONL under one of these names would be a file that its usual program cannot open.
_UNWRITTEN = (".xls", ".xlsm", ".ods", ".tsv", ".docx", ".pdf", ".html", ".arrow", ".feather", ".gz", ".zip")


def results(out: str | os.PathLike[str], *, layout: Layout = "wide") -> "pandas.DataFrame":
    """The rows of the job whose output is `out`, without those that are stale. The job may still be running.

    Args:
        layout: "wide" has a line for each document and a column for each field of each answer.
            "long" has a line for each document and question.
    """
    _require("pandas", "tables")
    import pandas

    rows = list(stored_rows(Output(out, layout).journal_path))
    table = grid(lambda: rows, layout)
    return pandas.DataFrame(list(table.lines()), columns=table.header)


def _require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"this needs {package}: run `pip install 'strata-llm[{extra}]'`", name=package
        )


def _seal_path(table: Path) -> Path:
    """It holds a digest of the table as strata wrote it, by which an edit shows."""
    return table.with_name(f".{table.name}.digest")


class Output:
    def __init__(self, out: str | os.PathLike[str], layout: Layout | None = None) -> None:
        if layout is not None and layout not in get_args(Layout):
            raise ValueError(f'layout must be "wide" or "long", not {layout!r}')
        path = Path(out).expanduser()
        self._suffix = path.suffix.lower()
        if self._suffix in _UNWRITTEN:
            raise ValueError(f"a job cannot write {self._suffix}: use .jsonl, .csv, .xlsx or .parquet")
        self._table = path if self._suffix in _WRITERS else None
        self._layout: Layout = layout or ("long" if self._suffix == ".csv" else "wide")
        self.journal_path = path.with_suffix(".jsonl") if self._table else path

    def own_files(self) -> list[Path]:
        """They may lie among the documents, as may the tables of the same job's earlier runs."""
        tables = (self.journal_path.with_suffix(suffix) for suffix in _WRITERS)
        files = {self._table or self.journal_path, self.journal_path}
        files |= {table for table in tables if _seal_path(table).exists()}
        return [*files, *map(draft_path, files)]

    @contextmanager
    def open(self) -> Iterator[Journal]:
        if self._suffix in _NEEDS:
            _require(*_NEEDS[self._suffix])
        self._check_unedited()
        self.journal_path.parent.mkdir(parents=True, exist_ok=True)
        with open_journal(self.journal_path) as journal:
            try:
                yield journal
            except BaseException:
                with suppress(OSError, ValueError):  # this must not hide what ended the job
                    self._finish(journal)
                raise
            self._finish(journal)

    def _check_unedited(self) -> None:
        table = self._table
        if table is None or not table.exists():
            return
        if not table.is_file():
            raise ValueError(f"{table} cannot hold a job's rows, since it is not a regular file")
        seal = _seal_path(table)
        found = file_digest(str(table))
        if not table.stat().st_size or (
            seal.exists() and found in seal.read_text("ascii", "replace").split()
        ):
            return
        if not self._is_in_journal(table):
            raise ValueError(
                f"{table} has been edited, or is not the output of this job, so it is left as it is: "
                "move it away and run the job again, which keeps the answers that it has"
            )
        self._seal(table, found)

    def _is_in_journal(self, table: Path) -> bool:
        """Whether it is a long CSV with nothing but the journal's rows. Version 1 left no digest."""
        if self._suffix != ".csv" or not self.journal_path.is_file():
            return False
        rows = list(stored_rows(self.journal_path))
        for header in (FIRST_LONG_HEADER, grid(list, "long").header):
            expected = io.StringIO()
            lines = [header, *(long_line(row)[: len(header)] for row in rows if not row["stale"])]
            csv.writer(expected).writerows(map(_exports.csv_cell, line) for line in lines)
            with table.open(encoding="utf-8-sig", errors="replace") as file:
                known = set(io.StringIO(expected.getvalue(), newline=None))
                if all(line in known for line in file):
                    return True
        return False

    def _seal(self, table: Path, *digests: str | None) -> None:
        with claim(_seal_path(table), private=True) as draft:
            draft.path.write_text(" ".join(filter(None, digests)), "ascii")
            draft.publish()

    def _finish(self, journal: Journal) -> None:
        journal.tidy()
        if self._table is None:
            return
        with claim(self._table, private=True) as draft:
            _WRITERS[self._suffix](grid(journal.rows, self._layout), draft.path)
            self._check_unedited()  # someone may have saved it while the job ran
            # Both, so that the seal is right whether or not the process lives to publish the table.
            self._seal(self._table, file_digest(str(self._table)), file_digest(str(draft.path)))
            draft.publish()
