"""An assistant's message that the model is to go on with.

It never passes through the template, which would trim it, close its turn, and may drop its reasoning. It
follows the prompt for a new reply, as if the model had just written it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from strata._chat.dialect import Dialect, Phase
from strata._chat.harmony.tokens import Harmony
from strata._chat.inline_thoughts import move_thought
from strata._events import Message
from strata._text import Tokenizer
from strata._text.messages import template_messages

_END = "."  # shows whether the content ends inside a thought, and keeps the whitespace before it


class Unfinished(NamedTuple):
    reasoning: str
    content: str
    phase: Phase  # in which it left off

    @classmethod
    def last_of(cls, messages: Sequence[Message], dialect: Dialect) -> Self | None:
        """None if it is empty, so that the reply starts as any other."""
        if not messages or messages[-1]["role"] != "assistant":
            raise ValueError("continue_final_message needs an assistant's message as the last")
        if "tool_calls" in messages[-1]:
            raise ValueError("a message with tool calls cannot be continued")
        (message,) = template_messages(messages[-1:])
        has_content = bool(message["content"])
        message["content"] += _END
        if dialect.thoughts:
            move_thought(message, may_lack_opener=True)
        reasoning = str(message.get("reasoning_content", ""))
        if not message["content"]:
            return cls(reasoning.removesuffix(_END), "", Phase.THOUGHT)
        if has_content:
            return cls(reasoning, message["content"].removesuffix(_END), Phase.ANSWER)
        return (
            cls(reasoning, "", Phase.THOUGHT) if reasoning and (dialect.thoughts or dialect.harmony) else None
        )

    def tokens_after(self, prompt: Sequence[int], dialect: Dialect, tokenizer: Tokenizer) -> list[int]:
        if dialect.harmony:
            return self._in_channels(dialect.harmony, tokenizer)
        thoughts = dialect.thoughts
        start = dialect.phase_after(prompt)
        has_thought = bool(self.reasoning) or Phase.THOUGHT in (start, self.phase)
        if thoughts is None or start is Phase.ANSWER or not has_thought:
            if self.phase is Phase.THOUGHT:
                raise ValueError("a thought cannot be continued while thinking is off")
            return tokenizer.encode(self.content, special=False)
        tokens = [thoughts.opener] if start is Phase.UNDECIDED else []
        # Templates put the same line break after the opener as before the closer.
        gap = thoughts.before_closer if tokens or prompt[-1] == thoughts.opener else ""
        tokens += tokenizer.encode_continuation(thoughts.label + gap + self.reasoning)
        if self.phase is Phase.ANSWER:
            tokens += thoughts.closing(tokenizer) + tokenizer.encode_continuation(self.content)
        return tokens

    def _in_channels(self, harmony: Harmony, tokenizer: Tokenizer) -> list[int]:
        tokens = [harmony.channel]
        if self.reasoning:
            tokens += [*harmony.analysis, *tokenizer.encode_continuation(self.reasoning)]
        if self.phase is Phase.THOUGHT:
            return tokens
        if self.reasoning:
            tokens += [harmony.end, *harmony.next_message]
        return [*tokens, *harmony.final, *tokenizer.encode_continuation(self.content)]
