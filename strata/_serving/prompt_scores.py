"""The log-probabilities of a request's own prompts."""

from strata import Logprob, Model
from strata._conversation.scoring import Scoring
from strata._conversation.threads import FOR_PROMPTS
from strata._runtime import deadline_for


class PromptScores:
    """Starting waits for nothing, so a stream can begin meanwhile. Replies then reuse what these read."""

    def __init__(self, model: Model, prompts: list[list[int]], top: int, timeout: float | None) -> None:
        self._runtime = model._runtime
        deadline = deadline_for(timeout)
        self._scorings = [Scoring(self._runtime, ids[:1], ids[1:], top, deadline) for ids in prompts]

    def start(self) -> None:
        for scoring in self._scorings:
            self._runtime.submit(scoring.job)

    def close(self) -> None:
        for scoring in self._scorings:
            self._runtime.scheduler.cancel(scoring.job)

    def wait(self) -> list[list[Logprob]]:
        """For all but the first token of each prompt."""
        for scoring in self._scorings:
            self._runtime.finish(scoring.job)
        return self._logprobs()

    async def wait_async(self) -> list[list[Logprob]]:
        for scoring in self._scorings:
            await self._runtime.finish_async(scoring.job)
        return await FOR_PROMPTS.run(self._logprobs)

    def _logprobs(self) -> list[list[Logprob]]:
        return [scoring.logprobs() for scoring in self._scorings]
