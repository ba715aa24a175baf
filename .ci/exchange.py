"""exchange.py write|read FOLDER: writes files of each kind, or goes on from those of the other system."""

import json
import os
import sys
from pathlib import Path

import strata
from strata.batch import Question, run
from strata.quant import convert

DATA = Path(__file__).resolve().parents[1] / "tests/data"
MINI = DATA / "flash-next-mini/flash-next-mini-Q8_0.gguf"
OPTIONS = {"temperature": 0, "max_tokens": 8}
QUESTIONS = {"kind": Question("Is it code?", choices=["yes", "no"])}
PROMPT = "def größe(x):\n    return x + 1\n" * 30  # long enough for the cache's folder


def write() -> None:
    sys.path.append(str(DATA.parent))
    from data.convert import tiny

    convert(tiny.save(Path("tiny"), *tiny.load("llama")), "tiny.gguf")
    Path("in").mkdir()
    Path("in/契約.txt").write_text("Anna rents a flat.\nBen lets it.", "utf-8")
    with strata.Model(MINI, device="cpu", cache_dir="cache") as model:
        session = model.session(system="Größe 契約", **OPTIONS)
        session.chat("Hi")
        session.save("chat.strata")
        replies = [session.chat("More").tokens, model.generate(PROMPT, **OPTIONS).tokens]
        assert run(model, "in", QUESTIONS, out="rows.csv").answered == 1
    Path("replies.json").write_text(json.dumps(replies))


def read() -> None:
    converted = Path("tiny.gguf").read_bytes()
    assert convert("tiny", "again.gguf").read_bytes() == converted
    with strata.Model(MINI, device="cpu", cache_dir="cache") as model:
        replies = [model.load_session("chat.strata").chat("More"), model.generate(PROMPT, **OPTIONS)]
        assert [reply.tokens for reply in replies] == json.loads(Path("replies.json").read_text())
        assert all(reply.usage.cached_tokens for reply in replies)
        summary = run(model, "in", QUESTIONS, out="rows.csv")
        assert (summary.kept, summary.answered) == (1, 0), summary
    assert len(Path("rows.jsonl").read_bytes().splitlines()) == 1
    print(f"On {sys.platform}, the other system's model, session, prefixes and job all go on.")


if __name__ == "__main__":
    os.makedirs(sys.argv[2], exist_ok=True)
    os.chdir(sys.argv[2])
    {"write": write, "read": read}[sys.argv[1]]()
