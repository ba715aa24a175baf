"""Moves system messages to where a chat template takes them. Many refuse or drop all but a first one."""

from strata._text.guard import MarkedText
from strata._text.messages import Message, Probe

_SAMPLE = "Sample number {}."


def place_system_messages(turns: list[Message], probe: Probe) -> list[Message]:
    """Those at the start are joined if need be. One that cannot stay becomes part of the user's turn."""
    placed: list[Message] = []
    contents: list[list[str]] = []
    follows_moved = False
    at_start = True
    for turn in turns:
        previous = placed[-1]["role"] if placed else None
        role = turn["role"]
        joins = role == previous == "user" and follows_moved
        if role == "system":
            if previous is None:
                stays = _takes(probe, "system", "user")
            elif at_start:
                stays = True
                joins = not _takes(probe, "system", "system", "user")
            else:
                stays = _takes(probe, "system", "user", "assistant", "system", "user")
            if not stays:
                role = "user"
                joins = previous == "user"  # some templates insist that user and assistant alternate
        if joins:
            contents[-1] += ["\n\n", turn["content"]]
        else:
            placed.append(turn | {"role": role})
            contents.append([turn["content"]])
        follows_moved = role != turn["role"]
        at_start = at_start and role == "system"
    return [turn | {"content": MarkedText(*parts)} for turn, parts in zip(placed, contents, strict=True)]


def _takes(probe: Probe, *roles: str) -> bool:
    """Whether a chat of these roles renders with every system message in it."""
    turns = [{"role": role, "content": _SAMPLE.format(number)} for number, role in enumerate(roles)]
    text = probe(turns, {})
    if text is None:
        # A template that fails even without them, for want of tools or an option, has shown nothing.
        return probe([{"role": "user", "content": "Hi"}], {}) is None
    return all(turn["content"] in text for turn in turns if turn["role"] == "system")
