"""Whatever fails, the request gets a clear error, and the next one equals a cold run."""

import errno
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from data.convert import tiny
from helpers import TESTS
from helpers.native import run, tool
from helpers.scripted import PATIENCE, Probe, prose, settle, wait_until
from helpers.systems import disk_full_after, linux_only, make_pipe

import strata
from strata._gguf import open_pack
from strata._scheduling import scheduler
from strata._scheduling.archive import PREFIX
from strata._support.checked_file import read_file, write_file
from strata.quant import convert

OPTIONS = {"temperature": 0, "max_tokens": 6, "presence_penalty": 0.1}


def ask(model, text, **options):
    """With fixed drafts, so that the head runs whatever the engine has timed."""
    decoder = strata.SpeculativeDecoder("mtp", drafts=2)
    return model.chat(text, decoder=decoder, **OPTIONS, **options)


def fail_each_allocation(shim, path, folder):
    """Runs in a process of its own, with the failing allocator preloaded."""
    import ctypes

    arm, saved = ctypes.CDLL(shim).arm, Path(folder) / "a.strata"

    def converse(model):
        session = model.session(system=prose(model, 70), decoder=strata.SpeculativeDecoder("mtp", drafts=2))
        first = session.chat("Hi", **OPTIONS).tokens
        session.fork().save(saved)
        second = model.load_session(saved).chat("More", temperature=1, seed=1, max_tokens=3, logprobs=2)
        return first, len(second.logprobs)

    with strata.Model(path, threads=2) as model:
        expected = converse(model)
    for stage in ("open", "converse"):
        failures = 0
        while True:
            arm(stage == "open")
            try:
                with strata.Model(path, threads=2) as model:
                    if stage == "converse":
                        arm(True)
                        with suppress(strata.OutOfMemoryError):
                            assert converse(model) == expected
                    if arm(False):
                        break
                    assert stage == "open" or converse(model) == expected
            except strata.OutOfMemoryError:
                assert stage == "open"
            failures += 1
        print(stage, failures)


@linux_only("it preloads an allocator")
def test_each_allocation_of_the_engine_may_fail(mini_path, tmp_path, slow):
    if not slow:
        pytest.skip("runs with --slow")
    shim = tmp_path / "failing.so"
    run(tool("c++"), "-std=c++20", "-shared", "-fPIC", TESTS / "native/failing_allocator.cpp", "-o", shim)
    script = "import sys, test_faults; test_faults.fail_each_allocation(*sys.argv[1:])"
    search = f"PYTHONPATH={os.pathsep.join([str(Path(__file__).parent), *sys.path])}"
    output = run("env", f"LD_PRELOAD={shim}", search, sys.executable, "-c", script, shim, mini_path, tmp_path)
    counts = {stage: int(failures) for stage, failures in map(str.split, output.splitlines())}
    assert counts.keys() == {"open", "converse"}
    assert min(counts.values()) > 20


class Saboteur(strata.backends.Backend):
    """Takes the ops of one kind. When `strike` counts down to zero, one computes NaN or raises `error`."""

    def __init__(self, kind, error=None):
        self.kind, self.error, self.strike, self.calls = kind, error, -1, 0

    def prepare(self, op):
        if op.kind != self.kind:
            return None
        compute = strata.backends.NumpyBackend().prepare(op)

        def kernel(step):
            with np.errstate(all="ignore"):
                compute(step)
            self.calls, self.strike = self.calls + 1, self.strike - 1
            if self.strike == 0:
                if self.error:
                    raise self.error
                step.out[:] = np.nan

        return kernel


@pytest.mark.parametrize(
    ("kind", "error"), [("embed", None), ("gated_delta", None), ("hyper_mix", None), ("embed", MemoryError())]
)
def test_a_nan_or_a_failure_at_any_stage_leaves_no_bad_state(mini_path, kind, error):
    backend, failed = Saboteur(kind, error), 0

    def stages(model, seed):
        """Prompt chunks that give no logits, a prefill, a reused prefix, drafts and decoding."""
        session = model.session(system=prose(model, 530, seed))
        session.prefill()
        return ask(model, [*session.messages, {"role": "user", "content": "Hi"}])

    with strata.Model(mini_path, device=backend, threads=1) as model:
        stages(model, 0)
        calls = backend.calls
        for seed, strike in enumerate(np.linspace(1, calls - 1, 6).astype(int), 1):
            with strata.Model(mini_path, device=Saboteur(kind), threads=1) as cold:
                expected = stages(cold, seed).tokens
            backend.strike = strike
            try:  # a NaN that no logit depends on, as in a draft that is dropped, does no harm
                assert stages(model, seed).tokens == expected
            except strata.BackendError:
                failed += 1
            backend.strike = -1
            assert stages(model, seed).tokens == expected
    assert failed >= 4


def test_a_nan_in_one_prompt_spares_the_requests_beside_it(mini_path, tmp_path):
    path = Path(shutil.copy(mini_path, tmp_path / "model.gguf"))
    table = open_pack(path).tensors["token_embd.weight"]
    with path.open("r+b") as file:
        file.seek(table.offset + 3000 * table.format.nbytes(table.shape[-1]))
        file.write(np.float16("nan").tobytes())  # the scale of the row's first block
    options = {"max_tokens": 60, "temperature": 0, "logit_bias": {3000: -np.inf}}
    with strata.Model(path, threads=1, repeatable=True) as model, ExitStack() as stack:
        prompts = [[{"role": "user", "content": f"Count to {i}."}] for i in range(4)]
        expected = [model.chat(prompt, **options).tokens for prompt in prompts]
        streams = [stack.enter_context(model.stream(prompt, **options)) for prompt in prompts]
        with pytest.raises(strata.BackendError, match="not a finite number"):
            model.generate([5, 3000, 6], max_tokens=1)
        assert [list(stream)[-1].reply.tokens for stream in streams] == expected


