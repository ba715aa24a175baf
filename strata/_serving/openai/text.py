"""/v1/completions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from strata import Model, Reply, Text
from strata._conversation.options import MOST_LOGPROBS
from strata._serving.choice import Answer, Piece
from strata._serving.fields import Fields, Json
from strata._serving.openai.completions import Completion
from strata._serving.openai.logprobs import describe_logprobs
from strata._serving.openai.parameters import finish_reading, token_limit
from strata._serving.query import MOST_CHOICES, prompt_ids


class TextCompletion(Completion):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: Model, fields: Fields) -> None:
        super().__init__(model, fields)
        if self._format.description:
            raise fields.wrong("response_format.json_schema.description", "has no place in a raw prompt")
        query = self.query
        self._given = _read_prompts(fields)
        self._echoes = bool(fields.optional("echo", bool))
        if len(self._given) * query.replies_each > MOST_CHOICES:
            raise fields.wrong("prompt", f"and n together may ask for {MOST_CHOICES} replies at most")
        query.prompts = self._given
        query.options["max_tokens"] = token_limit(fields, "max_tokens", least=0 if self._echoes else 1)
        if isinstance(fields.given.get("logprobs"), bool):
            query.options["logprobs"] = 0 if fields.raw("logprobs") else None
        else:
            query.options["logprobs"] = fields.count("logprobs", 0, MOST_LOGPROBS)
        finish_reading(model, fields, query.options)
        if self._echoes and query.options["logprobs"] is not None:
            query.prompt_logprobs = query.options["logprobs"]
            query.prompts = [self._ids(prompt) for prompt in self._given]
        # What each choice has written.
        self._scored: Counter[int] = Counter()
        self._characters: Counter[int] = Counter()

    def _ids(self, prompt: str | list[int]) -> list[int]:
        return prompt_ids(self.model, prompt, self.model.context) if isinstance(prompt, str) else prompt

    def whole(self, answers: Sequence[Answer]) -> Json:
        contents = []
        for index, answer in enumerate(answers):
            echo = self._echo(index)
            logprobs = self._rest_of_logprobs(index, answer.reply)
            if logprobs and echo["logprobs"]:
                logprobs = {name: echo["logprobs"][name] + values for name, values in logprobs.items()}
            contents.append({"text": echo["text"] + answer.reply.text, "logprobs": logprobs})
        return self._whole(answers, contents)

    def begin(self) -> Iterator[Json]:
        if self._echoes:
            for index in range(len(self._given) * self.query.replies_each):
                yield self._chunk(index, **self._echo(index))

    def write(self, index: int, piece: Piece) -> Iterator[Json]:
        match piece:
            case Text(text, logprobs):
                self._scored[index] += len(logprobs)
                scores = self._columns(index, describe_logprobs(self.model, logprobs)) if logprobs else None
                yield self._chunk(index, text=text, logprobs=scores)
            case Answer(reply):
                yield self._last_chunk(index, piece, text="", logprobs=self._rest_of_logprobs(index, reply))

    def _echo(self, index: int) -> Json:
        if not self._echoes:
            return {"text": "", "logprobs": None}
        number = index // self.query.replies_each
        given = self._given[number]
        text = given if isinstance(given, str) else self.model.detokenize(given)
        if self.query.prompt_logprobs is None:
            return {"text": text, "logprobs": None}
        first = self.model.token_bytes(self.query.prompts[number][0])
        unscored = {"token": first.decode(errors="backslashreplace"), "bytes": first, "logprob": None}
        entries = [unscored, *describe_logprobs(self.model, self.prompt_scores[number], with_ends=True)]
        columns = self._columns(index, entries)
        added = max(0, self._characters[index] - len(text))  # a BOS or a leading space, which `text` lacks
        columns["text_offset"] = [max(0, offset - added) for offset in columns["text_offset"]]
        self._characters[index] = len(text)
        return {"text": text, "logprobs": columns}

    def _rest_of_logprobs(self, index: int, reply: Reply) -> Json | None:
        if reply.logprobs is None:
            return None
        # Evaluations take the last entry after an echo for the generated token's, and drop it.
        rest = describe_logprobs(self.model, reply.logprobs[self._scored[index] :], with_ends=self._echoes)
        return self._columns(index, rest)

    def _columns(self, index: int, entries: list[Json]) -> Json:
        # A character counts where it starts: at any byte that does not continue one.
        lengths = [sum(byte & 0xC0 != 0x80 for byte in entry["bytes"]) for entry in entries]
        offsets = list(accumulate(lengths, initial=self._characters[index]))
        self._characters[index] = offsets.pop()
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": list(map(_alternatives, entries)),
            "text_offset": offsets,
        }


def _alternatives(entry: Json) -> Json | None:
    """The likeliest tokens, and the token itself. Of two that are spelled alike, the likelier stays."""
    if entry["logprob"] is None:
        return None
    alternatives: Json = {}
    for each in (*entry["top_logprobs"], entry):
        alternatives.setdefault(each["token"], each["logprob"])
    return alternatives


def _read_prompts(fields: Fields) -> list[Any]:
    given = fields.raw("prompt")
    if _is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(_is_prompt, given)):
        return given
    raise fields.wrong("prompt", "should be a string, an array of token ids, or an array of those")


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(type(item) is int for item in value))
