"""A decoder at work on one Model, for one request."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

from strata._binding.engine import Tokens
from strata._binding.sampler import Token
from strata._loading.head_lookup import head_advice
from strata._runtime import Runtime, logger
from strata.speculative._decoder import Drafter, DrafterName, DraftStats, SpeculativeDecoder
from strata.speculative._draft_model import DraftModel


class Drafting:
    """Making one refuses a decoder that cannot serve this Model."""

    def __init__(self, runtime: Runtime, options: Mapping[str, Any]) -> None:
        given = options.get("decoder", "auto")
        self._decoder = SpeculativeDecoder(cast(DrafterName, given)) if isinstance(given, str) else given
        self._vocabulary = runtime.engine.vocabulary
        drafter = self._decoder._drafter if self._decoder else None
        if isinstance(drafter, str):
            if drafter == "mtp" and not runtime.engine.has_draft_head:
                raise ValueError(
                    f"{runtime.name} is open without an MTP head: {head_advice(runtime.architecture)}"
                )
        elif drafter is not None and not isinstance(drafter, Drafter):
            if drafter._runtime is runtime:
                raise ValueError("a Model cannot draft for itself")
            if drafter._runtime.vocabulary_hash != runtime.vocabulary_hash:
                raise ValueError(
                    f"{drafter._runtime.name} cannot draft for {runtime.name}: it has another vocabulary"
                )

    def sampler_arguments(self, sampling: Mapping[str, float]) -> dict[str, Any]:
        if self._decoder is None:
            return {}
        drafter = self._decoder._drafter
        count = {"draft_count": self._decoder._drafts or 0}
        if isinstance(drafter, str):
            return {"head": drafter != "lookup", "lookup": drafter != "mtp", **count}
        if not isinstance(drafter, Drafter):
            drafter = DraftModel(drafter._runtime, sampling)
        return {"propose": partial(_checked_drafts, drafter, self._vocabulary), **count}

    def record(self, tokens: Sequence[Token]) -> DraftStats:
        """Count the drafts of a finished reply, whose first token came from its prompt."""
        batches = drafted = accepted = 0
        pending = 0  # accepted drafts of a verification batch whose last token has not come yet
        for token in tokens[1:]:
            accepted += token.accepted
            drafted += token.drafted
            if token.accepted and not token.drafted:
                pending += 1
            else:
                pending = 0
                batches += 1
        if pending:  # a stop string ended the reply in the middle of a verification batch
            batches += 1
            drafted += pending
        stats = DraftStats(batches, drafted, accepted, len(tokens[1:]))
        if self._decoder:
            self._decoder._record(stats)
        return stats


def _checked_drafts(drafter: Drafter, vocabulary: int, tokens: Tokens, limit: int) -> list[int] | None:
    try:
        drafts = [
            operator.index(id) for id in itertools.islice(drafter.propose(tokens.tolist(), limit), limit)
        ]
        if not all(0 <= id < vocabulary for id in drafts):
            raise ValueError(f"its drafts {drafts} are not all in the vocabulary of {vocabulary}")
    except BaseException as error:  # nothing can be raised through the engine
        logger.warning("%s is dropped for this request: %r", type(drafter).__name__, error, exc_info=True)
        return None
    return drafts
