"""What a request asks of the model, whichever protocol it came in."""

from dataclasses import dataclass, field
from typing import Any

from strata import Model, Stream
from strata._serving.fields import Json
from strata._serving.toolbox import Toolbox

MOST_CHOICES = 128  # for one request; OpenAI's limit on `n`
_SEEDS = 1 << 64


@dataclass
class Query:
    """Each prompt is messages, text or token ids. `options` are `Model`'s, which checks their values."""

    prompts: list[Any] = field(default_factory=list)
    options: Json = field(default_factory=dict)
    tools: Toolbox = field(default_factory=Toolbox)
    replies_each: int = 1
    streaming: bool = False
    parallel_calls: bool = True
    prompt_logprobs: int | None = None  # score the prompts too, with this many alternatives for each token

    @property
    def only_reads(self) -> bool:
        """Whether it asks for no tokens. The model then makes one, which is dropped."""
        return self.options.get("max_tokens") == 0

    def streams(self, model: Model, timeout: float | None) -> list[Stream]:
        """One for each choice, not started. The scheduler reads a prompt that several share only once."""
        options: Json = self.options | {"timeout": timeout}
        if self.tools.definitions:
            options["tools"] = self.tools.definitions
        if self.only_reads:
            options["max_tokens"] = 1
        return [
            model.stream(prompt, **options | {"seed": self._seed(number)})
            for prompt in self.prompts
            for number in range(self.replies_each)
        ]

    def render(self, model: Model) -> list[int]:
        """The tokens that the model would read for the first prompt, which is messages."""
        names = ("think", "template_options", "continue_final_message")
        return model.render(
            self.prompts[0], self.tools.definitions, **{name: self.options[name] for name in names}
        )

    def _seed(self, number: int) -> Any:
        """With one seed, all the replies to a prompt would be the same."""
        seed = self.options.get("seed")
        return (seed + number) % _SEEDS if number and type(seed) is int and seed != -1 else seed


def prompt_ids(model: Model, text: str, limit: int | None = None) -> list[int]:
    """The tokens that `Model.generate` reads for `text`, with a BOS if the model uses one."""
    return model._opened.tokenizer.encode_prompt(text, limit=limit)
