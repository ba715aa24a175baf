"""The same questions over many documents: each is read once, and a job that was stopped resumes."""

from strata.batch._cluster import Cluster
from strata.batch._corpus import read
from strata.batch._documents import Document, Files, Table
from strata.batch._dry_run import Estimate, dry_run
from strata.batch._job import run
from strata.batch._output import results
from strata.batch._questions import Question
from strata.batch._rows import Row, Summary

__all__ = [
    "Cluster",
    "Document",
    "Estimate",
    "Files",
    "Question",
    "Row",
    "Summary",
    "Table",
    "dry_run",
    "read",
    "results",
    "run",
]
