"""A run's events, approval, timeouts and cancellation, for every kind of reader."""

import json
import sqlite3
import threading
from contextlib import closing

import anyio
import pytest
from helpers.scripted import PATIENCE
from helpers.systems import TRIO

import strata
from strata.testing import ScriptedReply, scripted_model

SCHEMA = {"type": "object", "properties": {"room-id": {"type": "integer"}}, "required": ["room-id"]}


@pytest.fixture(scope="module")
def scripted():
    replies = []
    with scripted_model(iter(lambda: replies.pop(0), None)) as model:
        yield model, replies


class Reader:
    """Reads `stream_run` in sync code, or under one of the event loops."""

    def __init__(self, model, replies, backend):
        self.session = model.async_session() if backend else model.session()
        self._replies = replies
        self._backend = backend

    def will_call(self, *calls):
        """Each is a tool's name, or that and its arguments. The reply after them is "Done."."""
        pairs = [(call, {}) if isinstance(call, str) else call for call in calls]
        self._replies[:] = [ScriptedReply(tool_calls=pairs), "Done."]

    def read(self, message="Go", until=lambda event: False, **options):
        self.stream = self.session.stream_run(message, **options)
        self.events = []
        if self._backend:
            anyio.run(self._read_async, until, backend=self._backend)
            return
        with self.stream:
            for event in self.stream:
                self.events.append(event)
                if until(event):
                    break

    async def _read_async(self, until):
        async with self.stream:
            async for event in self.stream:
                self.events.append(event)
                if until(event):
                    break

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def results(self):
        return [message["content"] for message in self.session.messages if message["role"] == "tool"]


@pytest.fixture(params=[None, "asyncio", TRIO])
def reader(request, scripted):
    return Reader(*scripted, request.param)


class Tools:
    """`hang` and `sleep` go on until the test is over, and call `on_start` first."""

    def __init__(self):
        self.log = []
        self.over = threading.Event()
        self.on_start = lambda: None
        self.all = [self.ping, self.hang, self.sleep]

    def ping(self, n: int = 0):
        self.log.append(n)
        return "pong"

    def hang(self):
        self.on_start()
        self.over.wait(PATIENCE)
        self.log.append("ended")

    async def sleep(self):
        try:
            self.on_start()
            await anyio.sleep(PATIENCE)
        finally:
            self.log.append("stopped")


@pytest.fixture
def tools():
    tools = Tools()
    yield tools
    tools.over.set()


def test_a_run_has_the_events_of_every_reply_and_their_usage(reader, tools, scripted):
    model, _ = scripted
    before = model.stats
    reader.will_call(("ping", {"n": 1}), "missing")
    reader.read(tools=tools.all)
    calls = reader.of(strata.ToolCall)
    good, bad = reader.of(strata.ToolResult)
    assert good == strata.ToolResult(calls[0], "pong")
    assert (bad.call, bad.is_error, bad.content) == (calls[1], True, reader.results[1])
    assert json.loads("".join(delta.arguments for delta in reader.of(strata.ToolCallDelta))) == {"n": 1}
    assert reader.of(strata.Done) == reader.events[-1:]
    reply = reader.stream.reply
    assert reply.text == "".join(text.text for text in reader.of(strata.Text)) == "Done."
    after = model.stats
    assert reply.usage.prompt_tokens == after.prompt_tokens - before.prompt_tokens
    assert (
        reply.usage.completion_tokens == after.generated_tokens - before.generated_tokens > len(reply.tokens)
    )


@pytest.mark.parametrize("is_async", [False, True])
def test_only_sound_calls_are_put_to_approve_and_only_approved_ones_made(reader, tools, is_async):
    asked = []

    def approve(call):
        asked.append(call.arguments["n"])
        return call.arguments["n"] == 2

    async def approve_later(call):
        return approve(call)

    reader.will_call(("ping", {"n": 1}), ("ping", {"n": "x"}), ("ping", {"n": 2}))
    reader.read(tools=tools.all, approve=approve_later if is_async else approve)
    assert (asked, tools.log) == ([1, 2], [2])
    assert "declined" in reader.results[0]


def test_an_answer_that_is_no_bool_approves_nothing(reader, tools):
    reader.will_call("ping")
    with pytest.raises(TypeError, match="True or False"):
        reader.read(tools=tools.all, approve=lambda call: "no")
    assert tools.log == reader.results == []
    reader.read(None, tools=tools.all)
    assert tools.log == [0]


