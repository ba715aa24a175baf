"""Chat and text completions, through the official client."""

import itertools
import json
import sys
import threading
from contextlib import ExitStack
from functools import partial

import anyio
import numpy as np
import pytest
from helpers.scripted import settle
from helpers.systems import TRIO

import strata
from strata.testing import ScriptedReply, scripted_model

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

HI = [{"role": "user", "content": "Hi"}]
PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
SQUARE = {
    "type": "function",
    "function": {"name": "square", "description": "Square a number.", "parameters": PARAMETERS},
}
TWO_CALLS = ScriptedReply(reasoning="Twice.", tool_calls=[("square", {"x": 12}), ("square", {"x": 3})])
ENDLESS = "la" * 400_000


@pytest.fixture
def script():
    """Gives a scripted model and its client, which checks every response against the official types."""
    with ExitStack() as models:

        def start(*replies, **options):
            model = models.enter_context(scripted_model(replies, **options))
            client = strata.openai.client(model)
            client._strict_response_validation = True
            return model, client

        yield start


@pytest.fixture(scope="module")
def mini(mini_path):
    with strata.Model(mini_path, threads=1) as model:
        yield model


def chat(client, messages=HI, **parameters):
    return client.chat.completions.create(model="any", messages=messages, **parameters)


def test_a_reply_has_text_reasoning_usage_and_timings(script):
    _, client = script(*[ScriptedReply("Hello", reasoning="Hmm")] * 2)
    first = chat(client)
    second = chat(client)
    choice = first.choices[0]
    assert (choice.message.content, choice.message.reasoning_content) == ("Hello", "Hmm")
    assert (first.model, choice.finish_reason) == ("scripted", "stop")
    assert (first.usage.completion_tokens, first.usage.completion_tokens_details.reasoning_tokens) == (11, 5)
    assert first.usage.total_tokens == first.usage.prompt_tokens + 11
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert cached == second.timings["cache_n"] == second.usage.prompt_tokens - 1
    assert {"prompt_per_second", "predicted_per_second", "draft_n_accepted"} < second.timings.keys()


def test_a_stream_joins_to_the_same_reply(script):
    _, client = script(ScriptedReply("Hé 🦩", reasoning="Hmm", tool_calls=TWO_CALLS.tool_calls))
    *chunks, last = chat(client, tools=[SQUARE], stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].role == "assistant"
    assert [delta.content for delta in deltas if delta.content] == ["H", "é", " 🦩"]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hmm"
    calls = [call for delta in deltas for call in delta.tool_calls or ()]
    assert [(call.index, call.function.arguments) for call in calls] == [(0, '{"x": 12}'), (1, '{"x": 3}')]
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "tool_calls"]
    assert not last.choices
    assert last.usage.completion_tokens == last.timings["predicted_n"]


def test_a_reply_can_be_sent_back_with_its_tool_results(script):
    model, client = script(TWO_CALLS, "Done")
    message = chat(client, tools=[SQUARE]).choices[0].message
    assert message.content is None
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
    assert chat(client, [*HI, message, *results], tools=[SQUARE]).choices[0].message.content == "Done"
    assert model.requests[1].tools == [SQUARE]
    assert model.requests[1].messages[1]["reasoning_content"] == "Twice."
    assert model.requests[1].messages[2:] == results


def test_parallel_calls_can_be_turned_off(script):
    _, client = script(TWO_CALLS)
    (call,) = chat(client, tools=[SQUARE], parallel_tool_calls=False).choices[0].message.tool_calls
    assert call.function.arguments == '{"x": 12}'


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "written",
    ['{"name": "square", "arguments": {"x": 4 4}}', '{"name": "square", "arguments": {"x": "4 4"}}'],
)
def test_a_faulty_call_has_no_json_for_a_client_to_run(script, written, stream):
    model, client = script(f"<tool_call>\n{written}\n</tool_call>", "Sorry")
    reply = chat(client, tools=[SQUARE], stream=stream)
    messages = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    (call,) = [call for message in messages for call in message.tool_calls or ()]
    assert "4 4" in call.function.arguments
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.function.arguments)

    turn = {"role": "assistant", "tool_calls": [call.to_dict()]}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Try again"}
    assert chat(client, [*HI, turn, result], tools=[SQUARE]).choices[0].message.content == "Sorry"
    assert "Invalid call" not in model.requests[1].prompt


