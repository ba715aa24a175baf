"""Tool results that the context cannot hold. The model is told so instead, and the Session goes on."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from strata._chat.rounds import call_of, rounds
from strata._errors import ContextOverflowError
from strata._events import Message, ToolResult

_ROOM_TO_ANSWER = 256  # tokens; enough to make another call
_SMALL_CONTEXT_SHARE = 1 / 8  # the most of a context that is kept for that
_TOO_LONG = (
    "Error: the call was made, but its result of {} characters does not fit in the context. Ask for less."
)


class Fitted(NamedTuple):
    prompt: list[int]
    messages: list[Message]
    replacements: list[ToolResult]


def fit_results(
    render: Callable[[list[Message]], list[int]],
    messages: list[Message],
    results: Sequence[Message],
    context: int,
    max_tokens: int | None,
) -> Fitted:
    """Replaces the longest of `results`, which are among `messages`, until a reply to them has room."""

    def attempt(some: list[Message]) -> tuple[list[int], int]:
        try:
            prompt = render(some)
        except ContextOverflowError:
            return [], 0
        return prompt, context - len(prompt)

    wanted = max(1, min(max_tokens or context, _ROOM_TO_ANSWER, int(_SMALL_CONTEXT_SHARE * context)))
    prompt, room = attempt(messages)
    if room >= wanted:
        return Fitted(prompt, messages, [])

    places = [index for index, message in enumerate(messages) if any(message is each for each in results)]
    end = places[-1] + 1  # a new message after them that is too long is no fault of theirs
    trial = messages.copy()
    trial_room = room if end == len(messages) else attempt(trial[:end])[1]
    for place in sorted(places, key=lambda place: -len(str(messages[place]["content"]))):
        length = len(str(messages[place]["content"]))
        if trial_room >= wanted or length <= len(_TOO_LONG.format(length)):
            break
        trial[place] = messages[place] | {"content": _TOO_LONG.format(length)}
        trial_room = attempt(trial[:end])[1]
    if trial_room < wanted and room > 0:  # the history itself is nearly full
        return Fitted(prompt, messages, [])

    *_, last = rounds(trial[:end])
    changed = [trial[place] for place in places if trial[place] is not messages[place]]
    replacements = [
        ToolResult(call_of(entry), answer["content"], is_error=True)
        for entry, answer in zip(last.message.get("tool_calls", ()), last.answers, strict=True)
        if answer is not None and answer in changed
    ]
    return Fitted(render(trial), trial, replacements)
