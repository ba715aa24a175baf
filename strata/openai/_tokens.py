"""A reply token by token. Only this needs more than Model's public API: tokens' bytes and roles."""

from strata import Logprob, Model, Reply
from strata.openai._fields import Json

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def reasoning_tokens(model: Model, reply: Reply) -> int:
    thoughts = model._runtime.dialect.thoughts
    if thoughts and thoughts.closer in reply.tokens:
        return reply.tokens.index(thoughts.closer) + 1
    return len(reply.tokens) if reply.reasoning else 0


def describe_logprobs(model: Model, logprobs: list[Logprob]) -> list[Json]:
    """All but the end token's."""
    tokenizer = model._runtime.tokenizer

    def describe(token: int, logprob: float) -> Json:
        piece = tokenizer.piece(token)
        text = piece.decode(errors="backslashreplace")
        return {"token": text, "bytes": list(piece), "logprob": max(logprob, _LEAST_LOGPROB)}

    return [
        describe(entry.token, entry.logprob) | {"top_logprobs": [describe(*top) for top in entry.top.items()]}
        for entry in logprobs
        if entry.token not in tokenizer.stop_ids
    ]


def answer_logprobs(model: Model, reply: Reply) -> list[Json]:
    return describe_logprobs(model, (reply.logprobs or [])[reasoning_tokens(model, reply) :])
