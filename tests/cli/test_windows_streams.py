"""The command line in pipes, whose code page on Windows is not UTF-8."""

import subprocess
import sys

import pytest
from helpers.systems import windows_only

pytestmark = windows_only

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


@pytest.mark.parametrize(
    ("command", "encoding", "text"),
    [
        ("run", "utf-8", WORLDLY),
        ("run", "utf-16", WORLDLY),
        ("run", "mbcs", "Größe é"),
        ("chat", "utf-8-sig", WORLDLY),
    ],
)
def test_any_text_is_read_and_utf_8_is_written(command, encoding, text):
    arguments = [sys.executable, "-c", ECHO, command, "model", *["-"] * (command == "run")]
    done = subprocess.run(arguments, input=text.encode(encoding), capture_output=True, check=True)
    assert done.stdout.decode().strip() == text


def test_a_reader_that_has_gone_ends_the_command_quietly():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", ECHO, "run", "model", "-"], **pipes) as process:
        process.stdout.close()
        process.stdin.write(b"Hi")
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
