"""Every example in the README and the docs runs, with a small model in place of those that it names."""

import re
import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from data.convert import tiny

import strata
from strata._cli import main, serve
from strata._conversation.turn import Turn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STAND_INS = {
    r'convert\("[^"]*"': 'convert("checkpoint"',
    r"unsloth/[\w.:-]+": "mtp-model.gguf",
    r"(ibm-granite|org|ISTA-DASLab)/[\w.:-]+": "model.gguf",
    r'workers=8, actor_options=\{"num_gpus": 1\}, context=32768': "workers=1, context=1024",
    r"--port \d+": "--port 0",
}


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    for pattern, stand_in in STAND_INS.items():
        found = [re.sub(pattern, stand_in, block) for block in found]
    return found


def is_for_a_gpu(example):
    return re.search(r"\b(cuda|hip)\b", example)


@pytest.fixture
def folder(tmp_path, mini_path, monkeypatch):
    """The files that examples name. Replies are seeded and cut short, since this model may not end them."""
    (tmp_path / "model.gguf").symlink_to(mini_path)
    (tmp_path / "mtp-model.gguf").symlink_to(mini_path.with_name(f"mtp-{mini_path.name}"))
    tiny.save(tmp_path / "checkpoint", *tiny.load("llama"))
    (tmp_path / "contracts").mkdir()
    (tmp_path / "contracts/a.txt").write_text("Anna rents a flat from Ben for 900 EUR, until May.")
    (tmp_path / "questions.json").write_text(blocks(ROOT / "docs/batch.md", "json")[0])
    monkeypatch.chdir(tmp_path)
    opener, begin = strata.Model.__init__, Turn.__init__

    def open_small(self, source, **options):
        opener(self, source, **options | {"context": 16384, "threads": 1})

    def begin_short(self, runtime, request, deadline):
        request.options.update(max_tokens=request.options.get("max_tokens") or 400, seed=0)
        begin(self, runtime, request, deadline)

    monkeypatch.setattr(strata.Model, "__init__", open_small)
    monkeypatch.setattr(Turn, "__init__", begin_short)


@dataclass
class Answer:
    good: bool


def search(query: str) -> str:
    """Searches."""
    return "Nothing."


def square(x: int) -> int:
    """Squares."""
    return x * x


def run_python(page, *, cluster=False):
    """A page's examples share their names, and may assume these."""
    names = {"__name__": "__main__", "strata": strata, "Literal": Literal, "weights": np.ones((2, 256), "f")}
    names |= {"search": search, "square": square, "Hotel": Answer, "Invoice": Answer}
    names["messages"] = [{"role": "user", "content": "Hi"}]
    with strata.Model("model.gguf") as model:
        for example in blocks(page, "python"):
            if not is_for_a_gpu(example) and (cluster or "Cluster(" not in example):
                names |= {"model": model, "session": model.session(max_tokens=16)}
                exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python(page, folder):
    """test_batch_ray.py, which has a cluster, runs the example that needs one."""
    pytest.importorskip("openai")
    run_python(page)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_shell(page, folder, monkeypatch):
    """strata's commands run. .ci runs pip and pytest, so of the others only what they name is checked."""
    if "strata serve" in page.read_text():
        pytest.importorskip("starlette"), pytest.importorskip("uvicorn")
    monkeypatch.setattr(serve, "run", lambda model, *_: model.chat("Hi", max_tokens=1))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for example in blocks(page, "sh"):
        for command in re.split(r"\n|&&", example.replace("\\\n", "")):
            words = shlex.split(command, comments=True)
            if words[:1] == ["strata"] and not is_for_a_gpu(command):
                # A batch job ends with 3 if an answer was cut off.
                assert main(words[1:]) in ((0, 3) if words[1] == "batch" else (0,)), command
            for named in re.findall(r"\.\[([\w,]+)\]", command):
                assert set(named.split(",")) <= extras.keys(), command
            for script in re.findall(r"(?:benchmarks|tests|examples|\.ci)/[\w./-]+", command):
                assert (ROOT / script).exists(), command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
