"""What a reply means and what it may be: tools, reasoning, schemas, and the masks that enforce them."""

from strata._chat.dialect import Dialect
from strata._chat.masker import LogitMasker
from strata._chat.maskers import MaskerFactory
from strata._chat.parser import ReplyParser
from strata._chat.schema import Schema
from strata._chat.tools import CheckedTool, Tool, as_tools

__all__ = [
    "CheckedTool",
    "Dialect",
    "LogitMasker",
    "MaskerFactory",
    "ReplyParser",
    "Schema",
    "Tool",
    "as_tools",
]
