"""From a server's list of tools to `Tool`s that call it, and from its results to text."""

from __future__ import annotations

import json
import threading
from typing import TYPE_CHECKING, Any

from strata import Tool

if TYPE_CHECKING:
    from mcp import Client, ClientSession, types


class ToolError(Exception):
    """The server reported that a call failed. `run` treats it as any exception of a tool."""


async def tools(client: Client | ClientSession) -> list[Tool]:
    """Every tool of `client`'s server, for an `AsyncSession` on the same event loop."""
    from mcp import Client, ClientSession, types

    if not isinstance(client, Client | ClientSession):
        raise TypeError(
            f"client should be an mcp.Client or an mcp.ClientSession, not {type(client).__name__}"
        )
    session = client.session if isinstance(client, Client) else client
    page = await session.list_tools()
    listed = list(page.tools)
    cursors = set()
    while (cursor := page.next_cursor) is not None:
        if cursor in cursors:
            raise ValueError("the server's list of tools never ends: it repeats a page")
        cursors.add(cursor)
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        listed += page.tools
    return [_as_tool(client, tool) for tool in listed]


def _as_tool(client: Client | ClientSession, tool: types.Tool) -> Tool:
    thread = threading.current_thread()

    async def call(**arguments: Any) -> str:
        if threading.current_thread() is not thread:  # the reply would never reach another loop
            raise RuntimeError("an MCP tool runs only on its client's event loop: use Model.async_session")
        result = await client.call_tool(tool.name, arguments)
        if result.is_error:
            raise ToolError(_text_of(result))
        return _text_of(result)

    return Tool(tool.name, tool.description or tool.title or "", tool.input_schema, call)


def _text_of(result: types.CallToolResult) -> str:
    parts = [_text_of_block(block) for block in result.content]
    # Servers should repeat structured content as text, but need not.
    if result.structured_content is not None and not _holds(parts, result.structured_content):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts)


def _holds(parts: list[str], structured: Any) -> bool:
    """Whether the text says it already. A value that is no object comes wrapped, as "result"."""
    if isinstance(structured, dict) and list(structured) == ["result"]:
        return bool(parts)
    try:
        return structured in [json.loads(part) for part in parts]
    except (ValueError, RecursionError):
        return False


def _text_of_block(block: types.ContentBlock) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[{block.name}]({block.uri}) {block.description or ''}".rstrip()
    if block.type != "resource":
        return f"[{block.mime_type} content, which you cannot be shown]"
    if hasattr(block.resource, "text"):
        return str(block.resource.text)
    return f"[the binary content of {block.resource.uri}, which you cannot be shown]"
