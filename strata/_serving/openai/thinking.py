"""Whether and how much the model thinks, in the spelling of any server."""

from strata._serving.errors import ApiError
from strata._serving.fields import Fields
from strata._text import EFFORTS

_BUDGETS = ("thinking_budget", "thinking_budget_tokens", "thinking_token_budget")  # Qwen, llama.cpp, vLLM
_NO_LIMIT = -1


def read_thinking(fields: Fields, reasoning: Fields) -> str | int | None:
    """`reasoning` is the object of that name, as /v1/responses and OpenRouter have it."""
    thinking = fields.child("thinking")  # DeepSeek's and GLM's
    kind = thinking.one_of("type", ("enabled", "adaptive", "disabled"))
    is_level = isinstance(fields.given.get("think"), str)  # Ollama's is a switch or a level
    given: dict[str, str | int | None] = {
        "reasoning_effort": fields.one_of("reasoning_effort", EFFORTS),
        "reasoning.effort": reasoning.one_of("effort", EFFORTS),
        "reasoning.enabled": reasoning.optional("enabled", bool),
        "reasoning.max_tokens": _budget(reasoning, "max_tokens"),
        "enable_thinking": fields.optional("enable_thinking", bool),
        "think": fields.one_of("think", EFFORTS) if is_level else fields.optional("think", bool),
        "thinking.type": None if kind is None else kind != "disabled",
        "thinking.budget_tokens": _budget(thinking, "budget_tokens"),
        **{name: _budget(fields, name) for name in _BUDGETS},
    }
    thinking.refuse_rest()
    # The whole thought is returned in place of a summary.
    reasoning.refuse_rest(
        harmless=["summary", "generate_summary"], neutral={"mode": "standard", "exclude": False}
    )
    return _agreed({name: value for name, value in given.items() if value is not None})


def _budget(fields: Fields, name: str) -> int | None:
    budget = fields.count(name, _NO_LIMIT)
    return None if budget == _NO_LIMIT else budget


def _agreed(given: dict[str, str | int]) -> str | int | None:
    """An amount says more than "on", and is beside the point after "off"."""
    off = [name for name, value in given.items() if value in (False, "none")]
    on = [name for name, value in given.items() if value is True]
    amounts = {value: name for name, value in given.items() if name not in off and name not in on}
    if off and on:
        raise ApiError(f"{on[0]} turns thinking on, and {off[0]} turns it off", param=off[0])
    if off:
        return given[off[0]]
    if len(amounts) > 1:
        first, second, *_ = amounts.values()
        raise ApiError(f"{first} and {second} both say how much to think: give only one", param=second)
    return next(iter(amounts), True if on else None)
