"""One reply in the making: a job's tokens, turned into events."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from strata._binding.native import lib
from strata._binding.sampler import Token
from strata._chat import ReplyParser, Schema, as_tools
from strata._conversation.options import ChatOptions
from strata._errors import SchemaError
from strata._events import (
    Done,
    Event,
    FinishReason,
    Logprob,
    Message,
    Progress,
    Reasoning,
    Reply,
    Text,
    Timings,
    ToolCall,
    Usage,
)
from strata._options import sampler_fields
from strata._runtime import POLL_SECONDS, Runtime
from strata._scheduling import Job, Pin
from strata.speculative._drafting import Drafting


@dataclass(frozen=True, slots=True)
class Request:
    """`prompt` is a list of messages if `chat` is set, and otherwise text or token ids."""

    prompt: str | Sequence[Any]
    chat: bool
    options: ChatOptions
    pin: Pin | None = None


class Turn:
    """Making one checks the request, and starts nothing. One thread at a time polls it."""

    def __init__(self, runtime: Runtime, request: Request, deadline: float) -> None:
        runtime.scheduler.check_open()
        self._runtime, self.request = runtime, request
        options, tokenizer = request.options, runtime.tokenizer
        self._drafting = Drafting(runtime, options)
        tools = as_tools(options.get("tools") or ())
        ids: Any = request.prompt
        if request.chat:
            ids = runtime.render(request.prompt, tools, options)
        elif isinstance(ids, str):
            ids = tokenizer.encode_prompt(ids)
        prompt = runtime.check_ids(ids, room=1)
        ids = prompt.tolist()
        room = runtime.context - len(prompt)
        max_tokens = min(options.get("max_tokens") or room, room)

        think, schema, regex, grammar = (
            options.get(name) for name in ("think", "schema", "regex", "grammar")
        )
        self._schema = None if schema is None else Schema(schema)
        masker = runtime.maskers.make(
            ids,
            schema=self._schema,
            regex=options.get("regex"),
            grammar=options.get("grammar"),
            tools=tools,
            tool_choice=options.get("tool_choice"),
            think_budget=None if think is None or think is True else int(options.get("think") or 0),
            max_tokens=max_tokens,
            chat=request.chat,
        )
        structured = any(constraint is not None for constraint in (schema, regex, grammar))
        self._parser = ReplyParser(
            runtime.dialect,
            tokenizer,
            ids,
            tools=tools,
            stop=options.get("stop") or (),
            chat=request.chat,
            structured=structured,
        )
        fields = sampler_fields(options, runtime.sampling)
        bias = dict(options.get("logit_bias") or {})
        self._sampler = runtime.engine.sampler(
            stop_tokens=sorted(tokenizer.stop_ids),
            bias=bias,
            masker=masker,
            max_tokens=max_tokens,
            **fields,
            **self._drafting.sampler_arguments(fields),
        )
        self._job = Job(
            prompt=prompt,
            sampler=self._sampler,
            marks=runtime.marks(prompt),
            pin=request.pin,
            deadline=deadline,
        )
        self._wants_logprobs = fields["logprobs"] >= 0
        self._max_tokens = max_tokens
        self._reported = 0
        self._scored = 0  # tokens whose log-probabilities a `Text` has carried
        self._tokens: list[Token] = []
        self._parts: list[Reasoning | Text | ToolCall] = []

    def start(self) -> None:
        self._runtime.submit(self._job)

    def cancel(self) -> None:
        """Stop the compute. From any thread; polling then ends with what was generated so far."""
        self._runtime.scheduler.cancel(self._job)
        self._job.changed.notify()

    def poll(self) -> list[Event]:
        """Wait a little, and return what has happened since the last call. `Done` comes last."""
        job = self._job
        self._runtime.scheduler.check_alive()
        if self._reported < len(job.prompt) and not job.cancelled:
            if job.read == self._reported:
                self._runtime.wait(job)
            if (read := job.read) > self._reported:
                self._reported = read
                return [Progress("prompt", read, len(job.prompt))]
            if not job.finished:
                return []

        tokens, ended = self._sampler.read(max(0, min(POLL_SECONDS, job.deadline - time.monotonic())))
        if failure := self._sampler.failure:
            raise failure
        if job.error or not self._sampler.ended:
            self._runtime.wait(job, 0)
        if len(tokens) >= lib.STRATA_RUN_AHEAD:  # the engine has paused for us
            self._runtime.scheduler.wake()
        known = len(self._parts)
        for token in tokens:
            self._tokens.append(token)
            if token.id not in self._runtime.tokenizer.stop_ids:
                self._parts += map(self._with_logprobs, self._parser.push(token.id))
            if self._parser.stopped:
                self.cancel()
                break
        if not ended and not self._parser.stopped:
            return [*self._parts[known:]]
        reason = self._finish_reason()
        self._parts += map(self._with_logprobs, self._parser.finish(cut_off=reason != "stop"))
        return [*self._parts[known:], Done(self._reply(reason))]

    def _with_logprobs(self, part: Reasoning | Text | ToolCall) -> Reasoning | Text | ToolCall:
        if not (self._wants_logprobs and isinstance(part, Text)):
            return part
        new = self._tokens[max(self._scored, self._parser.reasoning_tokens) :]
        self._scored = len(self._tokens)
        ends = self._runtime.tokenizer.stop_ids
        return Text(part.text, tuple(_logprob(token) for token in new if token.id not in ends))

    def _finish_reason(self) -> FinishReason:
        if self._parser.stopped or (self._tokens and self._tokens[-1].id in self._runtime.tokenizer.stop_ids):
            return "stop"
        return "length" if len(self._tokens) == self._max_tokens else "cancelled"

    def _reply(self, reason: FinishReason) -> Reply:
        text, reasoning = (
            "".join(p.text for p in self._parts if isinstance(p, kind)) for kind in (Text, Reasoning)
        )
        calls = [part for part in self._parts if isinstance(part, ToolCall)]
        whole = reason == "stop" and not calls and not self._parser.stopped
        drafts = self._drafting.record(self._tokens)
        return Reply(
            text=text,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            usage=Usage(
                len(self._job.prompt),
                self._job.cached,
                len(self._tokens),
                drafts.drafted,
                drafts.accepted,
                self._parser.reasoning_tokens,
            ),
            reasoning=reasoning,
            tool_calls=calls,
            parsed=self._parse(text) if whole else None,
            tokens=[token.id for token in self._tokens],
            logprobs=list(map(_logprob, self._tokens)) if self._wants_logprobs else None,
            timings=self._timings(),
            message=assistant_message(text, reasoning, calls),
        )

    def _parse(self, text: str) -> Any:
        try:
            return self._schema.parse(text) if self._schema else None
        except ValueError as error:  # a type's own validators can ask for more than its JSON Schema says
            raise SchemaError(f"the answer {text!r:.200} is refused by the schema: {error}") from error

    def _timings(self) -> Timings:
        job = self._job
        ended = job.finished_at or time.monotonic()
        started, first = job.started_at or ended, job.first_token_at or ended
        prompt_seconds, decode_seconds = first - started, ended - first
        prompt_rate = (job.read - job.cached) / prompt_seconds if prompt_seconds > 0 else 0.0
        decode_rate = max(0, len(self._tokens) - 1) / decode_seconds if decode_seconds > 0 else 0.0
        return Timings(started - job.submitted_at, prompt_seconds, decode_seconds, prompt_rate, decode_rate)


def _logprob(token: Token) -> Logprob:
    return Logprob(token.id, token.logprob, token.top)


def assistant_message(text: str, reasoning: str, calls: list[ToolCall]) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in calls
        ]
    return message
