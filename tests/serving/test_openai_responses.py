"""/v1/responses, through the official client."""

import itertools
import json

import pytest

import strata
from strata.testing import ScriptedReply, scripted_model

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer"}}}
SQUARE = {"type": "function", "name": "square", "parameters": PARAMETERS, "strict": False}
FULL_TURN = ScriptedReply("On it", reasoning="Hmm", tool_calls=[("square", {"x": 12})])


def responses(model):
    client = strata.openai.client(model)
    client._strict_response_validation = True  # checks every event against the official types
    return client.responses


def said(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def test_output_items_sent_back_are_one_turn_again():
    with scripted_model([FULL_TURN, "144"]) as model:
        first = responses(model).create(model="any", input="Go", tools=[SQUARE])
        thought, _, call = first.output
        assert (first.status, thought.content[0].text, first.output_text) == ("completed", "Hmm", "On it")
        assert (call.name, call.arguments) == ("square", '{"x": 12}')
        assert first.usage.output_tokens_details.reasoning_tokens == 5

        result = {"type": "function_call_output", "call_id": call.call_id, "output": "144"}
        history = [said("user", "Go"), *first.output, result]
        second = responses(model).create(model="any", input=history, tools=[SQUARE])
    assert second.output_text == "144"
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    function = {"name": "square", "arguments": {"x": 12}}
    assert model.requests[1].messages == [
        {"role": "user", "content": "Go"},
        {
            "role": "assistant",
            "reasoning_content": "Hmm",
            "content": "On it",
            "tool_calls": [{"id": call.call_id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call.call_id, "content": "144"},
    ]


def test_events_come_in_the_protocols_order():
    with (
        scripted_model([FULL_TURN]) as model,
        responses(model).stream(model="any", input="Go", tools=[SQUARE]) as stream,
    ):
        events = list(stream)
        final = stream.get_final_response()

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def prose(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    assert [kind for kind, _ in itertools.groupby(e.type.removeprefix("response.") for e in events)] == [
        "created",
        "in_progress",
        *prose("reasoning_text"),
        *prose("output_text"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        "completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert all(e.item_id == final.output[e.output_index].id for e in events if hasattr(e, "item_id"))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == final.output_text


def test_a_request_in_the_manner_of_codex():
    with scripted_model([ScriptedReply(tool_calls=[("math.square", {"x": 2})] * 2), "4"]) as model:
        request = {
            "model": "any",
            "instructions": "You write code.",
            "tools": [{"type": "namespace", "name": "math", "description": "Sums", "tools": [SQUARE]}],
            "tool_choice": "auto",
            "parallel_tool_calls": False,
            "reasoning": {"effort": "medium", "summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "thread",
            "text": {"verbosity": "low"},
            "store": False,
            "stream": True,
        }
        history = [said("developer", "Ask first."), said("user", "Go")]
        *_, done = responses(model).create(input=history, **request)
        (call,) = done.response.output
        assert (call.namespace, call.name) == ("math", "square")
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "4"}
        list(responses(model).create(input=[*history, call, result, said("developer", "Hurry.")], **request))
    system, _, turn, _, late = model.requests[1].messages
    assert system == {"role": "system", "content": "You write code.\n\nAsk first."}
    assert turn["tool_calls"][0]["function"]["name"] == "math.square"
    assert late == {"role": "user", "content": "Hurry."}


def test_a_faulty_call_has_no_json_for_a_client_to_run():
    with scripted_model([ScriptedReply(tool_calls=[("square", {"x": "many"})]), "Sorry"]) as model:
        (call,) = responses(model).create(model="any", input="Go", tools=[SQUARE]).output
        with pytest.raises(json.JSONDecodeError):
            json.loads(call.arguments)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Try again"}
        responses(model).create(model="any", input=[said("user", "Go"), call, result], tools=[SQUARE])
    assert model.requests[1].messages[1]["tool_calls"][0]["function"]["arguments"] == {"x": "many"}


def test_a_namespace_can_be_described_and_chosen():
    tools = [{"type": "namespace", "name": "math", "description": "Exact sums.", "tools": [SQUARE]}]
    choice = {"type": "function", "namespace": "math", "name": "square"}
    with scripted_model([ScriptedReply(tool_calls=[("math.square", {"x": 2})])]) as model:
        (call,) = responses(model).create(model="any", input="Go", tools=tools, tool_choice=choice).output
    assert (call.namespace, call.name) == ("math", "square")
    assert "Exact sums." in model.requests[0].prompt


def test_text_format_and_logprobs():
    class Invoice(pydantic.BaseModel):
        total: int

    with scripted_model(['{"total": 5}', "prose", "ok", "ok"]) as model:
        api = strata.openai.client(model).responses
        assert api.parse(model="any", input="Go", text_format=Invoice).output_parsed == Invoice(total=5)
        with pytest.raises(openai.InternalServerError, match="constraints rule out"):
            api.parse(model="any", input="Go", text_format=Invoice)
        request = {"model": "any", "input": "Go", "include": ["message.output_text.logprobs"]}
        scored = responses(model).create(**request)
        deltas = [e for e in api.create(**request, stream=True) if e.type == "response.output_text.delta"]
    assert [[entry.token for entry in event.logprobs] for event in deltas] == [["o"], ["k"]]
    assert [entry.token for entry in scored.output[0].content[0].logprobs] == ["o", "k"]


def test_a_reply_that_is_cut_off_is_incomplete():
    with scripted_model(["Hello there"]) as model:
        *_, last = responses(model).create(model="any", input="Go", max_output_tokens=5, stream=True)
    assert (last.type, last.response.output_text) == ("response.incomplete", "Hello")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_a_failure_in_a_stream_is_raised():
    with scripted_model([]) as model, pytest.raises(openai.APIError, match="no reply"):
        list(responses(model).create(model="any", input="Go", stream=True))


@pytest.mark.parametrize(
    ("body", "param", "reason"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "nothing is stored"),
        ({"background": True}, "background", "can only be"),
        ({"text": {"tone": "low"}}, "text.tone", "not supported"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type", "not supported"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "only functions"),
        ({"reasoning": {"depth": 5}}, "reasoning.depth", "not supported"),
        ({"input": []}, "input", "is required"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type", "not supported"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id", "is required"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "input[0].content[0].type",
            "text",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(body, param, reason):
    with scripted_model([]) as model, pytest.raises(openai.BadRequestError, match=reason) as caught:
        responses(model).create(model="any", input="Go", stream=True, extra_body=body)
    assert caught.value.param == param
