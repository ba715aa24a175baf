"""Reasoning that a client sends back inside an earlier turn's content."""

from strata._chat.prose import QUOTES, Prose
from strata._text.messages import Message

THOUGHT_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"))


def move_thought(turn: Message, may_lack_opener: bool) -> None:
    """Makes a thought at the start of an assistant turn that turn's reasoning.

    It lacks its opener if the prompt held that, and the client kept all that the model wrote as content.
    """
    content = turn["content"].lstrip()
    given = turn.get("reasoning_content")
    for opener, closer in THOUGHT_MARKERS:
        has_opener = content.startswith(opener)
        if not has_opener and (given or not may_lack_opener):
            continue
        text = content.removeprefix(opener)
        end = _find_closer(text, closer, has_opener)
        if not has_opener and (end is None or opener in text[:end]):
            continue
        thought = text[:end].strip("\n")
        turn["content"] = "" if end is None else text[end + len(closer) :].lstrip("\n")
        if isinstance(given, str) and given.strip() not in ("", thought.strip()):
            thought = f"{given}\n\n{thought}".strip("\n")
        turn["reasoning_content"] = turn["thinking"] = thought
        return


def _find_closer(text: str, closer: str, is_expected: bool) -> int | None:
    """The first that is not quoted. One that no opener leads to must not stand in a sentence either."""
    prose = Prose()
    start = 0
    while (found := text.find(closer, start)) >= 0:
        prose = prose.after(text[start:found])
        start = found + len(closer)
        is_quoted = prose.line.endswith(tuple(QUOTES)) and text.startswith(prose.line[-1], start)
        is_mentioned = prose.in_sentence or prose.in_code_span or prose.in_code_block
        if not is_quoted and (is_expected or not is_mentioned):
            return found
        prose = prose.after(closer)
    return None
