"""The ways in which models write tool calls. A new one is a `Syntax` and an entry in `SYNTAXES`."""

from strata._chat.syntaxes.base import Block, Call, Source, Syntax
from strata._chat.syntaxes.glm import Glm
from strata._chat.syntaxes.json_calls import Granite, Hermes, Llama3
from strata._chat.syntaxes.mistral import Mistral, MistralList
from strata._chat.syntaxes.qwen_xml import QwenXml

# A template gets the first that it uses.
SYNTAXES = (
    QwenXml(),
    Glm("\n"),
    Glm(""),
    Granite(),
    Hermes(),
    Llama3(),
    Mistral(with_ids=True),
    Mistral(with_ids=False),
    MistralList(),
)

__all__ = ["SYNTAXES", "Block", "Call", "Hermes", "Source", "Syntax"]
