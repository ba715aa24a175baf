"""`tools`, the changes that system messages make to them, and `tool_choice`."""

import json
from typing import Any

from strata._serving.fields import Fields
from strata._serving.query import Query

_HOSTED = ("advisor_", "code_execution_", "mcp_toolset", "tool_search_tool_", "web_fetch_", "web_search_")
# These speak to the server. Deferred tools are shown from the start, and a call that passes is always strict.
_NOT_FOR_THE_MODEL = ("allowed_callers", "cache_control", "defer_loading", "strict")


class ToolReader:
    def __init__(self, fields: Fields, query: Query) -> None:
        self._query = query
        self._toolbox = query.tools
        self._withdrawn: set[str] = set()
        for tool in fields.children("tools"):
            self._read(tool)

    def _read(self, tool: Fields) -> None:
        if tool.optional("type", str) not in (None, "custom"):
            return self._toolbox.leave_out(tool, _HOSTED)
        name = tool.required("name", str)
        description = tool.optional("description", str)
        if examples := tool.optional("input_examples", list):
            shown = json.dumps(examples, ensure_ascii=False)
            description = f"{description or ''}\n\nExamples of its input: {shown}".strip()
        if tool.optional("eager_input_streaming", bool) is False:
            self._toolbox.unstreamed.add(name)
        self._toolbox.add(
            {"name": name, "description": description, "parameters": tool.required("input_schema", dict)}
        )
        tool.refuse_rest(harmless=_NOT_FOR_THE_MODEL)

    def offer(self, tool: Fields) -> None:
        if tool.one_of("type", ("tool_reference", "tool_definition")) == "tool_definition":
            tool = tool.child("definition")
            self._toolbox.remove([str(tool.given.get("name"))])
            self._read(tool)
        self._withdrawn.discard(str(tool.given.get("name")))

    def withdraw(self, tool: Fields) -> None:
        tool.one_of("type", ("tool_reference",))
        self._withdrawn.add(tool.required("name", str))

    def read_choice(self, choice: Fields) -> Any:
        """Once the messages are read."""
        self._toolbox.remove(self._withdrawn)
        self._query.parallel_calls = not choice.optional("disable_parallel_tool_use", bool)
        kind = choice.one_of("type", ("auto", "any", "tool", "none"))
        chosen = {"name": choice.required("name", str)} if kind == "tool" else kind
        choice.refuse_rest()
        return "required" if chosen == "any" else chosen
