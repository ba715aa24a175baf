"""agents.py [NAME...]: drives real coding agents, set up as docs/clients.md says, against a scripted model.

In its first turn the model makes a faulty call, which must not run, and then a sound one, which reads a file.
The second turn must find the first in the prefix cache.
"""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loopback import serving

from strata.testing import ScriptedReply, scripted_model

FIRST = "What does note.txt say?"
SECOND = "Thank you for that."
NOTE = "the heron left at dawn"
DECOY = "a faulty call was run"
PADDING = "Read the note, so as to tell the user what it says. " * 3  # long enough to be streamed
Call = tuple[str, dict[str, Any]]


@dataclass
class Agent:
    first: list[str]
    second: list[str]
    sound: Call | None = None
    faulty: Call | None = None
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # under its home


def claude(origin: str) -> Agent:
    return Agent(
        ["claude", "-p", FIRST],
        ["claude", "--continue", "-p", SECOND],
        sound=("Bash", {"command": "cat note.txt", "description": PADDING}),
        faulty=("Bash", {"command": "cat decoy.txt", "description": PADDING, "timeout": "soon"}),
        environment={
            "ANTHROPIC_BASE_URL": origin,
            "ANTHROPIC_AUTH_TOKEN": "unused",
            "CLAUDE_CODE_AUTO_COMPACT_WINDOW": "131072",
        },
    )


def codex(origin: str, model_line: str = "") -> Agent:
    """Its default model has one custom tool, which runs JavaScript."""
    config = f"""{model_line}
model_provider = "strata"
[model_providers.strata]
name = "strata"
base_url = "{origin}/v1"
"""
    script = 'text((await tools.exec_command({cmd: "cat %s"})).output)'
    return Agent(
        ["codex", "exec", FIRST],
        ["codex", "exec", "resume", "--last", SECOND],
        sound=("functions.exec", {"input": script % "note.txt"}),
        faulty=("functions.exec", {"input": script % "decoy.txt", "timeout": "soon"}),
        files={".codex/config.toml": config},
    )


def codex_with_a_named_model(origin: str) -> Agent:
    agent = codex(origin, 'model = "strata"\nmodel_context_window = 131072')
    agent.sound = ("exec_command", {"cmd": f"cat note.txt # {PADDING}"})
    agent.faulty = ("exec_command", {"cmd": f"cat decoy.txt # {PADDING}", "yield_time_ms": "soon"})
    return agent


def opencode(origin: str) -> Agent:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{origin}/v1"},
        "models": {"local": {"limit": {"context": 131072, "output": 32768}}},
    }
    return Agent(
        ["opencode", "run", FIRST],
        ["opencode", "run", "--continue", SECOND],
        sound=("bash", {"command": f"cat note.txt # {PADDING}"}),
        faulty=("bash", {"command": f"cat decoy.txt # {PADDING}", "timeout": "soon"}),
        files={
            ".config/opencode/opencode.json": json.dumps(
                {"model": "strata/local", "provider": {"strata": provider}}
            )
        },
    )


def aider(origin: str) -> Agent:
    """It offers no tools: it sends the files, and applies the edits in the answer."""
    command = ["aider", "--model", "openai/strata", "--yes-always", "--no-show-model-warnings", "note.txt"]
    return Agent(
        [*command, "--message", FIRST],
        [*command, "--restore-chat-history", "--message", SECOND],
        environment={"OPENAI_API_BASE": f"{origin}/v1", "OPENAI_API_KEY": "unused"},
    )


AGENTS = {each.__name__: each for each in (claude, codex, codex_with_a_named_model, opencode, aider)}


class Trial(logging.Handler):
    """It reads the counts of tokens from the access log."""

    def __init__(self, set_up: Callable[[str], Agent]) -> None:
        super().__init__()
        self.set_up = set_up
        self.model = scripted_model(self.replies())
        self.counts: list[tuple[int, int]] = []  # of each prompt: all, and cached

    def emit(self, record: logging.LogRecord) -> None:
        print("  ", record.getMessage())
        if found := re.search(r"prompt (\d+) tokens \((\d+) cached\)", record.getMessage()):
            self.counts.append((int(found[1]), int(found[2])))

    def replies(self) -> Iterator[ScriptedReply]:
        faults_left = 2  # a client may ask again after the first, and so never show it to the model
        while True:
            request = self.model.requests[-1]
            if SECOND in request.prompt:
                yield ScriptedReply("You are welcome.")
            elif self.agent.sound is None:
                yield ScriptedReply(f"note.txt\n```\n{NOTE}, and came back\n```\n")
            elif NOTE in request.prompt or not request.tools:  # the second is for a title or the like
                yield ScriptedReply("It tells of a heron.")
            elif faults_left and self.agent.faulty:
                faults_left -= 1
                yield ScriptedReply(tool_calls=[self.agent.faulty])
            else:
                yield ScriptedReply(
                    "I will look.", reasoning="I need the file.", tool_calls=[self.agent.sound]
                )

    def turn(self, command: list[str], home: Path) -> tuple[int, int]:
        """The counts for its longest prompt."""
        self.counts = []
        environment = {"PATH": os.environ["PATH"], "HOME": str(home)} | self.agent.environment
        result = subprocess.run(
            command,
            cwd=home / "project",
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert self.counts, result.stdout + result.stderr
        return max(self.counts)

    def run(self) -> None:
        with self.model, serving(self.model) as origin, tempfile.TemporaryDirectory() as folder:
            self.agent = self.set_up(origin)
            home = Path(folder)
            for name, text in (
                {"project/note.txt": NOTE, "project/decoy.txt": DECOY} | self.agent.files
            ).items():
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                (home / name).write_text(text + "\n")
            subprocess.run(["git", "init", "-q", home / "project"], check=True)
            first, _ = self.turn(self.agent.first, home)
            if self.agent.sound is None:
                assert "came back" in (home / "project/note.txt").read_text(), "the edit was not applied"
                # The files follow the history, so only what comes before that can be reused.
                first = len(self.model.requests[0].messages[0]["content"])
            _, cached = self.turn(self.agent.second, home)
        prompts = [request.prompt for request in self.model.requests]
        assert any(NOTE in prompt for prompt in prompts), "the file never reached the model"
        assert not any(DECOY in prompt for prompt in prompts), DECOY
        assert cached >= first, f"the second turn reused {cached} of {first} tokens"
        print(f"   the second turn reused {cached} tokens")


if __name__ == "__main__":
    logger = logging.getLogger("strata")
    logger.setLevel(logging.INFO)
    for name in sys.argv[1:] or AGENTS:
        print(name, flush=True)
        trial = Trial(AGENTS[name])
        logger.addHandler(trial)
        trial.run()
        logger.removeHandler(trial)
