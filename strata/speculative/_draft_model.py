"""A second Model as a `Drafter`."""

from collections.abc import Mapping, Sequence
from functools import partial

from strata._runtime import Runtime, deadline_for
from strata._scheduling import Job, Pin, PrefixCache

PATIENCE = 30  # seconds; two Models that draft for each other would otherwise wait for ever
_SHARED = ("seed", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class DraftModel:
    """It samples with the request's seed, so where the two models agree they also draw the same token."""

    def __init__(self, runtime: Runtime, sampling: Mapping[str, float]) -> None:
        self._runtime = runtime
        self._sampling = {name: sampling[name] for name in _SHARED}
        self._pin = Pin()

    def propose(self, tokens: Sequence[int], limit: int, /) -> list[int]:
        runtime = self._runtime
        earlier = self._pin.keys
        prompt = runtime.check_ids(tokens, room=1)
        sampler = runtime.engine.sampler(
            max_tokens=min(limit, runtime.context - len(prompt)), **self._sampling
        )
        deadline = deadline_for(PATIENCE)
        runtime.run(
            Job(prompt=prompt, sampler=sampler, marks=[len(prompt)], pin=self._pin, deadline=deadline)
        )
        # Or every verification batch would leave its rejected drafts in the cache.
        runtime.scheduler.call(partial(PrefixCache.forget, keys=earlier)).result(PATIENCE)
        return [token.id for token in sampler.read(0)[0]]
