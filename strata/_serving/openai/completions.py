"""What /v1/chat/completions and /v1/completions have in common."""

import time
from collections.abc import Iterator, Sequence
from typing import ClassVar

from strata import Model
from strata._serving.choice import Answer
from strata._serving.errors import ApiError
from strata._serving.exchange import Exchange, new_id
from strata._serving.fields import Fields, Json
from strata._serving.openai.common import error_body, timings
from strata._serving.openai.parameters import answer_format, sampling_options, wants_usage
from strata._serving.query import MOST_CHOICES


class Completion(Exchange):
    farewell = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: Model, fields: Fields) -> None:
        super().__init__(model, fields)
        self._id = new_id(self.id_prefix)
        self._created = int(time.time())
        self._streams_usage = wants_usage(fields)
        self._format = answer_format(fields.child("response_format"), within="json_schema")
        self.query.replies_each = fields.count("n", 1, MOST_CHOICES) or 1
        self.query.parallel_calls = fields.optional("parallel_tool_calls", bool) is not False
        self.query.options = sampling_options(fields) | {"schema": self._format.schema}

    def end(self, answers: Sequence[Answer]) -> Iterator[Json]:
        if self._streams_usage:
            yield self._envelope(self.chunk_object, []) | self._totals(answers)

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self.model.name,
            "choices": [{"logprobs": None, "finish_reason": None} | choice for choice in choices],
        }

    def _chunk(self, index: int, **choice: object) -> Json:
        return self._envelope(self.chunk_object, [{"index": index} | choice])

    def _last_chunk(self, index: int, answer: Answer, **choice: object) -> Json:
        reply = answer.reply
        return self._chunk(index, **choice, finish_reason=reply.finish_reason) | {"timings": timings(reply)}

    def _whole(self, answers: Sequence[Answer], contents: Sequence[Json]) -> Json:
        choices = [
            {"index": index, "finish_reason": answer.reply.finish_reason} | content
            for index, (answer, content) in enumerate(zip(answers, contents, strict=True))
        ]
        return self._envelope(self.whole_object, choices) | self._totals(answers)

    def _totals(self, answers: Sequence[Answer]) -> Json:
        """A prompt counts once, however many replies it has."""
        replies = [answer.reply.usage for answer in answers]
        prompts = replies[:: self.query.replies_each]
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in replies)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(usage.reasoning_tokens for usage in replies)
            },
        }
        return {"usage": usage, "timings": timings(answers[0].reply)}
