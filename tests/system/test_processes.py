"""Forks, spawned workers, exits and leaks. Each case is a program that must end soon and in silence."""

import subprocess
import sys
import textwrap

import pytest
from helpers.scripted import PATIENCE
from helpers.systems import linux_only

PREAMBLE = """
import os, signal, sys, threading, time, warnings
import strata

PATH = sys.argv[1]
ENDLESS = {"logit_bias": {4080: -1e9, 4082: -1e9}}

def keep_busy(model):
    def work():
        try:
            while True:
                model.session().chat("Hi", max_tokens=50, regex="[a-z ]+").text, model.stats
        except strata.ClosedError:
            pass

    for _ in range(3):
        threading.Thread(target=work, daemon=True).start()
    while not model.stats.running:
        time.sleep(0.001)
"""


@pytest.fixture
def program(mini_path, tmp_path):
    def run(source):
        (tmp_path / "program.py").write_text(PREAMBLE + textwrap.dedent(source))
        command = [sys.executable, tmp_path / "program.py", mini_path]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
        return done.returncode, done.stdout, done.stderr

    return run


@linux_only("Windows has no fork")
def test_after_fork_every_use_raises_and_the_parent_goes_on(program):
    source = """
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about threads and fork
        model = strata.Model(PATH, threads=2)
        on_a_gpu = len(model.plan.ops) > 1  # whose driver holds a lock at one fork in eight, unless we wait
        session = model.session(temperature=0, max_tokens=4)
        expected = session.fork().chat("Hi").tokens
        keep_busy(model)
        for turn in range(40 if on_a_gpu else 8):
            stream = model.stream("def", **ENDLESS).__enter__()
            if not (child := os.fork()):
                signal.alarm(30)
                for use in (
                    lambda: model.chat("Hi"), lambda: model.logits([1]), lambda: model.stats,
                    lambda: list(stream), lambda: session.chat("Hi"), session.fork, session.prefill,
                    lambda: session.save(__file__ + ".strata"),
                ):
                    try:
                        use()
                        os._exit(1)
                    except strata.ClosedError as error:
                        assert "os.fork" in str(error)
                if turn == 0:
                    with strata.Model(PATH, device="cpu", threads=2) as own:
                        assert own.chat("Hi", temperature=0, max_tokens=4).tokens == expected
                if turn % 2:
                    model.close()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            stream.cancel()
        assert session.chat("Hi").tokens == expected
    """
    assert program(source) == (0, "", "")


def test_spawned_workers_each_open_their_own_model(program):
    source = """
        import multiprocessing

        def answer(tokens):
            global model  # left open, and busy, when the worker ends
            model = strata.Model(PATH, threads=1)
            reply = model.chat("Hi", temperature=0, max_tokens=4)
            keep_busy(model)
            try:
                model.logits([1] * (model.context + 1))
            except strata.ContextOverflowError as error:
                return reply, error

        if __name__ == "__main__":
            from concurrent.futures import ProcessPoolExecutor

            with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                results = list(pool.map(answer, range(2)))
            for reply, error in results:
                assert reply.tokens == results[0][0].tokens and error.needed == error.limit + 1
    """
    assert program(source) == (0, "", "")


@pytest.mark.parametrize(
    "work",
    [
        "keep_busy(model)",
        "stream = model.stream([5] * 30_000).__enter__(); next(stream)",
        "stream = model.stream('def', **ENDLESS).__enter__(); time.sleep(0.2)",
        "keep_busy(strata.Model(PATH, device='numpy'))",
    ],
    ids=["threads", "a long prompt", "a paused stream", "a Python backend"],
)
def test_the_interpreter_may_exit_with_work_in_flight(program, work):
    assert program(f"model = strata.Model(PATH, threads=2, context=40_000)\n{work}\nsys.exit(3)") == (
        3,
        "",
        "",
    )


def test_the_interpreter_may_exit_while_threads_compile_constraints(program):
    source = """
        model = strata.Model(PATH, threads=2)

        def work(regex):
            try:
                while True:
                    model.generate("a", max_tokens=1, regex=regex)
            except strata.ClosedError:
                pass

        for count in (10_000, 15_000, 20_000):
            threading.Thread(target=work, args=["|".join(map(str, range(count)))], daemon=True).start()
        time.sleep(0.3)
        sys.exit(3)
    """
    assert program(source) == (3, "", "")


@pytest.mark.parametrize(
    "work",
    [
        "strata.Model(PATH, device=SlowToOpen())",
        "close_in_a_step(strata.Model(PATH, device=SlowToRun()))",
        "strata.Model(PATH).chat('Hi', schema=SlowToValidate, think=False, temperature=0).parsed",
    ],
    ids=["opening", "closing", "validating"],
)
def test_the_exit_waits_for_python_code_that_native_code_has_called(program, work):
    source = f"""
        import functools, typing, pydantic

        entered, may_exit = threading.Event(), threading.Event()

        @functools.cache
        def linger():
            entered.set()
            time.sleep(0.3)
            may_exit.set()
            time.sleep(0.5)
            print("returned")

        class SlowToOpen(strata.backends.NumpyBackend):
            def prepare(self, op):
                linger()
                return super().prepare(op)

        class SlowToRun(strata.backends.NumpyBackend):
            def prepare(self, op):
                kernel = super().prepare(op)
                return kernel and (lambda *arguments: linger() or kernel(*arguments))

        class SlowToValidate(pydantic.BaseModel):
            answer: typing.Annotated[bool, pydantic.AfterValidator(lambda value: linger() or value)]

        def close_in_a_step(model):
            with model.stream("def"):
                entered.wait()
                model.close()

        def work():
            try:
                {work}
            except strata.ClosedError:
                pass

        threading.Thread(target=work, daemon=True).start()
        may_exit.wait()
    """
    assert program(source) == (0, "returned\n", "")


def test_an_exit_handler_may_still_use_a_constraint(program):
    source = """
        import atexit

        atexit._run_exitfuncs()  # strata's own, as if the handler had been registered before its import
        print(strata.Model(PATH, threads=1).generate("a", max_tokens=4, regex="yes").text)
    """
    assert program(source) == (0, "yes\n", "")


@linux_only("it reads /proc")
def test_closing_frees_memory_threads_and_files(program):
    """After other tests, resident memory would also grow as the heap's free pages are touched again."""
    source = """
        import gc

        def cycle(times):
            for _ in range(times):
                with strata.Model(PATH, threads=2) as model:
                    model.generate("import", max_tokens=2)
            gc.collect()
            with open("/proc/self/statm") as sizes:
                return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        memory = cycle(3)
        threads = len(os.listdir("/proc/self/task"))
        files = len(os.listdir("/proc/self/fd"))
        growth = cycle(60) - memory
        assert growth < 20 * 2**20, growth
        assert len(os.listdir("/proc/self/fd")) <= files
        while len(os.listdir("/proc/self/task")) > threads:
            time.sleep(0.01)
    """
    assert program(source) == (0, "", "")
