"""`strata.mcp`, with a server in another process."""

import json
import sys
from functools import partial
from pathlib import Path

import anyio
import pytest

import strata
from strata.testing import ScriptedReply, scripted_model

mcp = pytest.importorskip("mcp")

SERVER = mcp.StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("server.py"))])


def results(session):
    return [message["content"] for message in session.messages if message["role"] == "tool"]


def test_a_run_calls_a_servers_tools():
    calls = [("book", {"room": "7"}), ("book", {"room": 13}), ("book", {}), ("photo", {})]
    replies = [ScriptedReply(tool_calls=calls), "Booked."]
    replies += [ScriptedReply(tool_calls=[("wait", {})]), "Too slow."]
    replies += [ScriptedReply(tool_calls=[("photo", {})]), "Sorry."]

    async def main():
        async with mcp.stdio_client(SERVER) as streams, mcp.ClientSession(*streams) as client:
            await client.initialize()
            tools = await strata.mcp.tools(client)
            session = model.async_session(tools=tools)
            assert (await session.run("Book", concurrent_tools=True)).text == "Booked."
            await session.run("Wait", tool_timeout=0.05)
            await client.send_ping()  # giving up on a call leaves the connection sound
            elsewhere = model.session(tools=tools)
            await anyio.to_thread.run_sync(partial(elsewhere.run, "Show"))
        return results(session) + results(elsewhere)

    with scripted_model(replies) as model:
        booked, refused, faulty, photo, late, misplaced = anyio.run(main)
    assert model.requests[0].tools[0]["function"]["description"] == "Books a room."
    assert json.loads(booked) == {"booked": 7}
    assert "no such room" in refused
    assert "not made" in faulty
    assert "image/png" in photo
    assert "no result" in late
    assert "async_session" in misplaced


def test_every_page_of_tools_is_read():
    async def list_tools(context, params):
        cursor = params.cursor if params else None
        tool = mcp.Tool(name=cursor or "first", input_schema={"type": "object"})
        return mcp.ListToolsResult(tools=[tool], next_cursor=None if cursor else "second")

    async def main():
        async with mcp.Client(mcp.server.Server("paged", on_list_tools=list_tools)) as client:
            return await strata.mcp.tools(client)

    assert [tool.name for tool in anyio.run(main)] == ["first", "second"]
