"""A real `Model` that says what it is told to."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from strata import Model
from strata._support.arguments import check_number
from strata.testing._blank import (
    CALL,
    END,
    END_CALL,
    END_THINK,
    THINK,
    read_chat,
    reply_so_far,
    spell,
    write_blank_model,
)
from strata.testing._player import Player


@dataclass(frozen=True, slots=True)
class ScriptedReply:
    """One turn of a script. Each tool call is a name and its arguments."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[tuple[str, Mapping[str, Any]]] = ()


@dataclass(frozen=True, slots=True)
class SeenRequest:
    """What the model read. `messages` and `tools` are as a chat template gets them; a raw prompt has none.

    A message that is being continued is not among them. It is the end of `prompt`.
    """

    prompt: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


class ScriptedModel(Model):
    """What `scripted_model` returns. `requests` grows by one as each reply begins."""

    def __init__(self, replies: Iterable[str | ScriptedReply], context: int) -> None:
        if isinstance(replies, str):
            raise TypeError("replies should be a list, not a str")
        self.requests: list[SeenRequest] = []
        player = Player(partial(_play_next, iter(replies), self.requests))
        folder = tempfile.mkdtemp(prefix="strata-")
        self._remove_file = weakref.finalize(player, shutil.rmtree, folder, ignore_errors=True)
        path = Path(folder, "scripted.gguf")
        write_blank_model(path, check_number("context", context, int, 1, 1 << 24))
        super().__init__(path, device=player, threads=1)
        player.running = self._runtime.scheduler.running

    def close(self) -> None:
        super().close()
        self._remove_file()


def scripted_model(replies: Iterable[str | ScriptedReply], *, context: int = 1 << 20) -> ScriptedModel:
    """A Model that answers each request with the next of `replies`, and needs no download.

    Only the logits are scripted, so streams, stop strings, limits, schemas and tools behave as on any model.
    A token is one byte. A request that finds no reply left, or whose constraints rule its reply out, fails.
    """
    return ScriptedModel(replies, context)


def _play_next(
    replies: Iterator[str | ScriptedReply], seen: list[SeenRequest], prompt: list[int]
) -> list[int]:
    seen.append(SeenRequest(spell(prompt), *read_chat(prompt)))
    reply = next(replies, None)
    if reply is None:
        raise AssertionError(f"the script has no reply for request {len(seen)}")
    if isinstance(reply, str):
        reply = ScriptedReply(reply)
    begun = reply_so_far(prompt) if seen[-1].messages else [END_THINK]
    tokens = []
    if not begun and reply.reasoning:
        tokens = [THINK, *reply.reasoning.encode(), END_THINK]
    elif THINK in begun and END_THINK not in begun:
        tokens = [*reply.reasoning.encode(), END_THINK]
    tokens += reply.text.encode()
    for index, (name, arguments) in enumerate(reply.tool_calls):
        call = json.dumps({"name": name, "arguments": dict(arguments)}, ensure_ascii=False)
        tokens += [*b"\n" * bool(index), CALL, *f"\n{call}\n".encode(), END_CALL]
    return [*tokens, END]
