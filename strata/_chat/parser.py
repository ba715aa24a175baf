"""A reply's tokens, as they arrive, to reasoning, text and tool calls.

Reasoning markers are tokens, so their spelling in text means nothing. Calls are found in the text, because
many vocabularies have no token for their tags.
"""

import re
from collections.abc import Sequence
from typing import TypeAlias

from strata._chat.calls import understand
from strata._chat.dialect import Dialect, Phase
from strata._chat.syntaxes import Syntax
from strata._chat.tools import Tool
from strata._events import Reasoning, Text, ToolCall
from strata._text import TextStream, Tokenizer

Parsed: TypeAlias = Reasoning | Text | ToolCall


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
        tools: Sequence[Tool],
        stop: Sequence[str],
        chat: bool,
        structured: bool,
        tool_choice: object = None,
    ) -> None:
        if tool_choice == "none":
            tools = ()
        self._tokenizer = tokenizer
        self._chat = chat
        self._thoughts = dialect.thoughts if chat else None
        syntax = dialect.syntax
        self._tags = {
            tokenizer.markers.get(tag) for tag in (*syntax.openers, *syntax.inner_tags, syntax.closer)
        }
        self._decoder = TextStream(tokenizer, (), continuation=structured or not chat)
        self._text = TextStream(tokenizer, stop, continuation=True)
        self._answer = _Answer(dialect.syntax, tools if chat else (), self._text, structured)
        self._phase = dialect.phase_after(prompt_ids) if chat else Phase.ANSWER
        ends_with_opener = self._thoughts and len(prompt_ids) and prompt_ids[-1] == self._thoughts.opener
        self._skip = "\n" if ends_with_opener else ""  # the template's line breaks that are still to come
        self._held = ""  # whitespace that may turn out to stand before a reasoning marker
        self._pushed = 0
        self.reasoning_tokens = 0  # up to the end of the thought, if there is one

    @property
    def stopped(self) -> bool:
        """Whether a stop string has matched. Later tokens are ignored."""
        return self._text.stopped

    def push(self, token_id: int) -> list[Parsed]:
        was_thinking = self._phase is Phase.THOUGHT
        events = self._read(token_id)
        self._pushed += 1
        if was_thinking or self._phase is Phase.THOUGHT:
            self.reasoning_tokens = self._pushed
        return events

    def _read(self, token_id: int) -> list[Parsed]:
        if self.stopped or token_id >= self._tokenizer.size:  # the logits may be wider than the vocabulary
            return []
        if self._thoughts and token_id in (self._thoughts.opener, self._thoughts.closer):
            return self._turn(token_id == self._thoughts.opener, self._thoughts.after_closer or "\n")
        if self._chat and self._tokenizer.is_control(token_id) and token_id not in self._tags:
            return []
        return self._route(self._decoder.push(token_id))

    def resumption(self) -> list[int] | None:
        """At the end token: the tokens to go on with if the reply has only thought so far, or else None."""
        if self._thoughts is None or self._phase is not Phase.THOUGHT:
            return None
        return self._thoughts.closing(self._tokenizer)

    def finish(self, cut_off: bool) -> list[Parsed]:
        """Whatever was held back. `cut_off` says that the model did not end the reply itself."""
        events = self._route(self._decoder.flush())
        if self._held:
            events += (
                [Reasoning(self._held)] if self._phase is Phase.THOUGHT else self._answer.feed(self._held)
            )
            self._held = ""
        return events + self._answer.finish(cut_off)

    def _turn(self, opens: bool, gap: str) -> list[Parsed]:
        """Acts on a reasoning marker. One that is out of place is dropped."""
        if self._phase is Phase.ANSWER or (opens and self._phase is Phase.THOUGHT):
            return []
        events = self._route(self._decoder.flush())
        self._phase, self._skip = (Phase.THOUGHT, "\n") if opens else (Phase.ANSWER, gap)
        self._held = ""
        return events

    def _route(self, text: str) -> list[Parsed]:
        while self._skip and text.startswith("\n"):
            text, self._skip = text[1:], self._skip[1:]
        if not text:
            return []
        self._skip = ""
        if self._phase is Phase.THOUGHT:
            text, self._held = self._held + text.removesuffix("\n"), "\n" * text.endswith("\n")
            return [Reasoning(text)] if text else []
        if self._phase is Phase.UNDECIDED:
            self._held += text
            if text.isspace():
                return []
            text, self._held, self._phase = self._held, "", Phase.ANSWER
        return self._answer.feed(text)


