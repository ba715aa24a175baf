"""A reply's tokens, as they arrive, to reasoning, text and tool calls.

Reasoning markers are tokens, so their spelling in text means nothing. Calls are found in the text, because
many vocabularies have no token for their tags. A marker that is out of place is text like any other.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from strata._chat.dialect import Dialect, Phase, Thoughts
from strata._chat.harmony.parser import HarmonyParser, first_part
from strata._chat.sections import Answer, Parsed, Thought
from strata._chat.splitter import REREAD_SHARE, Calls
from strata._chat.tools import CheckedTool
from strata._chat.unfinished import Unfinished
from strata._text import TextStream, Tokenizer


@dataclass
class _Doubt:
    """A closing marker that may be quoted, or part of a call's value. What follows it will tell."""

    open_call: str
    tokens: list[int] = field(default_factory=list)
    judged: int = 0  # how many of them it took to find no verdict


class ReplyParser:
    """Takes every token of one reply but the stop token. Unless `chat` is set, everything is text.

    Around a thought, only the line breaks that templates write are dropped, so that rendering the message
    gives the generated tokens again. A `structured` answer is a call only if it starts as one.
    """

    def __init__(
        self,
        dialect: Dialect,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        tools: Sequence[CheckedTool],
        stop: Sequence[str],
        chat: bool,
        structured: bool,
        tool_choice: object = None,
        continues: Unfinished | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._thoughts = dialect.thoughts if chat else None
        self._structured = structured
        # A grammar starts at the first closing marker, so under one that marker always ends the thought.
        self._has_grammar = structured or (bool(tools) and tool_choice not in (None, "auto"))
        by_name = {tool.name: tool for tool in tools} if chat and tool_choice != "none" else {}
        self._decoder = TextStream(tokenizer, (), continuation=structured or not chat or bool(continues))
        self._text = TextStream(tokenizer, stop, continuation=True)
        is_named = tool_choice not in (None, "auto", "required")
        self._thought = Thought(dialect.syntax, {} if is_named else by_name)
        self._answer = Answer(
            dialect.syntax, by_name, self._text, structured, continues.content if continues else ""
        )
        self._phase = dialect.phase_after(prompt_ids) if chat else Phase.ANSWER
        if continues:
            self._phase = continues.phase
        ends_with_opener = self._thoughts and len(prompt_ids) and prompt_ids[-1] == self._thoughts.opener
        self._skip = "\n" if ends_with_opener else ""  # the template's line breaks that are still to come
        self._space = ""  # at the start, where a thought may still open
        self._events: list[Parsed] = []
        self._unread: deque[int] = deque()
        self._doubt: _Doubt | None = None
        self._has_thought = self._phase is Phase.THOUGHT
        self._has_resumed = False
        self._read_count = 0
        self.reasoning_tokens = 0  # up to the end of the thought, if there is one

    @property
    def stopped(self) -> bool:
        """Whether a stop string has matched. Later tokens are ignored."""
        return self._text.stopped

    @property
    def stop_string(self) -> str | None:
        return self._text.matched

    @property
    def is_thinking(self) -> bool | None:
        """None after a closing marker that may yet turn out to be part of the thought."""
        return None if self._doubt else self._phase is Phase.THOUGHT

    def push(self, token_id: int) -> list[Parsed]:
        self._unread.append(token_id)
        self._read_tokens(ended=False)
        return self._take_events()

    def resumption(self) -> list[int] | None:
        """At the end token: None if the reply is over, or else the tokens that it must go on with.

        A reply is not over while it has only thought. The tokens close the thought, if it is still open.
        """
        if self._thoughts is None or self._has_resumed:
            return None
        self._end(cut_off=False)
        if not self._has_thought or not self._answer.is_blank:
            return None
        if self._structured and self._phase is Phase.ANSWER:  # its grammar allowed a blank answer
            return None
        self._has_resumed = True
        return self._thoughts.closing(self._tokenizer) if self._phase is Phase.THOUGHT else []

    def finish(self, cut_off: bool) -> list[Parsed]:
        """Whatever was held back. `cut_off` says that the model did not end the reply itself."""
        self._end(cut_off)
        self._events += self._thought.cut()
        self._events += self._answer.feed(self._space) + self._answer.finish(cut_off)
        self._space = ""
        return self._take_events()

    def _take_events(self) -> list[Parsed]:
        events = self._events
        self._events = []
        return events

    def _end(self, cut_off: bool) -> None:
        self._read_tokens(ended=True)
        self._route(self._decoder.flush())
        if self._phase is Phase.THOUGHT and not cut_off:
            reasoning, calls = self._thought.last_calls(must_fit=self._has_grammar)
            self._events += reasoning + self._answer.take(calls)

    def _read_tokens(self, ended: bool) -> None:
        while self._unread or (ended and self._doubt):
            if self._doubt is None:
                self._read(self._unread.popleft())
                continue
            self._doubt.tokens += self._unread
            self._unread.clear()
            self._settle(self._doubt, ended)

    def _read(self, token: int) -> None:
        self._read_count += 1
        thoughts = self._thoughts
        was_thinking = self._phase is Phase.THOUGHT
        if self.stopped or token >= self._tokenizer.size:  # the logits may be wider than the vocabulary
            pass
        elif thoughts and token == thoughts.opener and self._phase is Phase.UNDECIDED:
            self._enter(Phase.THOUGHT, thoughts.label + "\n")
        elif thoughts and token == thoughts.closer and self._phase is not Phase.ANSWER:
            self._meet_closer(thoughts)
        else:
            self._route(self._decoder.push(token))
        if was_thinking or self._phase is Phase.THOUGHT:
            self.reasoning_tokens = self._read_count

    def _meet_closer(self, thoughts: Thoughts) -> None:
        self._route(self._decoder.flush())
        prose = self._thought.splitter.prose_so_far
        open_call = self._thought.open_call()
        may_be_text = open_call or prose.opening_quote or prose.in_code_span
        if may_be_text and not self._has_grammar and not self._has_resumed:
            self._doubt = _Doubt(open_call)
        else:
            self._close_thought(thoughts)

    def _settle(self, doubt: _Doubt, ended: bool) -> None:
        """Once it is known what the marker was, the tokens after it are read."""
        thoughts = self._thoughts
        assert thoughts
        if not ended and len(doubt.tokens) <= doubt.judged * (1 + REREAD_SHARE):
            return
        doubt.judged = len(doubt.tokens)
        marker = self._tokenizer.piece(thoughts.closer).decode()
        pieces = (self._tokenizer.piece(token) for token in doubt.tokens if token < self._tokenizer.size)
        after = b"".join(pieces).decode(errors="replace")
        is_text = self._is_text(thoughts, doubt.open_call, marker, after)
        if is_text is None and not ended:
            return
        self._doubt = None
        self._unread += doubt.tokens
        if is_text:
            self._route(marker)
        else:
            self._close_thought(thoughts)

    def _is_text(self, thoughts: Thoughts, open_call: str, marker: str, after: str) -> bool | None:
        """Whether a closing marker is text, or None if `after` does not yet show it."""
        prose = self._thought.splitter.prose_so_far
        if not after:
            return None
        if prose.opening_quote and after.startswith(prose.opening_quote):
            return True
        if not open_call:
            if not prose.in_code_span:
                return False
            rest_of_line, line_break, _ = after.partition("\n")
            if "`" in rest_of_line:
                return True
            return False if line_break else None
        # A thinking budget closes a thought anywhere, in just the template's form.
        gap = thoughts.after_closer
        if gap and open_call.endswith(thoughts.before_closer) and after.startswith(gap):
            return False
        for piece in self._thought.splitter.preview(marker + after):
            if isinstance(piece, Calls) and piece.is_whole and piece.text.startswith(open_call + marker):
                return True
        return None

    def _close_thought(self, thoughts: Thoughts) -> None:
        self._events += self._thought.close()
        self._enter(Phase.ANSWER, thoughts.after_closer or "\n")

    def _enter(self, phase: Phase, line_breaks: str) -> None:
        self._phase = phase
        self._skip = line_breaks
        self._space = ""
        self._has_thought = True

    def _route(self, text: str) -> None:
        while self._skip and text.startswith(self._skip[0]):
            text = text[1:]
            self._skip = self._skip[1:]
        if not text:
            return
        self._skip = ""
        if self._phase is Phase.THOUGHT:
            self._events += self._thought.feed(text)
        elif self._phase is Phase.UNDECIDED and text.isspace():
            self._space += text
        else:
            self._events += self._answer.feed(self._space + text)
            self._space = ""
            self._phase = Phase.ANSWER


def reply_parser(
    dialect: Dialect,
    tokenizer: Tokenizer,
    prompt_ids: Sequence[int],
    *,
    tools: Sequence[CheckedTool],
    stop: Sequence[str],
    chat: bool,
    structured: bool,
    tool_choice: object = None,
    continues: Unfinished | None = None,
) -> ReplyParser | HarmonyParser:
    if chat and dialect.harmony:
        by_name = {} if tool_choice == "none" else {tool.name: tool for tool in tools}
        return HarmonyParser(dialect.harmony, dialect.syntax, tokenizer, by_name, stop, first_part(continues))
    return ReplyParser(
        dialect,
        tokenizer,
        prompt_ids,
        tools=tools,
        stop=stop,
        chat=chat,
        structured=structured,
        tool_choice=tool_choice,
        continues=continues,
    )
