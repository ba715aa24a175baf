"""The ways in which models write tool calls. A new one is a `Syntax` and an entry in `SYNTAXES`."""

from strata._chat.syntaxes.base import Block, Call, Source, Syntax
from strata._chat.syntaxes.gemma import Gemma
from strata._chat.syntaxes.glm import Glm
from strata._chat.syntaxes.harmony import HarmonyCalls
from strata._chat.syntaxes.json_calls import Granite, Hermes, Llama3
from strata._chat.syntaxes.minimax import MiniMax
from strata._chat.syntaxes.mistral import Mistral, MistralList
from strata._chat.syntaxes.qwen_xml import QwenXml
from strata._chat.syntaxes.sections import DeepSeek, Kimi

# A template gets the first that it uses.
SYNTAXES = (
    HarmonyCalls(),
    Gemma(),
    MiniMax(),
    Kimi(),
    DeepSeek(fenced=False),
    DeepSeek(fenced=True),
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

__all__ = ["SYNTAXES", "Block", "Call", "HarmonyCalls", "Hermes", "Source", "Syntax"]
