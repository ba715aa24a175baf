"""From a request's schema, regex, grammar, tool choice and thinking budget to a `LogitMasker`."""

import json
import re
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from strata._chat import lark
from strata._chat.dialect import Dialect, Phase
from strata._chat.harmony.masker import HarmonyMasker
from strata._chat.harmony.parser import Part, first_part
from strata._chat.harmony.tokens import Harmony
from strata._chat.masker import WORD_BITS, LogitMasker, Mask
from strata._chat.parser import ReplyParser
from strata._chat.schema import Schema
from strata._chat.tools import CheckedTool
from strata._chat.unfinished import Unfinished
from strata._errors import SchemaError
from strata._support.shutdown import delays_exit
from strata._text import Tokenizer
from strata._text.tokenizer import check_text

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# llguidance's own limits end a reply midway on schemas that it has accepted.
_ROW_ITEMS = 2_000_000  # four for each optional key, of which no grammar within its size limit has so many
_STEP_ITEMS = 20_000_000  # about a second's work for one mask
_STEP_LEXER_FUEL = 14_000_000  # likewise


class MaskerFactory:
    """One for each Model. Any thread may call; the first grammar pays for indexing the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, dialect: Dialect, vocabulary_size: int) -> None:
        self._tokenizer = tokenizer
        self._dialect = dialect
        self._size = vocabulary_size
        self._lock = threading.Lock()
        self._index: LLTokenizer | None = None

    @delays_exit()
    def make(
        self,
        prompt_ids: Sequence[int],
        *,
        schema: Schema | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        tools: Sequence[CheckedTool] = (),
        tool_choice: Any = None,
        think_budget: int | None = None,
        max_tokens: int,
        chat: bool,
        resumed: bool = False,
        continues: Unfinished | None = None,
    ) -> LogitMasker | HarmonyMasker | None:
        """None if nothing needs constraining. Whatever cannot be enforced is a `SchemaError` now.

        `resumed` is for a reply that goes on after a thought, and must say something before it ends.
        """
        if think_budget is not None and think_budget < 0:
            raise ValueError(f"a thinking budget cannot be negative, and is {think_budget}")
        phase = self._dialect.phase_after(prompt_ids) if chat and not resumed else Phase.ANSWER
        if continues and not resumed:
            phase = continues.phase
        answer = self._answer_grammar(schema, regex, grammar)
        if chat and (harmony := self._dialect.harmony):
            budget = think_budget if think_budget is not None and think_budget < max_tokens else None
            part = Part.HEADER if resumed else first_part(continues)
            return self._in_channels(harmony, part, answer, tools, tool_choice, budget, resumed)
        grammars = self._with_calls(answer, tools if chat else (), tool_choice)
        budget_binds = think_budget is not None and think_budget < max_tokens and phase is not Phase.ANSWER
        if not grammars and not budget_binds and not resumed:
            return None
        matcher = self._compile(grammars) if grammars else None
        must_speak = resumed and answer is None  # the caller's own grammar says whether it may be blank
        parser = None
        if budget_binds and not matcher:
            parser = ReplyParser(
                self._dialect,
                self._tokenizer,
                prompt_ids,
                tools=tools,
                stop=(),
                chat=True,
                structured=False,
                continues=continues,
            )
        thoughts = self._dialect.thoughts
        return LogitMasker(
            self._tokenizer, thoughts, self._text_mask, phase, matcher, think_budget, must_speak, parser
        )

    def _in_channels(
        self,
        harmony: Harmony,
        part: Part,
        answer: str | None,
        tools: Sequence[CheckedTool],
        tool_choice: Any,
        budget: int | None,
        resumed: bool,
    ) -> HarmonyMasker | None:
        rules = lark.Lark(self._tokenizer.markers)
        mode, chosen = _choose(tools, tool_choice)
        may_call = bool(tools) and mode != "none"
        must_call = mode in ("required", "named")
        to_final = f'"final" <[{harmony.message}]>'
        to_call = ""
        if part is Part.ANSWER:
            to_final = ""
            to_call = " ".join(f"<[{token}]>" for token in (harmony.end, *harmony.next_message))
        options = []
        if must_call or (answer and may_call):
            options.append(f"{to_call} {self._dialect.syntax.grammar(rules, chosen, several=False)}")
        if answer and not must_call:
            options.append(f"{to_final} @answer")
        if not options and budget is None and not resumed and (may_call or not tools):
            return None
        grammars = {"reply": rules.source(lark.either(options)), **({"answer": answer} if answer else {})}
        forced = (harmony.channel,) if part is Part.HEADER and not resumed else ()
        matcher = self._compile(grammars) if options else None
        words = -(-self._size // WORD_BITS)
        return HarmonyMasker(
            harmony, self._tokenizer, words, part, forced, matcher, 0 if resumed else budget, may_call
        )

    def _answer_grammar(self, schema: Schema | None, regex: str | None, grammar: str | None) -> str | None:
        if sum(given is not None for given in (schema, regex, grammar)) > 1:
            raise ValueError("give only one of schema, regex and grammar")
        rules = lark.Lark(self._tokenizer.markers)
        if schema is not None:
            return rules.source(rules.json(schema.json_schema, space=" ?"))
        if regex is not None:
            check_text(regex, "regex")
            return rules.source(lark.regex(regex))
        if grammar is None:
            return None
        check_text(grammar, "grammar")
        from llguidance.gbnf_to_lark import any_to_lark

        try:
            return any_to_lark(grammar)
        except Exception as error:  # the converter raises nothing narrower
            raise SchemaError(f"the grammar is neither GBNF nor Lark with a `start` rule: {error}") from None

    def _with_calls(
        self, answer: str | None, tools: Sequence[CheckedTool], tool_choice: Any
    ) -> dict[str, str]:
        """Lark sources by name, the outermost first."""
        syntax = self._dialect.syntax
        rules = lark.Lark(self._tokenizer.markers)
        mode, chosen = _choose(tools, tool_choice)
        if mode in ("required", "named"):
            calls = rules.source(syntax.grammar(rules, chosen, several=mode == "required"))
            if answer:  # unused in this turn, but a mistake in it should not wait for the next
                self._compile({"answer": answer})
            return {"calls": calls}
        if answer and tools and mode == "auto":
            calls = syntax.grammar(rules, tools, several=True)
            return {"calls": rules.source(f"{calls} | @answer"), "answer": answer}
        if answer:
            return {"answer": answer}
        if tools and mode == "none":
            text = lark.text_without(syntax.openers, leading=syntax.leading)
            return {"text": rules.source(rules.terminal(text))}
        return {}

    def _compile(self, grammars: dict[str, str]) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        parts = [{"name": name, "lark_grammar": source} for name, source in grammars.items()]
        limits = LLParserLimits(
            max_items_in_row=_ROW_ITEMS,
            step_max_items=_STEP_ITEMS,
            step_lexer_fuel=_STEP_LEXER_FUEL,
            verbose_errors=False,
        )
        matcher = LLMatcher(self._indexed(), json.dumps({"grammars": parts}), log_level=0, limits=limits)
        matcher.compute_bitmask()  # some grammars fail only at their first step
        if matcher.is_error():
            raise SchemaError(f"the constraint cannot be enforced: {_reason(matcher)}")
        return matcher

    def _indexed(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._index is None:
                vocabulary = TokenizerWrapper(_Vocabulary(self._tokenizer, self._size))
                self._index = LLTokenizer(vocabulary, eos_token=sorted(self._tokenizer.stop_ids))
            return self._index

    @cached_property
    def _text_mask(self) -> Mask:
        """Any text, but no reasoning marker and nothing that would end the reply."""
        tokenizer = self._tokenizer
        words = -(-self._size // WORD_BITS)
        allowed = np.arange(words * WORD_BITS) < min(tokenizer.size, self._size)
        banned = {*tokenizer.stop_ids, *filter(tokenizer.is_control, tokenizer.markers.values())}
        banned -= {tokenizer.markers.get(tag) for tag in self._dialect.syntax.tags}
        if thoughts := self._dialect.thoughts:
            banned |= {thoughts.opener, thoughts.closer}
        allowed[[token for token in banned if token < self._size]] = False
        mask = np.packbits(allowed, bitorder="little").view("<u4")
        mask.flags.writeable = False
        return mask


class _Vocabulary:
    """A tokenizer as llguidance reads it. Markers are special, so no text in a grammar matches one."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.piece(token) if token < tokenizer.size else b"" for token in range(size)]
        self.special_token_ids = [token for token in tokenizer.markers.values() if token < size]
        self.eos_token_id = min(tokenizer.stop_ids)
        self.bos_token_id = None
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """The tokens of text that a grammar leaves no choice about."""
        ids = self._tokenizer.encode_continuation(data.decode())
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self._bytes[byte] for byte in data if byte in self._bytes]  # encoding normalized the text


def _reason(matcher: "LLMatcher") -> str:
    """llguidance's message, without its excerpt of a grammar that the caller may never have seen."""
    return re.sub(r"^at \d+\(\d+\): |\n *\d+ \| .*", "", matcher.get_error(), flags=re.DOTALL).strip()


def _choose(tools: Sequence[CheckedTool], tool_choice: Any) -> tuple[str, Sequence[CheckedTool]]:
    """One of "auto", "none", "required" and "named", and the tools that may be called."""
    match tool_choice:
        case None | "auto" | "none":
            return tool_choice or "auto", tools
        case "required":
            if not tools:
                raise ValueError("tool_choice is 'required', and there are no tools")
            return "required", tools
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            if named := [tool for tool in tools if tool.name == name]:
                return "named", named
            raise ValueError(f"tool_choice names {name!r}, which is not one of the tools")
    raise ValueError(
        f"tool_choice should be 'auto', 'none', 'required' or a tool's name, not {tool_choice!r}"
    )
