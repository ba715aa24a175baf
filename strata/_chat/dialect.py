"""How a model marks its reasoning and its tool calls, as its chat template shows."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from typing import Any

from strata._chat.harmony.tokens import Harmony
from strata._chat.inline_thoughts import THOUGHT_MARKERS, move_thought
from strata._chat.syntaxes import SYNTAXES, Call, HarmonyCalls, Hermes, Syntax
from strata._chat.tools import CheckedTool
from strata._text import ChatTemplate, Tokenizer
from strata._text.guard import MarkedText, Marker
from strata._text.messages import Message, template_messages

_GEMMA_MARKERS = ("<|channel>", "<channel|>")


class Phase(Enum):
    UNDECIDED = auto()  # the model may still open a thought
    THOUGHT = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class Thoughts:
    """The tokens around reasoning, and the line breaks that the template puts around the closing one."""

    opener: int
    closer: int
    before_closer: str
    after_closer: str
    label: str = ""  # what follows the opener, before its line break

    def closing(self, tokenizer: Tokenizer) -> list[int]:
        """The tokens that end a thought as the template would."""
        before = tokenizer.encode_continuation(self.before_closer)
        after = tokenizer.encode_continuation(self.after_closer)
        return [*before, self.closer, *after]


class Dialect:
    """Immutable. A template whose tool syntax is unknown, or that has none, gets Hermes's."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        template = ChatTemplate(metadata, tokenizer).tool_source
        possible = (syntax for syntax in SYNTAXES if tokenizer.markers.keys() >= set(syntax.needs_tokens))
        own = next((syntax for syntax in possible if syntax.is_used_by(template)), None)
        self.syntax: Syntax = own or Hermes()
        self.thoughts = _find_thoughts(template, tokenizer.markers)
        self.harmony = Harmony(tokenizer) if isinstance(own, HarmonyCalls) else None
        self._template = template
        self._knows_tools = own is not None
        self._lists_tools = own is not None and bool(re.search(r"\btools\b", template))
        self._writes_calls = own is not None and "tool_calls" in template
        self._markers = frozenset(tokenizer.markers.values())

    def phase_after(self, prompt_ids: Sequence[int]) -> Phase:
        """Where a chat reply starts. Content holds no markers, so the prompt's last one tells."""
        if self.thoughts is None:
            return Phase.ANSWER
        last = next((token for token in reversed(prompt_ids) if token in self._markers), -1)
        if last == self.thoughts.opener:
            return Phase.THOUGHT
        return Phase.ANSWER if last == self.thoughts.closer else Phase.UNDECIDED

    def answer_opening(self, prompt_ids: Sequence[int], tokenizer: Tokenizer) -> list[int]:
        """The tokens after which the answer begins at once."""
        if self.harmony:
            return [self.harmony.channel, *self.harmony.final]
        is_thinking = self.phase_after(prompt_ids) is Phase.THOUGHT
        return self.thoughts.closing(tokenizer) if self.thoughts and is_thinking else []

    def prepare(
        self, messages: Sequence[Any], tools: Sequence[CheckedTool]
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """Arguments for `ChatTemplate.render`, with whatever the template would drop written into content."""
        turns = template_messages(messages)
        for turn in turns:
            self._rename_calls(turn)
            if turn["role"] == "assistant":
                move_thought(turn, may_lack_opener=self.thoughts is not None)
        definitions = [self.syntax.adapt_definition(tool.definition) for tool in tools]
        if not self._writes_calls:
            turns = list(map(self._with_calls_written, turns))
        turns = (
            self.syntax.adapt(turns, self._template) if self._knows_tools else _with_results_as_user(turns)
        )
        if self._lists_tools:
            return turns, definitions or None
        return _with_tools_described(turns, definitions, self.syntax) if turns and tools else turns, None

    def _rename_calls(self, turn: Message) -> None:
        holders = [(turn, "tool_call_id"), *((call, "id") for call in turn.get("tool_calls", ()))]
        for holder, key in holders:
            if isinstance(holder.get(key), str):
                holder[key] = self.syntax.call_id(holder[key])

    def _with_calls_written(self, turn: Message) -> Message:
        functions = [call["function"] for call in turn.pop("tool_calls", ())]
        if not functions:
            return turn
        parts = self.syntax.write([Call(function["name"], function["arguments"]) for function in functions])
        return turn | {"content": MarkedText(turn["content"] and turn["content"] + "\n", *parts)}


def _find_thoughts(template: str, markers: Mapping[str, int]) -> Thoughts | None:
    template = template.replace("\\n", "\n")
    for opener, closer in (*THOUGHT_MARKERS, _GEMMA_MARKERS):
        if opener in markers and closer in markers and (opener in template or closer in template):
            gaps = re.findall(rf"(\n?){re.escape(closer)}(\n?\n?)", template)
            before, after = max(gaps, key=lambda gap: len("".join(gap)), default=("\n", "\n\n"))
            return Thoughts(
                markers[opener], markers[closer], before, after, "thought" * (opener in _GEMMA_MARKERS)
            )
    return None


def _with_results_as_user(turns: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, run in groupby(turns, key=lambda turn: turn["role"]):
        if role != "tool":
            merged += run
            continue
        parts: list[str] = []
        for turn in run:
            parts += ["\n", Marker("<tool_response>"), f"\n{turn['content']}\n", Marker("</tool_response>")]
        merged.append({"role": "user", "content": MarkedText(*parts[1:])})
    return merged


def _with_tools_described(
    turns: list[Message], definitions: list[dict[str, Any]], syntax: Syntax
) -> list[Message]:
    system, *rest = turns if turns[0]["role"] == "system" else [{"role": "system", "content": ""}, *turns]
    listing = "\n".join(json.dumps(definition, ensure_ascii=False) for definition in definitions)
    content = MarkedText(
        system["content"] and system["content"] + "\n\n",
        f"You can call these functions:\n<tools>\n{listing}\n</tools>\n\nTo call one, reply in this form:\n",
        *syntax.write([Call("function_name", {"parameter_name": "value"})]),
    )
    return [system | {"content": content}, *rest]
