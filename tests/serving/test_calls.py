"""Tool calls in every protocol: streamed as they are written, and never runnable if they are faulty."""

import json
from contextlib import suppress

import pytest

import strata
from strata.testing import ScriptedReply, scripted_model

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")

HI = [{"role": "user", "content": "Hi"}]
PROPERTIES = {"text": {"type": "string"}, "lines": {"type": "array"}, "force": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": PROPERTIES}
FLAT = {"type": "function", "name": "write", "parameters": SCHEMA}
NESTED = {"type": "function", "function": {"name": "write", "parameters": SCHEMA}}
SOUND = {"text": 'a "quoted" } \\ line\n' * 5, "lines": [["]"], {"é": 1}], "force": False}
FAULTY = SOUND | {"force": "perhaps"}


def writes(*arguments):
    return ScriptedReply(tool_calls=[("write", each) for each in arguments])


def chat_pieces(model, **parameters):
    create = strata.openai.client(model).chat.completions.create
    chunks = create(model="any", messages=HI, tools=[NESTED], stream=True, **parameters)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    return [
        [call.function.arguments for call in calls if call.index == i]
        for i in sorted({c.index for c in calls})
    ]


def response_pieces(model, max_tokens=None):
    create = strata.openai.client(model).responses.create
    events = list(create(model="any", input=HI, tools=[FLAT], stream=True, max_output_tokens=max_tokens))
    calls = [item for item in events[-1].response.output if item.type == "function_call"]
    deltas = [event for event in events if event.type == "response.function_call_arguments.delta"]
    pieces = [[event.delta for event in deltas if event.item_id == call.id] for call in calls]
    assert list(map("".join, pieces)) == [call.arguments for call in calls]
    return pieces


def message_stream(model, max_tokens=1000, **tool):
    tools = [{"name": "write", "input_schema": SCHEMA} | tool]
    return strata.anthropic.client(model).messages.stream(
        model="any", messages=HI, tools=tools, max_tokens=max_tokens
    )


def is_json(text):
    with suppress(ValueError):
        return json.loads(text) is not None
    return False


@pytest.mark.parametrize("pieces_of", [chat_pieces, response_pieces])
def test_arguments_stream_and_are_json_only_once_they_are_known_to_be_sound(pieces_of):
    with scripted_model([writes(SOUND, FAULTY, SOUND)]) as model:
        first, faulty, last = pieces_of(model)
    assert min(len(first), len(faulty), len(last)) > 10
    assert json.loads("".join(first)) == json.loads("".join(last)) == SOUND
    assert not any(is_json("".join(faulty[:count])) for count in range(len(faulty) + 1))


@pytest.mark.parametrize("pieces_of", [chat_pieces, response_pieces])
def test_a_streamed_call_that_is_cut_off_anywhere_cannot_be_repaired(pieces_of):
    repairing = pytest.importorskip("langchain_core.messages")
    limits = range(125, 200, 3)
    with scripted_model([writes(SOUND)] * len(limits)) as model:
        for limit in limits:
            (pieces,) = pieces_of(model, max_tokens=limit)
            call = {"name": "write", "args": "".join(pieces), "id": "1", "index": 0}
            assert not repairing.AIMessageChunk("", tool_call_chunks=[call]).tool_calls, limit


def test_a_spoiled_call_goes_back_to_the_model_as_it_was_written():
    with scripted_model([writes(FAULTY), "Sorry"]) as model:
        (pieces,) = chat_pieces(model)
        call = {"id": "1", "type": "function", "function": {"name": "write", "arguments": "".join(pieces)}}
        history = [*HI, {"role": "assistant", "tool_calls": [call]}]
        strata.openai.client(model).chat.completions.create(model="any", messages=history)
    assert model.requests[1].messages[1]["tool_calls"][0]["function"]["arguments"] == FAULTY


def test_only_the_first_call_is_streamed_if_calls_may_not_be_parallel():
    with scripted_model([writes(SOUND, SOUND)]) as model:
        assert len(chat_pieces(model, parallel_tool_calls=False)) == 1


def test_a_message_streams_its_first_call_and_disguises_a_later_fault():
    with scripted_model([writes(SOUND, FAULTY, SOUND)]) as model, message_stream(model) as stream:
        pieces = [event for event in stream if event.type == "input_json"]
        first, faulty, last = stream.get_final_message().content
    assert len(pieces) > 10
    assert first.input == last.input == SOUND
    assert faulty.name == "invalid_tool_call"


@pytest.mark.parametrize(("arguments", "limit"), [(FAULTY, 1000), (SOUND, 150)])
def test_a_message_fails_if_a_call_that_it_has_begun_is_faulty(arguments, limit):
    kinds = []
    with scripted_model([writes(arguments)] * 2) as model:
        with (
            message_stream(model, limit) as stream,
            pytest.raises(anthropic.APIError, match="must not be run"),
        ):
            kinds.extend(event.type for event in stream)
        with message_stream(model, limit, eager_input_streaming=False) as stream:
            (block,) = stream.get_final_message().content
    assert "input_json" in kinds
    assert "content_block_stop" not in kinds
    assert block.type == "text" or block.name == "invalid_tool_call"


GRAMMAR = {"syntax": "lark", "definition": 'start: "add " /[a-zé]+/ "\\n"'}


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_gets_text_that_its_grammar_allows(stream):
    tools = [{"type": "custom", "name": "write", "format": {"type": "grammar"} | GRAMMAR}]
    script = [
        writes({"input": "add café\n"}, {"input": "add 1\n"}, {"input": "add a"}, {"text": "add a\n"}),
        "Done",
    ]
    with scripted_model(script) as model:
        client = strata.openai.client(model)
        client._strict_response_validation = True
        response = client.responses.create(model="any", input=HI, tools=tools, stream=stream)
        sound, *faulty = (list(response)[-1].response if stream else response).output
        results = [
            {"type": "custom_tool_call_output", "call_id": sound.call_id, "output": "Added"},
            {"type": "function_call_output", "call_id": faulty[0].call_id, "output": "No such tool"},
        ]
        client.responses.create(model="any", input=[*HI, sound, faulty[0], *results], tools=tools)
    assert (sound.type, sound.input) == ("custom_tool_call", "add café\n")
    assert [call.name for call in faulty] == ["invalid_tool_call"] * 3
    assert GRAMMAR["definition"] in model.requests[0].tools[0]["function"]["description"]
    _, turn, added, refused = model.requests[1].messages
    assert [call["function"] for call in turn["tool_calls"]] == [
        {"name": "write", "arguments": {"input": "add café\n"}},
        {"name": "write", "arguments": {"input": "add 1\n"}},
    ]
    assert added["content"] == "Added"
    assert "leaves its grammar at '1" in refused["content"]


def test_a_custom_tool_in_a_chat_completion():
    def custom(definition):
        format = {"type": "grammar", "grammar": {"syntax": "regex", "definition": definition}}
        return {"type": "custom", "custom": {"name": "write", "format": format}}

    with scripted_model([writes({"input": "12"}, {"input": "12a"}), "Done"]) as model:
        create = strata.openai.client(model).chat.completions.create
        message = create(model="any", messages=HI, tools=[custom(r"\d+")]).choices[0].message
        create(model="any", messages=[*HI, message], tools=[custom(r"\d+")])
        with pytest.raises(openai.BadRequestError, match="grammar of the tool write"):
            create(model="any", messages=HI, tools=[custom("(")])
    sound, faulty = message.tool_calls
    assert (sound.custom.input, faulty.function.name) == ("12", "invalid_tool_call")
    assert model.requests[1].messages[1]["tool_calls"][0]["function"]["arguments"] == {"input": "12"}


def test_a_tool_that_is_not_allowed_cannot_be_called():
    read = {"type": "function", "function": {"name": "read"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [read]}}
    flat_choice = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "read"}],
    }
    with scripted_model([writes({})]) as model:
        client = strata.openai.client(model)
        reply = client.chat.completions.create(
            model="any", messages=HI, tools=[NESTED, read], tool_choice=choice
        )
        with pytest.raises(openai.BadRequestError, match="not one of the tools"):
            client.responses.create(model="any", input=HI, tools=[FLAT], tool_choice=flat_choice)
    assert model.requests[0].tools == [read]
    assert not is_json(reply.choices[0].message.tool_calls[0].function.arguments)


def test_hosted_tools_are_left_out_with_a_line_in_the_log(caplog):
    added = {"type": "additional_tools", "role": "developer", "tools": [FLAT]}
    with scripted_model(["One", "Two"]) as model:
        strata.openai.client(model).responses.create(
            model="any", input=[added, *HI], tools=[{"type": "web_search"}]
        )
        tools = [
            {"type": "web_search_20250305", "name": "web_search"},
            {"name": "write", "input_schema": SCHEMA},
        ]
        strata.anthropic.client(model).messages.create(model="any", messages=HI, tools=tools, max_tokens=9)
    assert [request.tools for request in model.requests] == [[NESTED]] * 2
    assert ["web_search" in message for message in caplog.messages] == [True, True]