def test_bad_state_from_disk_fails_one_request_and_is_then_forgotten(mini_path, tmp_path):
    with strata.Model(mini_path, threads=1, cache_dir=tmp_path) as model:
        text = prose(model, 200)
        expected = ask(model, text).tokens
    for path in tmp_path.rglob("*.prefix"):
        description, state = read_file(path, PREFIX)
        state = state.copy()
        state[24 + 4 * len(description["tokens"]) :] = 0xFF
        write_file(path, PREFIX, description, state)
    with strata.Model(mini_path, threads=1, cache_dir=tmp_path) as model:
        with pytest.raises(strata.BackendError, match="not a finite number"):
            ask(model, text)
        assert ask(model, text).tokens == expected


@pytest.mark.parametrize("step", [1, 2, 3], ids=["first chunk", "last chunk", "decoding"])
def test_a_stalled_worker_times_requests_out(mini_path, tmp_path, step):
    probe = Probe()
    with strata.Model(mini_path, device=probe, threads=1) as model:
        text = prose(model, 600)
        with probe.holding(step), model.stream([{"role": "user", "content": text}], decoder=None, **OPTIONS):
            assert probe.held.wait(PATIENCE)
            session = model.session(system="Be brief.", timeout=0.05)
            for call in (partial(session.chat, "Hi"), session.prefill, partial(session.save, tmp_path / "a")):
                with pytest.raises(TimeoutError):
                    call()
        with strata.Model(mini_path, device=Probe(), threads=1) as cold:
            assert ask(model, text).tokens == ask(cold, text).tokens


def test_closing_does_not_wait_for_a_stalled_worker(mini_path, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "CLOSE_SECONDS", 0.05)
    probe, threads = Probe(), threading.active_count()
    model = strata.Model(mini_path, device=probe, threads=1)
    with probe.holding(), ThreadPoolExecutor(1) as pool:
        request = pool.submit(ask, model, "Hi")
        assert probe.held.wait(PATIENCE)
        model.close()
        with pytest.raises(strata.ClosedError):
            request.result(PATIENCE)
    assert "does not return" in caplog.text
    wait_until(lambda: threading.active_count() <= threads)


@linux_only("Windows lets nobody write to a model that is open")
def test_a_model_file_that_is_overwritten_in_use_is_an_error(mini_path, tmp_path):
    path = Path(shutil.copy(mini_path, tmp_path / "model.gguf"))
    with strata.Model(path, threads=1) as model:
        expected = model.generate("def", **OPTIONS).tokens
        path.write_bytes(b"GGUF")
        with pytest.raises(strata.ModelFileError, match="overwritten while in use"):
            model.generate("def", **OPTIONS)
        shutil.copyfile(mini_path, path)
        path.unlink()  # which is harmless
        assert model.generate("def", **OPTIONS).tokens == expected


@contextmanager
def unreadable(suffix):
    def failing(path, mode="r", *arguments, **options):
        if str(path).endswith(suffix) and mode.startswith("r"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return original(path, mode, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        original = open
        patch.setattr("io.open", failing)
        patch.setattr("builtins.open", failing)
        yield


def test_read_errors(mini_path, tmp_path):
    with unreadable(".gguf"), pytest.raises(strata.ModelFileError, match="Input/output error"):
        strata.Model(mini_path)
    folder = tiny.save(tmp_path / "tiny", *tiny.load("llama"))
    with unreadable(".safetensors"), pytest.raises(strata.ModelFileError, match="Input/output error"):
        convert(folder, tmp_path / "tiny.gguf")
    with strata.Model(mini_path, threads=1, cache_dir=tmp_path) as model:
        text = prose(model, 200)
        expected = ask(model, text).tokens
        model.session(system="Hi").save(tmp_path / "a.strata")
    with strata.Model(mini_path, threads=1, cache_dir=tmp_path) as model:
        with unreadable(".strata"), pytest.raises(strata.SessionFileError, match="Input/output error"):
            model.load_session(tmp_path / "a.strata")
        with unreadable(".prefix"):
            reply = ask(model, text)
        assert (reply.tokens, reply.usage.cached_tokens) == (expected, 0)


def test_a_pipe_is_not_waited_for(mini_path, tmp_path):
    make_pipe(tmp_path / "pipe")
    with (
        strata.Model(mini_path, threads=1) as model,
        pytest.raises(strata.SessionFileError, match="not a regular file"),
    ):
        model.load_session(tmp_path / "pipe")


@pytest.mark.parametrize("size", [20, 5000])
def test_a_full_disk_leaves_old_files_whole_and_no_new_ones(mini_path, tmp_path, caplog, size):
    folder, out = tiny.save(tmp_path / "tiny", *tiny.load("llama")), tmp_path / "out"
    with strata.Model(mini_path, threads=1, cache_dir=out) as model:
        session = model.session(system=prose(model, 200), **OPTIONS)
        session.save(out / "a.strata")
        expected = session.fork().chat("Hi").tokens
        files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
        with disk_full_after(size):
            with pytest.raises(OSError, match="too large"):
                session.save(out / "a.strata")
            with pytest.raises(OSError, match="too large"):
                convert(folder, out / "tiny.gguf")
            assert session.chat("Hi").tokens == expected
            settle(model)
            model.close()
    assert "could not be cached" in caplog.text
    for scores in out.rglob("*.scores"):  # a GPU's, which may be small enough to be written whole
        scores.unlink()
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == files
