"""The Messages API, through the official client."""

import itertools
from contextlib import ExitStack
from functools import partial

import anyio
import pytest

import strata
from strata.testing import ScriptedReply, scripted_model

anthropic = pytest.importorskip("anthropic")

HI = [{"role": "user", "content": "Hi"}]
SQUARE = {"name": "square", "input_schema": {"type": "object", "properties": {"x": {"type": "integer"}}}}
FULL_TURN = ScriptedReply("On it", reasoning="Hmm", tool_calls=[("square", {"x": 12})])
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture
def script():
    """Gives a scripted model and its client, which checks every response against the official types."""
    with ExitStack() as models:

        def start(*replies, **options):
            model = models.enter_context(scripted_model(replies, **options))
            client = strata.anthropic.client(model)
            client._strict_response_validation = True
            return model, client

        yield start


def whole(client, messages=HI, max_tokens=2000, **parameters):
    return client.messages.create(model="any", messages=messages, max_tokens=max_tokens, **parameters)


def streamed(client, messages=HI, max_tokens=2000, **parameters):
    with client.messages.stream(
        model="any", messages=messages, max_tokens=max_tokens, **parameters
    ) as stream:
        return stream.get_final_message()


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def round_trip(message, **result):
    answer = {"type": "tool_result", "tool_use_id": message.content[-1].id} | result
    return [*HI, {"role": "assistant", "content": message.content}, {"role": "user", "content": [answer]}]


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_turn_with_a_thought_and_a_call_goes_back_whole(script, ask, display):
    model, client = script(FULL_TURN, "144")
    parameters = {"tools": [SQUARE], "thinking": THINKING | {"display": display}}
    first = ask(client, **parameters)
    thought, text, call = first.content
    assert thought.thinking == ("" if display == "omitted" else "Hmm")
    assert (text.text, call.name, call.input, first.stop_reason) == ("On it", "square", {"x": 12}, "tool_use")

    history = round_trip(first, content=[{"type": "text", "text": "144"}])
    second = ask(client, history, **parameters)
    assert (second.content[0].text, second.stop_reason, second.usage.output_tokens) == ("144", "end_turn", 4)
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens
    counted = client.messages.count_tokens(model="any", messages=history, **parameters)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens
    function = {"name": "square", "arguments": {"x": 12}}
    assert model.requests[1].messages[1:] == [
        {
            "role": "assistant",
            "reasoning_content": "Hmm",
            "content": "On it",
            "tool_calls": [{"id": call.id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call.id, "content": "144"},
    ]


def test_events_come_in_the_protocols_order(script):
    _, client = script(FULL_TURN)
    events = list(whole(client, tools=[SQUARE], thinking=THINKING, stream=True))
    kinds = [event.delta.type if event.type == "content_block_delta" else event.type for event in events]

    def block(*deltas):
        return ["content_block_start", *deltas, "content_block_stop"]

    assert [kind for kind, _ in itertools.groupby(kinds)] == [
        "message_start",
        *block("thinking_delta", "signature_delta"),
        *block("text_delta"),
        *block("input_json_delta"),
        "message_delta",
        "message_stop",
    ]
    assert events[0].message.usage.input_tokens == events[-2].usage.input_tokens


@both_ways
def test_a_reply_says_why_it_ended(script, ask):
    _, client = script("one, two. three", "Hello", "Hello", "la" * 200, context=200)
    stopped = ask(client, stop_sequences=["!", "."])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "one, two",
        "stop_sequence",
        ".",
    )
    assert ask(client, max_tokens=2).stop_reason == "max_tokens"
    warmed = ask(client, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert ask(client).stop_reason == "model_context_window_exceeded"


@both_ways
def test_a_faulty_call_is_to_a_tool_that_does_not_exist(script, ask):
    model, client = script(ScriptedReply(tool_calls=[("square", {"x": "many"})]), "Sorry")
    first = ask(client, tools=[SQUARE])
    assert first.content[0].name == "invalid_tool_call"
    ask(client, round_trip(first, content="No such tool", is_error=True), tools=[SQUARE])
    _, turn, result = model.requests[1].messages
    assert turn["tool_calls"][0]["function"] == {"name": "square", "arguments": {"x": "many"}}
    assert "integer" in result["content"]


@pytest.mark.filterwarnings("ignore:Tool 'invalid_tool_call' not found")
def test_the_official_runner_survives_a_faulty_call(script):
    squared = []

    @anthropic.beta_tool
    def square(x: int = 0) -> str:
        """Square a number."""
        squared.append(x)
        return str(x * x)

    _, client = script(*(ScriptedReply(tool_calls=[("square", {"x": x})]) for x in ("many", 3)), "Nine")
    runner = client.beta.messages.tool_runner(model="any", max_tokens=200, tools=[square], messages=HI)
    assert (runner.until_done().content[0].text, squared) == ("Nine", [3])


def test_a_prefilled_reply_is_continued(mini_path):
    history = [*HI, {"role": "assistant", "content": "def main("}]
    with strata.Model(mini_path, threads=1) as model:
        expected = model.chat(history, continue_final_message=True, think=False, temperature=0, max_tokens=8)
        client = strata.anthropic.client(model)
        message = whole(client, history, max_tokens=8, extra_body={"temperature": 0})
        counted = client.messages.count_tokens(model="any", messages=history)
    assert (message.content[0].text, counted.input_tokens) == (expected.text, expected.usage.prompt_tokens)


def test_thinking_is_off_unless_it_is_asked_for(script):
    _, client = script(*[ScriptedReply("Hello", reasoning="Hmm")] * 3)
    for parameters, first in [({}, "text"), ({"thinking": {"type": "adaptive"}}, "thinking")]:
        assert whole(client, **parameters).content[0].type == first


def test_a_choice_of_tool_and_a_format_bind_the_model(script):
    _, client = script(ScriptedReply(tool_calls=[("square", {})] * 2), "prose", "prose", "prose")
    one = whole(client, tools=[SQUARE], tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert len(one.content) == 1
    for parameters in [
        {"tools": [SQUARE], "tool_choice": {"type": "any"}},
        {"tools": [SQUARE], "tool_choice": {"type": "tool", "name": "square"}},
        {"output_config": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
    ]:
        with pytest.raises(anthropic.InternalServerError, match="constraints rule out"):
            whole(client, **parameters)


def test_a_request_in_the_manner_of_claude_code(script):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    model, client = script("Hello")
    cube = {"type": "tool_definition", "definition": SQUARE | {"name": "cube"}}
    changes = [
        {"type": "tool_addition", "tool": cube},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "square"}},
    ]
    call = {"type": "tool_use", "id": "1", "name": "square", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No x", "is_error": True}
    client.beta.messages.create(
        model="any",
        max_tokens=128000,
        system=[text("x-anthropic-billing-header: cch=1a2b;"), text("You code."), text("Be brief.")],
        messages=[
            {"role": "user", "content": [text("One"), text("Two")]},
            {"role": "system", "content": "Gone by now.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result, text("Go on")]},
            {
                "role": "system",
                "content": [text("It is late."), *changes],
                "output_config": {"effort": "low"},
            },
        ],
        tools=[SQUARE | {"defer_loading": True}],
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "me"},
    )
    (request,) = model.requests
    assert [tool["function"]["name"] for tool in request.tools] == ["cube"]
    assert [(message["role"], message["content"]) for message in request.messages] == [
        ("system", "You code.\n\nBe brief."),
        ("user", "One\n\nTwo"),
        ("assistant", ""),
        ("tool", "Error: No x"),
        ("user", "Go on"),
        ("system", "It is late."),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_400_that_says_why_and_reads_nothing(script, stream):
    def said(block, role="user"):
        return {"messages": [*HI, {"role": role, "content": [block]}]}

    model, client = script(context=500)
    for body, reason in [
        (said({"type": "video"}), r"messages\[1\].content\[0\].type is .*video"),
        (said({"type": "image"}), r"messages\[1\].content\[0\].source.type is required"),
        (
            said({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "video"}]}),
            "reads only text",
        ),
        (said({"type": "tool_result", "tool_use_id": "1", "status": "running"}), "should be one of"),
        (
            said({"type": "tool_use", "id": "1", "name": "a", "input": "{}"}, "assistant"),
            "should be an object",
        ),
        (said({"type": "thinking", "thinking": "", "signature": "strata:?"}, "assistant"), "is damaged"),
        ({"messages": []}, "messages should hold"),
        ({"messages": [{"role": "tool", "content": ""}]}, "role should be"),
        ({"max_tokens": -1}, "at least 0"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"thinking": {"type": "enabled", "budget": 5}}, "thinking.budget is not supported"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "not supported"),
        ({"tools": [{"name": "square", "parameters": {}}]}, "input_schema is required"),
        ({"tools": [SQUARE | {"name": "invalid_tool_call"}]}, "no tool may be named"),
        ({"tool_choice": {"type": "tool", "name": "square"}}, "not one of the tools"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "not supported"),
        ({"system": "x" * 500}, r"prompt is too long: \d+ tokens > 500"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=reason) as caught:
            whole(client, stream=stream, extra_body=body)
        assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert not model.requests
    assert client.messages.count_tokens(model="any", messages=HI, system="x" * 500).input_tokens > 500


def test_the_model_is_listed(script):
    _, client = script(context=500)
    assert [(each.id, each.max_input_tokens) for each in client.models.list()] == [("scripted", 500)]
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.models.retrieve("other")


def test_the_async_client_replies_and_streams(script):
    model, _ = script("One", "Two")
    create = partial(whole, strata.anthropic.async_client(model))

    async def main():
        assert (await create()).content[0].text == "One"
        events = await create(stream=True)
        assert [each.delta.text async for each in events if each.type == "content_block_delta"] == [*"Two"]

    anyio.run(main)
