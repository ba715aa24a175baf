"""One reply in the making: a request to a job, and the job's tokens to events."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from strata._binding.engine import Tokens
from strata._binding.sampler import Token
from strata._chat import Schema, as_tools
from strata._chat.dialect import Phase
from strata._chat.parser import reply_parser
from strata._chat.rounds import call_entry
from strata._chat.sections import Parsed
from strata._chat.unfinished import Unfinished
from strata._conversation.generation import Generation, Output
from strata._conversation.options import CONSTRAINTS, ChatOptions
from strata._conversation.oversize import fit_results
from strata._conversation.threads import FOR_REPLIES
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
from strata._options import sampler_fields, thinking_budget
from strata._runtime import POLL_SECONDS, Runtime
from strata._scheduling import Job, Pin
from strata._text import normalize_messages
from strata.speculative._drafting import Drafting

LONGEST_SILENCE = 5.0  # seconds; well within the time after which clients and proxies give up


@dataclass(frozen=True, slots=True)
class Request:
    """`prompt` is a list of messages if `chat` is set, and otherwise text or token ids."""

    prompt: str | Sequence[Any]
    chat: bool
    options: ChatOptions
    pin: Pin | None = None
    results: Sequence[Message] = ()  # those of `prompt` that give way to an error if they do not fit


class Turn:
    """Making one checks the request, and starts nothing. One thread at a time polls it."""

    def __init__(self, runtime: Runtime, request: Request, deadline: float) -> None:
        runtime.scheduler.check_open()
        self.request = request
        self._runtime = runtime
        self._deadline = deadline
        options = request.options
        self._drafting = Drafting(runtime, options)
        self._tools = as_tools(options.get("tools") or ())
        self._schema = None if options.get("schema") is None else Schema(options["schema"])
        self._sampling = sampler_fields(options, runtime.sampling)

        self._opening: list[Event] = []
        prompt = runtime.check_ids(self._encode(), room=1, rendered=request.chat)
        self._continues = self._unfinished()
        room = runtime.context - len(prompt)
        self._max_tokens = min(options.get("max_tokens") or room, room)
        self._parser = reply_parser(
            runtime.dialect,
            runtime.tokenizer,
            prompt.data,
            tools=self._tools,
            tool_choice=options.get("tool_choice"),
            stop=options.get("stop") or (),
            chat=request.chat,
            structured=any(options.get(name) is not None for name in CONSTRAINTS),
            continues=self._continues,
        )
        self._tokens: list[Token] = []
        self._parts: list[Parsed] = []
        self._scored = 0  # tokens whose log-probabilities a `Text` has carried
        self._cancelled = False
        self._generation = self._prepare(prompt, runtime.marks(prompt), resumed=False)
        self._first_job = self._generation.job
        self._silence_ends = time.perf_counter() + LONGEST_SILENCE

    def _encode(self) -> Any:
        runtime = self._runtime
        prompt = self.request.prompt
        if self.request.chat:
            return self._render()
        if isinstance(prompt, str):
            return runtime.tokenizer.encode_prompt(prompt, limit=runtime.context, deadline=self._deadline)
        return prompt

    def _render(self) -> list[int]:
        runtime = self._runtime
        request = self.request
        options = request.options
        render = partial(
            runtime.render, tools=self._tools, options=options, must_fit=True, deadline=self._deadline
        )
        if not request.results or options.get("continue_final_message"):
            if runtime.vision:  # a picture's file is read once, since it may change
                self.request = replace(request, prompt=normalize_messages(request.prompt))
            return render(self.request.prompt)
        messages: list[Any] = list(request.prompt)
        fitted = fit_results(render, messages, request.results, runtime.context, options.get("max_tokens"))
        self.request = replace(request, prompt=fitted.messages)
        self._opening += fitted.replacements
        return fitted.prompt

    def _unfinished(self) -> Unfinished | None:
        if not self.request.options.get("continue_final_message"):
            return None
        return Unfinished.last_of(normalize_messages(self.request.prompt[-1:]), self._runtime.dialect)

    def _prepare(self, prompt: Tokens, marks: list[int], *, resumed: bool) -> Generation:
        runtime = self._runtime
        options = self.request.options
        max_tokens = self._max_tokens - len(self._tokens)
        masker = runtime.maskers.make(
            prompt.data,
            schema=self._schema,
            regex=options.get("regex"),
            grammar=options.get("grammar"),
            tools=self._tools,
            tool_choice=options.get("tool_choice"),
            think_budget=thinking_budget(options.get("think")),
            max_tokens=max_tokens,
            chat=self.request.chat,
            resumed=resumed,
            continues=self._continues,
        )
        sampler = runtime.engine.sampler(
            stop_tokens=sorted(runtime.tokenizer.stop_ids),
            bias=dict(options.get("logit_bias") or {}),
            masker=masker,
            max_tokens=max_tokens,
            **self._sampling,
            **self._drafting.sampler_arguments(self._sampling),
        )
        sights = runtime.sights(prompt, self.request.prompt)
        job = Job(
            prompt=prompt,
            sampler=sampler,
            sights=sights,
            marks=marks,
            pin=self.request.pin,
            deadline=self._deadline,
        )
        return Generation(runtime, job, sampler)

    def start(self) -> None:
        self._runtime.submit(self._generation.job)
        if self._cancelled:
            self._generation.cancel()

    def cancel(self) -> None:
        """Stop the compute. From any thread; polling then ends with what was generated so far."""
        self._cancelled = True
        self._generation.cancel()

    def poll(self) -> list[Event]:
        """Wait a little, and return what has happened since the last call. `Done` comes last."""
        return self._take_opening() or self._or_progress(self._events(self._generation.read(POLL_SECONDS)))

    async def poll_async(self) -> list[Event]:
        if self._opening:
            return self._take_opening()
        news = await self._generation.read_async(self._silence_ends)
        if not isinstance(news, Output):
            return self._or_progress(self._events(news))
        # Checking a call or an answer may take time, and runs the user's validators.
        return self._or_progress(await FOR_REPLIES.run(partial(self._events, news)))

    def _take_opening(self) -> list[Event]:
        events = self._opening
        self._opening = []
        return events

    def _or_progress(self, events: list[Event]) -> list[Event]:
        """A queue, a slow step and text that is held back must not look like a hang."""
        now = time.perf_counter()
        if not events and now < self._silence_ends:
            return []
        self._silence_ends = now + LONGEST_SILENCE
        job = self._first_job
        if job.read < len(job.prompt):
            return events or [Progress("prompt", job.read, len(job.prompt))]
        return events or [Progress("reply", len(self._tokens), self._max_tokens)]

    def _events(self, news: Progress | Output | None) -> list[Event]:
        if news is None:
            return []
        if isinstance(news, Progress):
            return [news] if self._generation.job is self._first_job else []
        known = len(self._parts)
        known_tokens = len(self._tokens)
        self._push(news.tokens)
        goes_on = not self._parser.stopped and (not news.ended or self._resume())
        self._runtime.counters.count_tokens(max(0, len(self._tokens) - known_tokens))
        if goes_on:
            return [*self._parts[known:]]
        self._runtime.check_result(self._first_job)
        self._add(self._parser.finish(cut_off=self._finish_reason() != "stop"))
        return [*self._parts[known:], Done(self._reply())]

    def _push(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            self._tokens.append(token)
            if token.id not in self._runtime.tokenizer.stop_ids:
                self._add(self._parser.push(token.id))
            if self._parser.stopped:
                self.cancel()
                return

    def _resume(self) -> bool:
        """If the model ended its reply with only a thought, close that, and start a job for the answer."""
        if not self._has_end_token() or (closing := self._parser.resumption()) is None:
            return False
        self._tokens.pop()
        room = self._max_tokens - len(self._tokens)
        self._push([Token(id, logprob=0.0, top={}, drafted=0, accepted=False) for id in closing[:room]])
        if len(self._tokens) == self._max_tokens:
            return False
        ids = [*self._first_job.prompt.tolist(), *(token.id for token in self._tokens)]
        self._generation = self._prepare(self._runtime.check_ids(ids, rendered=True), [], resumed=True)
        self.start()
        return True

    def _has_end_token(self) -> bool:
        return bool(self._tokens) and self._tokens[-1].id in self._runtime.tokenizer.stop_ids

    @property
    def _wants_logprobs(self) -> bool:
        return self._sampling["logprobs"] >= 0

    def _add(self, parts: Sequence[Parsed]) -> None:
        for part in parts:
            if self._wants_logprobs and isinstance(part, Text):
                part = Text(part.text, self._new_logprobs())
            self._parts.append(part)

    def _new_logprobs(self) -> tuple[Logprob, ...]:
        new = self._tokens[max(self._scored, self._parser.reasoning_tokens) :]
        self._scored = len(self._tokens)
        return tuple(_logprob(token) for token in new if token.id not in self._runtime.tokenizer.stop_ids)

    def _finish_reason(self) -> FinishReason:
        if self._parser.stopped or self._has_end_token():
            return "stop"
        return "length" if len(self._tokens) == self._max_tokens else "cancelled"

    def _reply(self) -> Reply:
        text = "".join(part.text for part in self._parts if isinstance(part, Text))
        reasoning = "".join(part.text for part in self._parts if isinstance(part, Reasoning))
        calls = [part for part in self._parts if isinstance(part, ToolCall)]
        reason = self._finish_reason()
        is_whole = reason == "stop" and not calls and not self._parser.stopped
        drafts = self._drafting.record(self._tokens)
        usage = Usage(
            prompt_tokens=len(self._first_job.prompt),
            cached_tokens=self._first_job.cached,
            completion_tokens=len(self._tokens),
            drafted_tokens=drafts.drafted,
            accepted_tokens=drafts.accepted,
            reasoning_tokens=self._parser.reasoning_tokens,
        )
        before = self._continues or Unfinished("", "", Phase.UNDECIDED)
        return Reply(
            text=text,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            usage=usage,
            reasoning=reasoning,
            tool_calls=calls,
            parsed=self._parse(text) if is_whole else None,
            stop_string=self._parser.stop_string,
            tokens=[token.id for token in self._tokens],
            logprobs=list(map(_logprob, self._tokens)) if self._wants_logprobs else None,
            timings=self._timings(),
            message=assistant_message(before.content + text, before.reasoning + reasoning, calls),
        )

    def _parse(self, text: str) -> Any:
        try:
            return self._schema.parse(text) if self._schema else None
        except ValueError as error:  # a type's own validators can ask for more than its JSON Schema says
            raise SchemaError(f"the answer {text!r:.200} is refused by the schema: {error}") from error

    def _timings(self) -> Timings:
        job = self._first_job
        ended = self._generation.job.finished_at or time.perf_counter()
        started = job.started_at or ended
        first_token = job.first_token_at or ended
        prompt_seconds = first_token - started
        decode_seconds = ended - first_token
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
        message["tool_calls"] = list(map(call_entry, calls))
    return message
