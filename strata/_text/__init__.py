"""Between text and token ids: the tokenizer, chat templates and the streaming detokenizer."""

from strata._text.efforts import EFFORTS
from strata._text.messages import normalize_messages
from strata._text.stream import TextStream
from strata._text.template import ChatTemplate
from strata._text.tokenizer import Tokenizer

__all__ = ["EFFORTS", "ChatTemplate", "TextStream", "Tokenizer", "normalize_messages"]