def test_a_framework_retries_a_faulty_call_and_never_runs_it(script):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    broken = '<tool_call>\n{"name": "clean", "arguments": {"pattern": *.tmp}}\n</tool_call>'
    model, _ = script(broken, ScriptedReply(tool_calls=[("clean", {"pattern": "*.tmp"})]), "Done")
    provider = OpenAIProvider(openai_client=strata.openai.async_client(model))
    cleaned = []

    def clean(pattern: str = "*") -> None:
        cleaned.append(pattern)

    agent = pydantic_ai.Agent(OpenAIChatModel("any", provider=provider), tools=[clean])
    assert anyio.run(agent.run, "Tidy up").output == "Done"
    assert cleaned == ["*.tmp"]


def test_minus_one_means_what_it_does_to_other_servers(script, mini):
    _, client = script("Hello", "Hello")
    for name in ("max_tokens", "max_completion_tokens"):
        assert chat(client, extra_body={name: -1, "top_k": -1}).choices[0].message.content == "Hello"
    client = strata.openai.client(mini)
    replies = [chat(client, seed=-1, temperature=100, max_tokens=8, extra_body={"top_k": -1}) for _ in "ab"]
    assert replies[0].choices[0].message != replies[1].choices[0].message


def test_a_formats_description_reaches_the_model(script):
    model, client = script("{}")
    format = {"name": "bill", "description": "Amounts in cents.", "schema": {"type": "object"}}
    chat(client, response_format={"type": "json_schema", "json_schema": format})
    assert "Amounts in cents." in model.requests[0].prompt


def test_a_call_that_is_cut_off_is_text(script):
    _, client = script(*[ScriptedReply(tool_calls=[("square", {"x": 123456})])] * 2)
    choice = chat(client, tools=[SQUARE], max_tokens=43).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.endswith('{"x": 123')
    chunks = chat(client, tools=[SQUARE], max_completion_tokens=43, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content


@pytest.mark.parametrize(
    "parameters",
    [
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"enable_thinking": False},
        {"think": False},
        {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
        {"reasoning": {"enabled": False}},
        {"thinking_budget_tokens": 0},
    ],
)
def test_thinking_can_be_turned_off(script, parameters):
    _, client = script(ScriptedReply("Hello", reasoning="Hmm"))
    assert chat(client, extra_body=parameters).choices[0].message.to_dict() == {
        "role": "assistant",
        "content": "Hello",
    }


def test_logprobs_cover_the_answer_and_keep_partial_characters(script):
    _, client = script(*[ScriptedReply("aé", reasoning="Hmm")] * 2)
    entries = chat(client, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "aé"
    assert [top.logprob for top in entries[0].top_logprobs] == [0, -9999]
    choices = [chunk.choices[0] for chunk in chat(client, logprobs=True, top_logprobs=2, stream=True)]
    scored = [(choice.delta.content, choice.logprobs.content) for choice in choices if choice.logprobs]
    assert scored == [("a", entries[:1]), ("é", entries[1:]), (None, [])]


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions
def test_text_completions_match_the_model(mini):
    expected = mini.generate("def main(", max_tokens=8, temperature=0, logprobs=2)
    create = strata.openai.client(mini).completions.create
    parameters = {"model": "any", "max_tokens": 8, "temperature": 0}
    choice = create(prompt="def main(", logprobs=2, **parameters).choices[0]
    assert (choice.text, choice.finish_reason) == (expected.text, "length")
    scores = choice.logprobs
    assert scores.token_logprobs == pytest.approx([entry.logprob for entry in expected.logprobs], abs=0.1)
    assert all(map(choice.text.startswith, scores.tokens, scores.text_offset))
    chunks = create(prompt=[mini.tokenize("def main(")], stream=True, **parameters)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    scored = [chunk.choices[0] for chunk in create(prompt="def main(", logprobs=0, stream=True, **parameters)]
    assert all("".join(piece.logprobs.tokens) == piece.text for piece in scored)
    assert [offset for piece in scored for offset in piece.logprobs.text_offset] == scores.text_offset
    forced = create(prompt="x", logit_bias={str(mini.tokenize("z")[0]): 100}, **parameters)
    assert forced.choices[0].text == "z" * 8
    with pytest.raises(openai.BadRequestError, match="should be a string"):
        create(prompt=["a", 1], **parameters)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_several_prompts_each_get_their_own_replies(mini):
    prompts = ["def main(", "import"]
    expected = [mini.generate(prompt, max_tokens=6, temperature=0) for prompt in prompts]
    create = partial(strata.openai.client(mini).completions.create, model="any", max_tokens=6, temperature=0)
    whole = create(prompt=prompts, n=2)
    assert [choice.text for choice in whole.choices] == [reply.text for reply in expected for _ in "ab"]
    assert whole.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in expected)
    texts = ["", ""]
    for chunk in create(prompt=prompts, stream=True, echo=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [prompt + reply.text for prompt, reply in zip(prompts, expected, strict=True)]
    with pytest.raises(openai.BadRequestError, match="128 replies at most"):
        create(prompt=prompts, n=65)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_an_echo_scores_the_prompt(mini):
    text = "def café(x):<|im_end|> return"
    ids = mini.tokenize(text, special=True)
    logits = mini.logits(ids).astype(float)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    create = partial(strata.openai.client(mini).completions.create, model="any", echo=True, logprobs=1)
    only = create(prompt=text, max_tokens=0)
    scores = only.choices[0].logprobs
    assert (only.choices[0].text, only.usage.completion_tokens) == (text, 0)
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]], abs=0.1)
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(
        expected.max(axis=1)[:-1], abs=0.1
    )
    assert text[scores.text_offset[-1] :] == scores.tokens[-1]
    # Evaluations drop the last entry, so it must be the generated token's even if that ends the reply.
    ended = create(prompt=[ids, ids[:1]], max_tokens=1, logit_bias={str(min(mini.end_tokens)): 100})
    assert [len(choice.logprobs.tokens) for choice in ended.choices] == [len(ids) + 1, 2]