def test_the_model_is_told_of_tools_that_take_too_long(reader, tools):
    reader.will_call("sleep", "hang")
    reader.read(tools=tools.all, tool_timeout=0.05)
    assert ["no result in 0.05 seconds" in result for result in reader.results] == [True, True]
    assert "ended" not in tools.log
    assert reader.stream.reply.text == "Done."


def test_concurrent_calls_overlap_and_their_results_keep_their_order(reader):
    second_is_seen = threading.Event()

    def first():
        assert second_is_seen.wait(PATIENCE)
        return "1"

    async def second():
        return "2"

    def watch(event):
        if isinstance(event, strata.ToolResult):
            second_is_seen.set()

    reader.will_call("first", "second")
    reader.read(tools=[first, second], concurrent_tools=True, until=watch)
    assert [result.content for result in reader.of(strata.ToolResult)] == ["2", "1"]
    assert reader.results == ["1", "2"]


@pytest.mark.parametrize(("name", "log", "results"), [("sleep", ["stopped"], 0), ("hang", [], 1)])
def test_cancelling_ends_an_async_tool_and_leaves_a_sync_one(reader, tools, name, log, results):
    tools.on_start = lambda: reader.stream.cancel()
    reader.will_call(name, "ping")
    reader.read(tools=tools.all)
    assert (reader.stream.reply.finish_reason, tools.log) == ("cancelled", log)
    assert len(reader.results) == len(reader.of(strata.ToolResult)) == results


@pytest.mark.parametrize(("name", "results"), [("sleep", 0), ("hang", 1)])
def test_the_timeout_covers_tools(reader, tools, name, results):
    reader.will_call(name)
    reader.read(tools=tools.all, max_steps=1)
    with pytest.raises(TimeoutError):
        reader.read(None, tools=tools.all, timeout=0.3)
    assert "ended" not in tools.log
    assert len(reader.results) == results
    reader.session.rewind()  # a Session still in its turn would refuse


def test_leaving_the_stream_makes_no_more_calls(reader, tools):
    reader.will_call(("ping", {"n": 1}), ("ping", {"n": 2}))
    reader.read(tools=tools.all, until=lambda event: isinstance(event, strata.ToolResult))
    assert tools.log == [1]
    reader.read(tools=tools.all)
    assert tools.log == [1, 2]


def test_a_slow_tool_is_not_silent(reader, tools, monkeypatch):
    monkeypatch.setattr("strata._conversation.calling.LONGEST_SILENCE", 0.01)
    reader.will_call("hang")
    reader.read(tools=tools.all, until=lambda event: event == strata.Progress("tools", 0, 1))
    assert reader.events[-1].stage == "tools"


def test_a_tool_may_be_a_schema_and_a_function(reader):
    tool = strata.Tool("book", "Books a room.", SCHEMA, lambda **arguments: arguments)
    reader.will_call(("book", {"room-id": "7", "more": 1}), "book")
    reader.read(tools=[tool])
    assert reader.results[0] == '{"room-id": 7, "more": 1}'
    assert "room-id" in reader.results[1]


def test_a_plain_run_calls_tools_on_its_own_thread(scripted):
    model, replies = scripted
    replies[:] = [ScriptedReply(tool_calls=[("query", {})]), "Done."]
    with closing(sqlite3.connect(":memory:")) as database:  # which refuses any other thread
        session = model.session(
            tools=[strata.Tool("query", "", {}, lambda: database.execute("select 7").fetchone())]
        )
        session.run("Go")
    assert session.messages[2]["content"] == "[7]"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"approve": True}, TypeError, "must be a function"),
        ({"tool_timeout": -1}, ValueError, "tool_timeout"),
        ({"concurrent_tool": True}, TypeError, "did you mean 'concurrent_tools'"),
        ({"tools": [strata.Tool("a", "", SCHEMA, None)]}, TypeError, "should be a function"),
        ({"tools": [strata.Tool("a", "", {"type": "string"}, print)]}, ValueError, "of type 'object'"),
    ],
)
def test_entering_refuses_a_wrong_option(scripted, options, error, words):
    with pytest.raises(error, match=words):
        scripted[0].session().stream_run("Go", **options).__enter__()
