"""AsyncSession under asyncio and trio. Compute is held and counted by a backend, never timed."""

import asyncio
import threading
from functools import partial

import anyio
import numpy as np
import pytest
from data.convert import tiny
from helpers.scripted import PATIENCE, Probe, ScriptedModel, call, prose, settle
from helpers.systems import TRIO

import strata

pytestmark = pytest.mark.anyio

BRIEF = {"temperature": 0, "max_tokens": 8, "think": False}
ENDLESS = {"max_tokens": None, "logit_bias": {4080: -np.inf, 4082: -np.inf}}


@pytest.fixture(params=["asyncio", TRIO])
def anyio_backend(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture
def probe():
    return Probe()


@pytest.fixture
def model(mini_path, probe):
    with strata.Model(mini_path, device=probe, threads=1) as model:
        yield model


async def until(event):
    """It polls, so it ends only if the loop is free to run it."""
    with anyio.fail_after(PATIENCE):
        while not event.is_set():
            await anyio.sleep(0.002)


async def test_it_mirrors_session(model, tmp_path):
    def names(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert names(strata.AsyncSession) == names(strata.Session)
    twin = model.session(system="Be brief.", **BRIEF)
    async with model.async_session(system="Be brief.", **BRIEF) as session:
        await session.prefill()
        assert (await session.chat("Hi")).tokens == twin.chat("Hi").tokens
        async with session.stream("More") as stream:
            pieces = [event.text async for event in stream if isinstance(event, strata.Text)]
        assert "".join(pieces) == twin.chat("More").text
        assert await session.choose("So?", ["a", "b"]) == pytest.approx(
            twin.choose("So?", ["a", "b"]), abs=0.02
        )
        await session.save(tmp_path / "a.strata")
    assert (await model.load_async_session(tmp_path / "a.strata")).messages == twin.messages


@pytest.mark.parametrize("method", ["chat", "run", "prefill", "choose"])
async def test_a_cancel_scope_stops_a_long_prompt(model, probe, method):
    session = model.async_session(system=prose(model, 20_000))
    arguments = {"prefill": (), "choose": ("So?", ["a", "b"])}.get(method, ("Hi",))
    with probe.holding(step=2):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(getattr(session, method), *arguments)
            await until(probe.held)
            tasks.cancel_scope.cancel()
    settle(model)
    assert len(probe.steps) == 2
    assert len(session.messages) == 1
    session.rewind(0)  # a Session still in its turn would refuse


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_a_task_stops_a_reply(model, probe, anyio_backend):
    session = model.async_session(**ENDLESS)
    with probe.holding(step=5):
        task = asyncio.create_task(session.chat("Hi"))
        await until(probe.held)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    settle(model)
    assert (len(probe.steps), session.messages) == (5, [])


async def test_a_timeout_undoes_the_turn(model, probe):
    session = model.async_session(**ENDLESS)
    with probe.holding(), pytest.raises(TimeoutError):
        await session.chat("Hi", timeout=0.05)
    settle(model)
    assert len(probe.steps) <= 1
    assert session.messages == []


async def test_an_abandoned_stream_stops_and_releases_its_session(model, probe):
    session = model.async_session(**ENDLESS)
    with probe.holding(step=3):
        async for _ in session.stream("Hi"):
            await until(probe.held)
            break
    settle(model)
    assert len(probe.steps) == 3
    await session.chat("Hi", max_tokens=1)
    assert len(session.messages) == 2


async def test_more_streams_than_the_loop_has_threads(model):
    replies = []

    async def ask():
        replies.append(await model.async_session(**BRIEF).chat("Hi"))

    anyio.to_thread.current_default_thread_limiter().total_tokens = 1
    async with anyio.to_thread.current_default_thread_limiter(), anyio.create_task_group() as tasks:
        for _ in range(8):
            tasks.start_soon(ask)
    assert len(replies) == 8
    assert len({reply.text for reply in replies}) == 1


async def test_hundreds_of_tasks_queue_with_no_thread_each(model, probe):
    replies = []

    async def ask(number):
        session = model.async_session(**BRIEF)
        replies.append(
            await (session.chat("Hi", max_tokens=1) if number % 2 else session.choose("So?", ["a"]))
        )

    threads = threading.active_count()
    async with anyio.create_task_group() as tasks:
        with probe.holding(), anyio.fail_after(PATIENCE):
            for number in range(300):
                tasks.start_soon(ask, number)
            while model.stats.running + model.stats.queued < 300:
                await anyio.sleep(0.01)
            assert threading.active_count() - threads < 20
    assert len(replies) == 300


async def test_a_cancelled_run_does_not_repeat_the_tool_that_was_running(mini_path):
    started = threading.Event()
    may_end = threading.Event()
    calls = []

    def pay():
        started.set()
        may_end.wait(PATIENCE)
        calls.append("pay")

    async def notify():
        calls.append("notify")

    with ScriptedModel(mini_path) as model:
        model.will_say(call("pay"), call("notify"), "Paid.")
        session = model.async_session(tools=[pay, notify], think=False)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session.run, "Pay")
            await until(started)
            tasks.cancel_scope.cancel()
        assert "interrupted" in session.messages[-1]["content"]
        may_end.set()
        assert (await session.run("Pay")).text == "Paid."
    assert calls == ["pay", "notify"]


async def test_a_model_opens_and_closes_without_blocking(mini_path):
    async with await strata.Model.open(mini_path, threads=1, context=256) as model:
        assert model.context == 256
        assert await model.async_score("The", " sky") == model.score("The", " sky")
        await model.async_clear_cache()
        assert model.stats.state_bytes == 0
    with pytest.raises(strata.ClosedError):
        model.chat("Hi")
    with pytest.raises(strata.ModelFileError):
        await strata.Model.open(mini_path.with_name("missing.gguf"))


async def test_a_stream_that_waits_says_so(model, probe, monkeypatch):
    monkeypatch.setattr("strata._conversation.turn.LONGEST_SILENCE", 0)
    for step, stage in [(1, "prompt"), (2, "reply")]:
        with probe.holding(step), anyio.fail_after(PATIENCE):
            async with model.async_session(**ENDLESS, decoder=None).stream("Hi") as stream:
                await until(probe.held)
                events = [await anext(stream) for _ in range(5)]
        assert events[-1].stage == stage
        settle(model)


async def test_cancelling_the_opening_stops_a_conversion(tmp_path, cache):
    tiny.save(tmp_path / "checkpoint", *tiny.load("llama"))
    started = threading.Event()
    cancelled = threading.Event()
    reports = []

    def progress(report):
        reports.append(report)
        started.set()
        cancelled.wait(PATIENCE)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(strata.Model.open, tmp_path / "checkpoint", progress=progress))
        await until(started)
        tasks.cancel_scope.cancel()
    cancelled.set()
    # It waits for the first conversion's lock, and has work left only if that one stopped.
    later = []
    async with await strata.Model.open(tmp_path / "checkpoint", threads=1, progress=later.append):
        assert len(later) > len(reports) == 1
