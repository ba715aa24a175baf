"""A reply's log-probabilities, as the protocol spells them."""

from collections.abc import Iterable

from strata import Logprob, Model, Reply
from strata._serving.fields import Json

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def describe_logprobs(model: Model, logprobs: Iterable[Logprob], *, with_ends: bool = False) -> list[Json]:
    def describe(token: int, logprob: float) -> Json:
        piece = model.token_bytes(token)
        text = piece.decode(errors="backslashreplace")
        return {"token": text, "bytes": list(piece), "logprob": max(logprob, _LEAST_LOGPROB)}

    return [
        describe(entry.token, entry.logprob) | {"top_logprobs": [describe(*top) for top in entry.top.items()]}
        for entry in logprobs
        if with_ends or entry.token not in model.end_tokens
    ]


def answer_logprobs(model: Model, reply: Reply) -> list[Json]:
    return describe_logprobs(model, (reply.logprobs or [])[reply.usage.reasoning_tokens :])
