"""Which reasoning efforts a chat template takes, found by trying each."""

import re

from strata._text.messages import Probe

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")  # what a model knows if its template passes any word on
_NONSENSE = "nonesuch"


def taken_efforts(source: str, probe: Probe) -> list[str]:
    """Empty if the template does not read `reasoning_effort`."""
    if "reasoning_effort" not in source:
        return []
    chat = [{"role": "user", "content": "Hi"}]
    prompts = {
        effort: probe(chat, {"enable_thinking": True, "reasoning_effort": effort})
        for effort in (*EFFORTS, _NONSENSE)
    }
    fallback = prompts.pop(_NONSENSE)
    named = [effort for effort in EFFORTS if re.search(f"""['"]{effort}['"]""", source)]
    if fallback is not None and _NONSENSE in fallback.lower():
        return [effort for effort in EFFORTS if effort in _USUAL or effort in named]
    taken = [effort for effort in EFFORTS if prompts[effort] not in (None, fallback)]
    if not taken or fallback is None:
        return taken
    # Every other word gives the template's default, which is the level that it names, if it names one.
    defaults = [effort for effort in (*named, "medium") if prompts[effort] == fallback]
    return taken + defaults[:1]


def nearest_effort(wanted: str, taken: list[str]) -> str:
    """The higher of two that are equally near. Only "none" leads to "none", if there is any other."""

    def distance(effort: str) -> tuple[bool, int, int]:
        steps = EFFORTS.index(effort) - EFFORTS.index(wanted)
        return effort == "none" and wanted != "none", abs(steps), -steps

    return min(taken, key=distance)