def test_n_replies_differ_and_read_the_prompt_once(mini):
    client = strata.openai.client(mini)
    messages = [{"role": "user", "content": "Count the sheep. " * 40}]
    parameters = {"n": 4, "seed": 1, "temperature": 5, "max_tokens": 8, "reasoning_effort": "none"}
    before = mini.stats
    whole = chat(client, messages, **parameters)
    read = mini.stats.prompt_tokens - before.prompt_tokens - (mini.stats.cached_tokens - before.cached_tokens)
    assert read < 1.25 * whole.usage.prompt_tokens
    assert len({choice.message.content for choice in whole.choices}) == 4
    assert whole.usage.completion_tokens == 32
    with client.chat.completions.stream(model="any", messages=messages, **parameters) as stream:
        ends = [each for event in stream if event.type == "chunk" for each in event.chunk.choices]
    assert sorted(each.index for each in ends if each.finish_reason) == [0, 1, 2, 3]


def test_ignore_eos_runs_to_the_limit(mini):
    client = strata.openai.client(mini)
    parameters = {"logit_bias": {str(min(mini.end_tokens)): 100}, "max_tokens": 5, "reasoning_effort": "none"}
    assert chat(client, **parameters).usage.completion_tokens == 1
    assert chat(client, **parameters, extra_body={"ignore_eos": True}).usage.completion_tokens == 5


def test_tokenize_speaks_as_llama_cpp_and_as_vllm(mini):
    post = partial(strata.openai.client(mini).post, cast_to=object)
    text = "Hé<|im_end|>"
    ids = mini.tokenize(text, special=True)
    assert post("/tokenize", body={"content": text})["tokens"] == ids
    assert post("/tokenize", body={"prompt": text, "model": "any"})["count"] == len(ids)
    assert post("/tokenize", body={"content": text, "parse_special": False})["tokens"] == mini.tokenize(text)
    assert (
        post("/tokenize", body={"content": text, "with_pieces": True})["tokens"][-1]["piece"] == "<|im_end|>"
    )
    assert post("/tokenize", body={"messages": HI, "tools": [SQUARE]})["tokens"] == mini.render(HI, [SQUARE])
    assert post("/detokenize", body={"tokens": ids}) == {"content": text, "prompt": text}
    for path, body in [
        ("/tokenize", {}),
        ("/detokenize", {"tokens": [-1]}),
        ("/detokenize", {"tokens": ["a"]}),
    ]:
        with pytest.raises(openai.BadRequestError):
            post(path, body=body)


