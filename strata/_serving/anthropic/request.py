"""The parameters of /v1/messages, and the options of `Model` that they stand for."""

from strata._serving.anthropic.history import History
from strata._serving.anthropic.tools import ToolReader
from strata._serving.faults import with_faults_restored
from strata._serving.fields import Fields, Json
from strata._serving.query import Query
from strata._text import EFFORTS

# These cannot change the answer.
HARMLESS = {"cache_control", "diagnostics", "inference_geo", "metadata", "model", "service_tier", "speed"}
_SAME_AS_OURS = (
    "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "seed",
)  # fmt: skip


def read_prompt(fields: Fields, query: Query) -> None:
    """All that /v1/messages/count_tokens takes too."""
    tools = ToolReader(fields, query)
    history = History(fields, tools)
    if not history.messages:
        raise fields.wrong("messages", "has no content")
    config = fields.child("output_config")
    effort = config.one_of("effort", EFFORTS)
    query.prompts = [with_faults_restored(history.messages)]
    query.options |= {
        "tool_choice": tools.read_choice(fields.child("tool_choice")),
        "think": _think(fields.child("thinking"), history.effort or effort),
        "schema": _schema(
            config.child("format") if "format" in config.given else fields.child("output_format")
        ),
        "template_options": fields.optional("chat_template_kwargs", dict),
        "continue_final_message": history.messages[-1]["role"] == "assistant",
    }
    config.refuse_rest()
    _check_edits(fields.child("context_management"))


def sampling_options(fields: Fields) -> Json:
    max_tokens = fields.count("max_tokens", 0)
    options = {name: fields.raw(name) for name in _SAME_AS_OURS}
    return options | {"max_tokens": max_tokens, "stop": fields.optional("stop_sequences", list)}


def hides_thoughts(fields: Fields) -> bool:
    thinking = fields.given.get("thinking")
    return isinstance(thinking, dict) and thinking.get("display") == "omitted"


def _think(thinking: Fields, effort: str | None) -> str | int:
    """Thinking is off unless it is asked for, so that the first block of a reply is its text."""
    think: str | int
    match thinking.one_of("type", ("enabled", "adaptive", "disabled")):
        case "enabled":
            budget = thinking.count("budget_tokens", 0)
            think = (effort or True) if budget is None else budget
        case "adaptive":
            think = effort or True
        case "disabled":
            think = False
        case _:
            think = effort or False
    thinking.refuse_rest(harmless=["display"])
    return think


def _schema(format: Fields) -> Json | None:
    schema = format.required("schema", dict) if format.one_of("type", ("json_schema",)) else None
    format.refuse_rest()
    return schema


def _check_edits(management: Fields) -> None:
    """Clearing old thoughts or results only saves room. None is cleared, and the response reports no edit."""
    for edit in management.children("edits"):
        if not (kind := edit.required("type", str)).startswith(("clear_thinking_", "clear_tool_uses_")):
            raise edit.wrong("type", f"is {kind!r}, which is not supported")
    management.refuse_rest()
