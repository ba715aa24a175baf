"""`tools` and `tool_choice`. Chat completions nest a tool's details under its type, and responses do not."""

from typing import Any

from strata._serving.fields import Fields, Json
from strata._serving.toolbox import Grammar, Toolbox

_HOSTED = (
    "clock", "code_interpreter", "file_search", "image_generation", "mcp", "programmatic_tool_calling",
    "tool_search", "web_search",
)  # fmt: skip
# A tool's fields that speak to the server, not to the model. A call that passes is always strict.
_NOT_FOR_THE_MODEL = ("strict", "cache_control", "defer_loading", "allowed_callers", "output_schema", "async")


def qualified(namespace: str | None, name: str) -> str:
    """Templates know no namespaces, so the model sees a tool's as part of its name."""
    return f"{namespace}.{name}" if namespace else name


class ToolReader:
    """It keeps only what the model should see, so that a tool makes the same prompt on every endpoint."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._addresses: dict[str, Json] = {}

    def address(self, name: str) -> Json:
        """The fields by which the client knows a tool."""
        return self._addresses.get(name, {"name": name})

    def read_nested(self, fields: Fields) -> None:
        for tool in fields.children("tools"):
            self._read(tool, nested=True)

    def read_flat(self, fields: Fields) -> None:
        for tool in fields.children("tools"):
            if tool.given.get("type") != "namespace":
                self._read(tool)
                continue
            namespace = tool.required("name", str)
            about = tool.optional("description", str)
            for member in tool.children("tools"):
                self._read(member, namespace=namespace, about=about)
                about = None  # said once, with the namespace's first tool

    def _read(
        self, tool: Fields, *, nested: bool = False, namespace: str | None = None, about: str | None = None
    ) -> None:
        kind = tool.optional("type", str)
        if kind not in ("function", "custom"):
            return self._toolbox.leave_out(tool, _HOSTED)
        details = tool.child(kind) if nested else tool
        own_name = details.required("name", str)
        name = qualified(namespace, own_name)
        if namespace:
            self._addresses[name] = {"namespace": namespace, "name": own_name}
        description = details.optional("description", str)
        if about:
            description = f"{description or ''}\n\nAbout the {namespace} tools: {about}".strip()
        if kind == "custom":
            self._toolbox.add_custom(name, description, _grammar(details.child("format"), nested))
        else:
            definition = {
                "name": name,
                "description": description,
                "parameters": details.optional("parameters", dict),
            }
            # `Model` knows the other names that a schema goes by.
            others = {
                key: value for key, value in details.take_rest().items() if key not in _NOT_FOR_THE_MODEL
            }
            self._toolbox.add(definition | others)
        for fields in (details, tool):
            fields.refuse_rest(harmless=_NOT_FOR_THE_MODEL)

    def read_choice(self, fields: Fields) -> Any:
        """Once all the tools are read. With `allowed_tools`, the model is shown no others."""
        if not isinstance(fields.given.get("tool_choice"), dict):
            return fields.raw("tool_choice")
        choice = fields.child("tool_choice")
        if choice.given.get("type") != "allowed_tools":
            return {"name": self._named(choice)}
        allowed = choice.child("allowed_tools") if "allowed_tools" in choice.given else choice
        if "tools" not in allowed.given:
            raise allowed.wrong("tools", "is required")
        tools = [
            tool for tool in allowed.children("tools") if not str(tool.given.get("type")).startswith(_HOSTED)
        ]
        self._toolbox.remove(self._toolbox.names - set(map(self._named, tools)))
        return allowed.one_of("mode", ("auto", "required"))

    def _named(self, tool: Fields) -> str:
        kind = tool.optional("type", str) or "function"
        if kind not in ("function", "custom"):
            raise tool.wrong("type", f"is {kind!r}, and strata calls only functions and custom tools")
        details = tool.child(kind) if kind in tool.given else tool
        name = qualified(details.optional("namespace", str), details.required("name", str))
        if name not in self._toolbox.names:
            raise details.wrong("name", f"is {name!r}, which is not one of the tools")
        return name


def _grammar(format: Fields, nested: bool) -> Grammar | None:
    grammar = None
    if format.one_of("type", ("text", "grammar")) == "grammar":
        details = format.child("grammar") if nested else format
        syntax = details.one_of("syntax", ("lark", "regex"))
        if syntax is None:
            raise details.wrong("syntax", "is required")
        grammar = Grammar(syntax, details.required("definition", str))
    format.refuse_rest()
    return grammar