def test_response_format_and_tool_choice_bind_a_real_model(mini):
    class Verdict(pydantic.BaseModel):
        good: bool

    client = strata.openai.client(mini)
    parameters = {"temperature": 0, "reasoning_effort": "none", "max_tokens": 64}
    parsed = client.chat.completions.parse(model="any", messages=HI, response_format=Verdict, **parameters)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    any_object = chat(client, response_format={"type": "json_object"}, **parameters)
    assert any_object.choices[0].message.content.startswith("{")
    ping = {"type": "function", "function": {"name": "ping"}}
    named = chat(client, tools=[SQUARE, ping], tool_choice=ping, **parameters)
    assert [call.function.name for call in named.choices[0].message.tool_calls] == ["ping"]


def test_a_turn_sent_back_without_its_reasoning_reuses_all_before_it(mini):
    client = strata.openai.client(mini)
    messages = [{"role": "user", "content": "Call square with 12"}]
    first = chat(client, messages, tools=[SQUARE], temperature=0, max_tokens=200)
    turn = first.choices[0].message.to_dict()
    assert turn.pop("reasoning_content")
    assert json.loads(turn["tool_calls"][0]["function"]["arguments"]) == {"x": 12}

    result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "144"}
    second = chat(client, [*messages, turn, result], tools=[SQUARE], max_tokens=1)
    header = mini.tokenize("\n<|im_start|>assistant\n<think>\n", special=True)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - len(header)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}]
UNIQUE = {"name": "set", "schema": {"type": "array", "uniqueItems": True}}


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_a_400_that_says_why_and_reads_nothing(script, stream):
    model, client = script(context=500)
    for body, reason in [
        ({"messages": IMAGE}, "reads only text"),
        ({"messages": []}, "messages should hold"),
        ({"messages": [1, 2]}, "messages should hold"),
        ({"messages": [{"role": "user", "content": "a\ud83d"}]}, "lone surrogate"),
        ({"n": 0}, "n should be at least 1"),
        ({"n": 129}, "n should be at most 128"),
        ({"think": True, "reasoning_effort": "none"}, "turns it off"),
        ({"thinking_budget": 5, "reasoning_effort": "low"}, "give only one"),
        ({"ignore_eos": True, "regex": "a"}, "which must end"),
        ({"add_generation_prompt": False}, "opposite of continue_final_message"),
        ({"audio": {"voice": "ash"}}, "audio is not supported"),
        ({"temprature": 0}, "temprature is not supported"),
        ({"temperature": "hot"}, "temperature must be a number"),
        ({"temperature": 10**400}, "too large"),
        ({"logit_bias": {"a": 1}}, "token ids as its keys"),
        ({"logit_bias": {"99999": 1}}, "vocabulary"),
        ({"max_completion_tokens": 0}, "max_completion_tokens should be at least 1"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "the two differ"),
        ({"response_format": {"schema": PARAMETERS}}, "response_format.schema is not supported"),
        ({"stream_options": {"include_useage": True}}, "include_useage is not supported"),
        ({"tools": [SQUARE | {"parameters": PARAMETERS}]}, r"tools\[0\].parameters is not supported"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"reasoning_effort": "some"}, "should be one of none"),
        ({"tools": [{"type": "funtion"}]}, r"tools\[0\].type is .*funtion"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"response_format": "json"}, "response_format should be an object"),
        ({"response_format": {"type": "json_schema", "json_schema": UNIQUE}}, "uniqueItems"),
        ({"messages": [{"role": "user", "content": "x" * 500}]}, "holds 500"),
    ]:
        content = json.dumps({"messages": HI, "stream": stream} | body).encode()
        with pytest.raises(openai.BadRequestError, match=reason) as caught:
            client.post("/chat/completions", content=content, cast_to=object)
        assert caught.value.type == "invalid_request_error"
    assert caught.value.code == "context_length_exceeded"  # the last case, which agents act on
    assert not model.requests