class _Answer:
    """Separates an answer's calls from its text, which alone is searched for stop strings."""

    def __init__(self, syntax: Syntax, tools: Sequence[Tool], stream: TextStream, structured: bool) -> None:
        self._stream = stream
        self._leading = syntax.leading or structured  # whether text rules out any later call
        self._syntax = syntax
        self._tools = {tool.name: tool for tool in tools}
        tags = (*syntax.openers, syntax.closer)
        starts = [tag[:length] for tag in tags for length in range(1, len(tag))]
        self._tag = re.compile(
            f"({'|'.join(map(re.escape, tags))})|(?:{'|'.join(map(re.escape, starts))})\\Z"
        )
        self._events: list[Parsed] = []
        self._pending = ""  # what may be the start of a tag
        self._space: list[str] = []  # whitespace, which is dropped if only calls follow
        self._opener = ""  # of the open block, if there is one
        self._body: list[str] = []
        self._spoke = False
        self._after_call = False

    def feed(self, text: str) -> list[Parsed]:
        self._scan(text)
        events, self._events = self._events, []
        return events

    def finish(self, cut_off: bool) -> list[Parsed]:
        while self._opener:
            body, self._pending = "".join(self._body) + self._pending, ""
            self._scan(self._close_block(body, cut_off))
        if not (cut_off and len(self._pending) > 1):  # a lone `<` is likelier text than half a tag
            self._say(self._pending)
        if not self._after_call:
            self._show(self._stream.release("".join(self._space)))
        self._show(self._stream.flush())
        self._pending, self._space = "", []
        return self.feed("")

    def _scan(self, text: str) -> None:
        text, self._pending = self._pending + text, ""
        while text and not self._stream.stopped:
            if not self._tools or (self._leading and self._spoke):
                self._show(self._stream.release("".join(self._space) + text))
                self._space = []
                return
            found = self._tag.search(text)
            before, tag, text = (
                (text[: found.start()], found[0], text[found.end() :]) if found else (text, "", "")
            )
            if self._opener:
                self._body.append(before)
            else:
                self._say(before)
            if self._leading and self._spoke:
                text = tag + text
            elif not found or not found[1]:
                self._pending = tag
            elif self._opener:
                text = self._tag_in_block(tag) + text
            elif tag != self._syntax.closer and not self._stream.stopped:  # a stray closer is dropped
                self._show(self._stream.flush())
                self._opener = tag

    def _tag_in_block(self, tag: str) -> str:
        """Returns the text that must be scanned again."""
        if tag == self._syntax.closer and self._syntax.ends_at_closer(body := "".join(self._body)):
            return self._close_block(body, cut_off=False) + tag
        self._body.append(tag)
        return ""

    def _close_block(self, body: str, cut_off: bool) -> str:
        """Returns the text that follows the block's calls."""
        calls, rest = self._syntax.read(self._opener, body)
        self._opener, self._body = "", []
        if not calls:
            self._say(rest)
            return ""
        if cut_off and (calls[-1].error or self._syntax.needs_closer):
            calls[-1] = calls[-1]._replace(error="the reply was cut off before the call ended")
        self._events += [understand(call, self._tools, self._syntax.quotes_strings) for call in calls]
        self._after_call = True
        if not self._spoke:
            self._space = []
        return rest

    def _say(self, text: str) -> None:
        if self._after_call:
            text = text.lstrip()
        if words := text.rstrip():
            self._show(self._stream.release("".join(self._space) + words))
            self._space, self._spoke, self._after_call = [], True, False
        self._space.append(text[len(words) :])

    def _show(self, text: str) -> None:
        if text:
            self._events.append(Text(text))
