"""An assistant's message that the model is to go on with."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from strata._chat.dialect import Dialect, Phase
from strata._chat.inline_thoughts import move_thought
from strata._events import Message
from strata._text.messages import template_messages
from strata._text.template import PLACEHOLDER


class Unfinished(NamedTuple):
    reasoning: str
    content: str
    phase: Phase  # in which it left off

    @classmethod
    def last_of(cls, messages: Sequence[Message], dialect: Dialect) -> Self:
        if not messages or messages[-1]["role"] != "assistant":
            raise ValueError("continue_final_message needs an assistant's message as the last")
        if "tool_calls" in messages[-1]:
            raise ValueError("a message with tool calls cannot be continued")
        (message,) = template_messages(messages[-1:])
        may_think = dialect.thoughts is not None
        has_content = bool(message["content"])
        message["content"] += PLACEHOLDER  # shows where the end goes, and keeps the whitespace before it
        if may_think:
            move_thought(message, may_lack_opener=True)
        reasoning = str(message.get("reasoning_content", ""))
        content = message["content"].removesuffix(PLACEHOLDER)
        if reasoning.endswith(PLACEHOLDER) or (may_think and reasoning and not has_content):
            return cls(reasoning.removesuffix(PLACEHOLDER), "", Phase.THOUGHT)
        return cls(reasoning, content, Phase.ANSWER if has_content else Phase.UNDECIDED)

    @property
    def text(self) -> str:
        """What the model's next token follows."""
        return self.reasoning if self.phase is Phase.THOUGHT else self.content

    def with_placeholder(self) -> Message:
        """For the template, which would trim `text` and then close the turn."""
        if self.phase is Phase.THOUGHT:
            return {"role": "assistant", "reasoning_content": PLACEHOLDER, "content": ""}
        thought = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", **thought, "content": PLACEHOLDER}