def test_parameters_that_change_nothing_are_accepted(script):
    _, client = script("Hello")
    reply = chat(
        client,
        n=1,
        user="me",
        store=False,
        stop=None,
        tools=[],
        metadata={"a": "b"},
        verbosity="low",
        extra_body={"keep_alive": "5m"},
    )
    assert reply.choices[0].message.content == "Hello"


def test_models_and_status(script):
    model, client = script(context=500)
    assert [each.id for each in client.models.list()] == [client.models.retrieve("scripted").id]
    status = client.get("/status", cast_to=object)
    assert status.items() >= {"status": "ok", "model": "scripted", "loaded": True, "max_context": 500}.items()
    with pytest.raises(openai.NotFoundError, match="/v1/moderations"):
        client.moderations.create(model="any", input="Hi")
    with pytest.raises(openai.BadRequestError, match="writes text"):
        client.embeddings.create(model="any", input="Hi")
    model.close()
    for call in (client.models.list, lambda: chat(client), lambda: chat(client, stream=True)):
        with pytest.raises(openai.APIStatusError) as caught:
            call()
        assert caught.value.status_code == 503


def test_a_client_in_the_process_queues_without_a_limit():
    release = threading.Event()

    def stalling():
        release.wait()
        yield from itertools.repeat("Hello")

    with scripted_model(stalling()) as model, ExitStack() as streams:
        streams.callback(release.set)
        client = strata.openai.client(model)
        for _ in range(300):
            streams.enter_context(chat(client, stream=True))
        assert model.stats.running + model.stats.queued == 300


def test_a_failure_after_the_start_is_a_500_or_an_error_event(script):
    model, client = script()
    with pytest.raises(openai.InternalServerError, match="no reply"):
        chat(client)
    model, client = script(ENDLESS)
    stream = chat(client, stream=True)
    next(stream)
    model.close()
    with pytest.raises(openai.APIError, match="closed during the request"):
        list(stream)


def test_closing_or_dropping_a_stream_stops_the_compute(script):
    model, client = script(ENDLESS, ENDLESS)
    with chat(client, stream=True) as stream:
        assert [chunk.choices[0].delta.content for chunk in itertools.islice(stream, 3)] == ["", "l", "a"]
        assert model.stats.running == 1
    settle(model)
    next(chat(client, stream=True))
    settle(model)


def test_the_clients_timeout_stops_the_compute(script):
    model, client = script(ENDLESS, ENDLESS)
    with pytest.raises(openai.APITimeoutError):
        chat(client, timeout=0.05)
    with pytest.raises(openai.APITimeoutError):
        list(chat(client, timeout=0.05, stream=True))
    settle(model)


@pytest.mark.parametrize("backend", ["asyncio", TRIO])
def test_the_async_client_replies_streams_and_cancels(script, backend):
    pytest.importorskip(backend)
    model, _ = script("One", "Two", ENDLESS, ENDLESS)
    client = strata.openai.async_client(model)

    async def main():
        assert (await chat(client)).choices[0].message.content == "One"
        pieces = [chunk.choices[0].delta.content async for chunk in await chat(client, stream=True)]
        assert pieces == ["", "T", "w", "o", None]
        with pytest.raises(openai.BadRequestError):
            await chat(client, IMAGE, stream=True)

        async with await chat(client, stream=True):
            while len(model.requests) < 3:
                await anyio.sleep(0.01)
        settle(model)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chat, client)
            while len(model.requests) < 4:
                await anyio.sleep(0.01)
            tasks.cancel_scope.cancel()
        settle(model)

    anyio.run(main, backend=backend)


def test_a_missing_extra_gives_the_install_command(script, monkeypatch):
    model, _ = script()
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'strata-llm\[openai\]'"):
        strata.openai.client(model)
