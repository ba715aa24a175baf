"""Leaves a long chat's oldest messages out of its prompt.

The places to cut depend only on the messages before them. So as a chat grows its prompt keeps the same start
for many turns, which the prefix cache then serves, and nothing needs remembering between requests.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate

from strata._chat.tools import CheckedTool
from strata._errors import ContextOverflowError
from strata._events import Message

_REPLY_SHARE = 1 / 4  # of the context, kept free unless `max_tokens` asks for less
_STEP_SHARE = 1 / 3  # of the room for turns, dropped at a time
_FRAME_TOKENS = 4  # about what a template puts around a message
_INSTRUCTING = ("system", "developer")


def render_trimmed(
    render: Callable[[list[Message]], list[int]],
    messages: list[Message],
    tools: Sequence[CheckedTool],
    count: Callable[[str], int],
    context: int,
    max_tokens: int | None,
) -> list[int]:
    """The longest prompt that leaves room for a reply, or else the shortest. `count` counts tokens."""
    longest = context - min(max_tokens or context, int(_REPLY_SHARE * context))
    cuts = _possible_cuts(messages)
    for cut in _steps(messages, cuts, tools, count, context):
        with suppress(ContextOverflowError):
            prompt = render(_kept(messages, cut))
            if len(prompt) <= longest:
                return prompt
    return render(_kept(messages, cuts[-1] if cuts else 0))


def _possible_cuts(messages: Sequence[Message]) -> list[int]:
    """Where a turn starts, or a later round of tool calls within one."""
    cuts = []
    for index in range(1, len(messages)):
        before = messages[index - 1]["role"]
        starts_turn = messages[index]["role"] == "user" and before != "user"
        if starts_turn or (before == "tool" and "tool_calls" in messages[index]):
            cuts.append(index)
    return cuts


def _steps(
    messages: Sequence[Message],
    cuts: Sequence[int],
    tools: Sequence[CheckedTool],
    count: Callable[[str], int],
    context: int,
) -> Iterator[int]:
    """The cuts to try, a large step apart. The first is none at all, and needs no counting."""
    yield 0
    sizes = [_size(message, count) for message in messages]
    first_turn = next((i for i, message in enumerate(messages) if message["role"] not in _INSTRUCTING), 0)
    fixed = sum(sizes[:first_turn]) + count(json.dumps([tool.definition for tool in tools]))
    before = [0, *accumulate(sizes)]  # the size of all messages before each index
    tried = 0
    step = _STEP_SHARE * (context - fixed)
    # Sizes are estimates, so the last large step may still leave too much. Smaller ones then go on from it.
    while step >= _FRAME_TOKENS:
        start = first_turn
        for cut in cuts:
            if before[cut] - before[start] < step:
                continue
            start = cut
            if cut > tried and before[-1] - before[cut] <= context:
                tried = cut
                yield cut
        step /= 2


def _size(message: Message, count: Callable[[str], int]) -> int:
    """Without its reasoning, which most templates leave out of earlier turns."""
    calls = "".join(str(call["function"].get("arguments")) for call in message.get("tool_calls", ()))
    return _FRAME_TOKENS + count(message["content"] + calls)


def _kept(messages: list[Message], cut: int) -> list[Message]:
    """Instructions always stay, and so does the user's request if the cut is within its turn."""
    request = range(0)
    if cut and messages[cut]["role"] != "user":
        end = next((i + 1 for i in reversed(range(cut)) if messages[i]["role"] == "user"), 0)
        start = end
        while start and messages[start - 1]["role"] == "user":
            start -= 1
        request = range(start, end)
    return [
        message
        for index, message in enumerate(messages)
        if index >= cut or index in request or message["role"] in _INSTRUCTING
    ]
