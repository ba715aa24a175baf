"""Runs the examples of a page of the docs."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from data.convert import tiny
from data.pictures import scenes

import strata
from helpers import ROOT
from helpers.hub import from_hub
from helpers.systems import link_or_copy
from strata._conversation.turn import Turn

SUBSTITUTES = {
    r'convert\("[^"]*"': 'convert("checkpoint"',
    r"(?m)^strata rm .*": "",
    r"unsloth/[\w.:-]+": "mtp-model.gguf",
    r"(ibm-granite|org|ISTA-DASLab)/[\w.:-]+": "model.gguf",
    r'workers=8, actor_options=\{"num_gpus": 1\}, context=32768': "workers=1, context=1024",
    r"HuggingFaceTB/SmolVLM[\w-]+": "seeing",
    r"--port \d+": "--port 0",
}


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    for pattern, substitute in SUBSTITUTES.items():
        found = [re.sub(pattern, substitute, block) for block in found]
    return found


def is_for_a_gpu(example):
    return re.search(r"\b(cuda|hip)\b", example)


def prepare_folder(tmp_path, mini_path, monkeypatch):
    """The files that examples name. Replies are seeded and cut short, since this model may not end them."""
    link_or_copy(tmp_path / "model.gguf", mini_path)
    link_or_copy(tmp_path / "mtp-model.gguf", mini_path.with_name(f"mtp-{mini_path.name}"))
    tiny.save(tmp_path / "checkpoint", *tiny.load("llama"))
    (tmp_path / "contracts").mkdir()
    (tmp_path / "contracts/a.txt").write_text("Anna rents a flat from Ben for 900 EUR, until May.")
    (tmp_path / "questions.json").write_text(blocks(ROOT / "docs/batch.md", "json")[0])
    monkeypatch.chdir(tmp_path)
    opener = strata.Model.__init__
    begin = Turn.__init__

    def open_small(self, source, **options):
        opener(
            self, source, **options | {"threads": 1} | ({} if "MiniLM" in str(source) else {"context": 16384})
        )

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
    if page.name == "pictures.md":
        scenes.save(Path("seeing"), "qwen35")
        scenes.static(64, 64).save("receipt.png")
    for name in re.findall(r'Model\("([\w/-]+MiniLM[\w-]+)"', page.read_text()):
        from_hub(name)
    with strata.Model("model.gguf") as model:
        for example in blocks(page, "python"):
            if not is_for_a_gpu(example) and (cluster or "Cluster(" not in example):
                names |= {"model": model, "session": model.session(max_tokens=16)}
                exec(compile(example, page.name, "exec"), names)
