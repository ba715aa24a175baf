"""Bookkeeping that grows with the number of documents, kept on disk so that memory does not."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

_KEY_BYTES = 16  # short, and still no two of a job's keys will collide


def scratch_key(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:_KEY_BYTES]


@contextmanager
def scratch_table(definition: str) -> Iterator[sqlite3.Connection]:
    """In a database without a name, which SQLite caches 2 MB of, and which not even a crash leaves behind."""
    try:
        with closing(sqlite3.connect("", isolation_level=None, check_same_thread=False)) as database:
            database.execute(f"CREATE TABLE {definition} WITHOUT ROWID")
            yield database
    except sqlite3.OperationalError as error:
        raise OSError(f"the job's index cannot be kept in the temporary folder: {error}") from error
