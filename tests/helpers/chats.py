"""Real vocabularies with each tool syntax, and replies written in those."""

import json
from functools import cache
from itertools import pairwise
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest

from helpers import DATA
from strata._chat import Dialect, as_tools
from strata._chat.parser import reply_parser
from strata._chat.syntaxes.sections import Kimi
from strata._events import Reasoning, Text, ToolCall, ToolCallDelta
from strata._gguf import read_header
from strata._text import ChatTemplate, Tokenizer
from strata._text.vocabulary import CONTROL, USER_DEFINED

TEMPLATES = DATA / "chat"
USER = {"role": "user", "content": "Hi"}
# Tags that are tokens under these templates, with their types. Under the others they are spelled.
ADDED_TAGS = {
    "glm": {
        "<arg_key>": USER_DEFINED,
        "</arg_key>": USER_DEFINED,
        "<arg_value>": CONTROL,
        "</arg_value>": CONTROL,
    },
    "mistral": {"[TOOL_CALLS]": CONTROL, "[ARGS]": CONTROL},
    "harmony": {
        f"<|{name}|>": CONTROL
        for name in ("start", "channel", "constrain", "message", "end", "return", "call")
    },
    "gemma": dict.fromkeys(
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'), USER_DEFINED
    ),
    "kimi": dict.fromkeys(Kimi().tags, CONTROL),
}


def book(code: str, days: int, seat: Literal["aisle", "window"] | None = None, tags: tuple[str, ...] = ()):
    """Books a trip."""


def clock():
    """Tells the time."""


TOOLS = as_tools([book, clock])


class Chat:
    """A real vocabulary, with its own template or one of ours."""

    def __init__(self, path, template):
        metadata = dict(read_header(path).metadata)
        if template:
            metadata["tokenizer.chat_template"] = (TEMPLATES / f"{template}.jinja").read_text()
        if tags := ADDED_TAGS.get(template):
            metadata["tokenizer.ggml.tokens"] = [*metadata["tokenizer.ggml.tokens"], *tags]
            types = [*metadata["tokenizer.ggml.token_type"], *tags.values()]
            metadata["tokenizer.ggml.token_type"] = np.int32(types)
        self.tokenizer = Tokenizer(metadata)
        self.template = ChatTemplate(metadata, self.tokenizer)
        self.dialect = Dialect(metadata, self.tokenizer)

    def render(self, messages, tools=TOOLS, think=False):
        messages, definitions = self.dialect.prepare(messages, tools)
        return self.template.render(messages, tools=definitions, options={"enable_thinking": think})

    def encode(self, text):
        return self.tokenizer.encode(text, special=True)

    @cache  # noqa: B019 (a Chat lives as long as the tests)
    def prompt(self, think):
        return self.render([USER], (), think)

    def parser(self, *, think=False, **options):
        options = {"tools": TOOLS, "stop": (), "chat": True, "structured": False} | options
        return reply_parser(self.dialect, self.tokenizer, self.prompt(think), **options)

    def parse(self, reply, *, cut_off=False, **options):
        parser = self.parser(**options)
        tokens = self.encode(reply) if isinstance(reply, str) else reply
        events = [event for token in tokens for event in parser.push(token)] + parser.finish(cut_off)
        check_deltas(events)
        return SimpleNamespace(
            deltas=[event for event in events if isinstance(event, ToolCallDelta)],
            reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
            text="".join(event.text for event in events if isinstance(event, Text)),
            calls=[event for event in events if isinstance(event, ToolCall)],
            stopped=parser.stopped,
        )


def check_deltas(events):
    """A sound call's pieces are its arguments, and come just before it. No other pieces are JSON."""
    pieces = {}
    for before, event in pairwise([None, *events]):
        if isinstance(event, ToolCallDelta):
            assert event.id not in pieces or before.id == event.id
            pieces[event.id] = pieces.get(event.id, "") + event.arguments
        elif isinstance(event, ToolCall) and not event.error:
            assert (before.id, before.name) == (event.id, event.name)
            assert pieces.pop(event.id) == json.dumps(event.arguments, ensure_ascii=False)
    for text in pieces.values():
        with pytest.raises(json.JSONDecodeError):
            json.JSONDecoder().raw_decode(text)


open_chat = cache(Chat)


def using(*names):
    return pytest.mark.parametrize("chat", names, indirect=True)


def xml(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def glm(name, gap="", **values):
    pairs = "".join(f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}" for k, v in values.items())
    return f"<tool_call>{name}{gap}{pairs}</tool_call>"


def hermes(name, **values):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': values}, ensure_ascii=False)}\n</tool_call>"
