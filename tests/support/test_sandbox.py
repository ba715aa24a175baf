"""The child process that templates and documents are read in."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from helpers.systems import KILL, is_running, not_under_wine

from strata._support.sandbox import (
    ChildEndedError,
    Limits,
    MemoryLimitError,
    SandboxedScript,
    StartError,
    TimeLimitError,
)

AMPLE = Limits(memory=64 << 20, seconds=60)
SCRIPT = """
import os, time

def handle(request):
    for expression in request.decode().split(";"):
        yield str(eval(expression)).encode()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with closing(SandboxedScript(str(tmp_path / "script.py"), only_package="minijinja")) as script:
        yield script


def process_id(script):
    (reply,) = script.run(b"os.getpid()", AMPLE)
    return int(reply)


def test_one_child_serves_many_requests_and_ends_on_close(script):
    child = process_id(script)
    assert list(script.run(b"1;print('noise');2", AMPLE)) == [b"1", b"None", b"2"]
    assert process_id(script) == child
    script.close()
    assert not is_running(child)


@pytest.mark.parametrize(
    ("expression", "limits", "error"),
    [
        pytest.param(
            b"bytes(1 << 27)", AMPLE, MemoryLimitError, marks=not_under_wine("it limits no job's memory")
        ),
        (b"(b'x' * (1 << 27), time.sleep(60))", AMPLE, MemoryLimitError),
        (b"time.sleep(60)", AMPLE._replace(seconds=0.05), TimeLimitError),
        (b"sum(range(1 << 60))", AMPLE._replace(seconds=0.05, cpu_time=True), TimeLimitError),
        (b"os.abort()", AMPLE, ChildEndedError),
        (b"1 / 0", AMPLE, ChildEndedError),
    ],
)
def test_a_request_that_ends_the_child_costs_only_itself(script, expression, limits, error):
    with pytest.raises(ChildEndedError) as raised:
        list(script.run(expression, limits))
    assert raised.type is error
    assert list(script.run(b"1", AMPLE)) == [b"1"]


def test_replies_that_were_not_taken_do_not_reach_the_next_request(script):
    assert next(script.run(b"1;2", AMPLE)) == b"1"
    assert list(script.run(b"3", AMPLE)) == [b"3"]


def test_a_child_that_was_killed_while_idle_is_replaced(script):
    child = process_id(script)
    os.kill(child, KILL)
    assert process_id(script) != child


EXIT = """
import atexit, sys

def after_the_finalizers():
    print(next(replies).decode())

atexit.register(after_the_finalizers)
from strata._support.sandbox import Limits, SandboxedScript
replies = SandboxedScript(sys.argv[1], "minijinja").run(b"1;2", Limits(1 << 26, 60))
next(replies)
"""


def test_exit_does_not_cut_off_a_request_in_flight(script, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", EXIT, tmp_path / "script.py"], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("2\n", "")


def test_an_application_that_embeds_python_is_not_run_again(script, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/application")
    with pytest.raises(StartError, match="not a Python interpreter"):
        process_id(script)
