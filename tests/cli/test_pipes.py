"""The command line in pipes, whose code page on Windows is not UTF-8."""

import os
import subprocess
import sys

import pytest
from helpers.systems import windows_only

# The command, on a model that repeats what it is asked.
ECHO = """
import sys
from strata._cli import common, main
from strata.testing import scripted_model
model = scripted_model(model.requests[-1].messages[-1]["content"] for _ in range(1))
common.open_model = lambda arguments: model
sys.exit(main(sys.argv[1:]))
"""
WORLDLY = "Größe 契約 😀"


def piped(command, data, **environment):
    arguments = [sys.executable, "-c", ECHO, command, "model", *["-"] * (command == "run")]
    return subprocess.run(arguments, input=data, capture_output=True, env=os.environ | environment)


@windows_only
@pytest.mark.parametrize(("command", "encoding"), [("run", "utf-8"), ("chat", "utf-8-sig")])
def test_utf_8_is_read_and_written(command, encoding):
    assert piped(command, WORLDLY.encode(encoding)).stdout.decode().strip() == WORLDLY


@pytest.mark.parametrize(("command", "encoding"), [("run", "cp850"), ("chat", "utf-16")])
def test_another_encoding_must_be_named(command, encoding):
    data = "Größe".encode(encoding)
    assert b"PYTHONIOENCODING" in piped(command, data).stderr
    assert piped(command, data, PYTHONIOENCODING=encoding).stdout.decode(encoding).strip() == "Größe"


@windows_only
def test_a_reader_that_has_gone_ends_the_command_quietly():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", ECHO, "run", "model", "-"], **pipes) as process:
        process.stdout.close()
        process.stdin.write(b"Hi")
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
