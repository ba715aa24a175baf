"""Batch jobs: their rows, reading each document once, splitting, dry runs and the command."""

import csv
import json
import logging
import re
import threading
from dataclasses import dataclass

import pytest
from helpers.batch_kit import QUESTIONS, documents, pairs, read_rows, replying, text_in

import strata
from strata._cli import main
from strata.batch import Document, Question, dry_run, run
from strata.testing import scripted_model


@pytest.fixture(scope="module")
def model(mini_path):
    with strata.Model(mini_path, threads=1, context=1024) as model:
        yield model


@pytest.fixture
def out(tmp_path):
    return tmp_path / "rows.jsonl"


@dataclass
class Total:
    euros: int


def test_each_question_about_each_document_gets_a_row(out):
    def reply(material, question):
        return (
            f'{{"euros": {len(text_in(material))}}}' if "JSON" in question else f" On {text_in(material)}\n"
        )

    seen = []
    questions = {"topic": "What is it about?", "total": Question("The total?", schema=Total)}
    with replying(reply) as model:
        some = [Document("a", "tea"), Document("b", "coffee")]
        summary = run(model, some, questions, out=out, system="Be brief.", on_row=seen.append)
    rows = read_rows(out)
    assert [(row["document"], row["question"], row["answer"]) for row in rows] == [
        ("a", "topic", "On tea"),
        ("a", "total", {"euros": 3}),
        ("b", "topic", "On coffee"),
        ("b", "total", {"euros": 6}),
    ]
    assert sorted(seen, key=lambda row: row["document"]) == rows
    assert {(row["error"], row["finish_reason"]) for row in rows} == {(None, "stop")}
    assert all(row["timings"]["prompt_seconds"] > 0 for row in rows)
    assert (summary.documents, summary.answered, summary.failed, summary.kept) == (2, 4, 0, 0)
    assert summary.completion_tokens == sum(row["usage"]["completion_tokens"] for row in rows) > 0
    assert {request.messages[0]["content"] for request in model.requests} == {"Be brief."}


def test_a_choice_has_the_probabilities_that_a_session_gives(model, out):
    run(model, Document("a", "import os"), {"q": Question("Code?", choices=["yes", "no"])}, out=out)
    expected = model.session().choose("<document>\nimport os\n</document>\n\nQuestion: Code?", ["yes", "no"])
    (row,) = read_rows(out)
    assert row["probabilities"] == pytest.approx(expected, abs=0.02)
    assert row["answer"] == max(expected, key=expected.get)


@pytest.mark.parametrize("name", ["mini_path", "smollm_path"])
def test_a_document_is_read_once_and_then_let_go(request, name, out):
    some = documents(2, lines=40)
    with strata.Model(request.getfixturevalue(name), threads=1) as model:
        summary = run(model, some, QUESTIONS, out=out, think=False, max_tokens=24)
        stats = model.stats
        assert summary.read_tokens == stats.prompt_tokens - stats.cached_tokens
        shortest = min(len(model.tokenize(document.text)) for document in some)
        assert 2 * shortest < summary.read_tokens < 4 * shortest
        held = stats.state_bytes
        run(model, documents(3, lines=40), QUESTIONS, out=out, think=False, max_tokens=24)
        assert model.stats.state_bytes <= max(held, model._runtime.engine.bytes_for(shortest) * 2)


def test_a_later_job_finds_the_documents_in_the_cache_folder(mini_path, tmp_path, out):
    some = documents(2, lines=40)
    summaries = []
    for name in QUESTIONS:
        with strata.Model(mini_path, threads=1, cache_dir=tmp_path / "cache") as model:
            summaries.append(run(model, some, {name: QUESTIONS[name]}, out=out, think=False, max_tokens=24))
    assert summaries[1].read_tokens < summaries[0].read_tokens / 3


def test_the_questions_decode_together(out):
    crowd = []

    def reply(material, question):
        crowd.append(model.stats.running)
        return "word " * 200

    with replying(reply) as model:
        run(model, Document("a", "tea"), list("ABCDE"), out=out, decoder=None)
    assert max(crowd) == 5


def test_documents_are_taken_only_as_they_are_needed(out):
    taken = []
    ahead = []

    def stream():
        for document in documents(20, lines=1):
            taken.append(document)
            yield document

    with replying(lambda *_: "ok") as model:
        run(
            model,
            stream(),
            "Q",
            out=out,
            concurrency=2,
            on_row=lambda _: ahead.append(len(taken) - len(ahead)),
        )
    assert len(ahead) == 20
    assert max(ahead) <= 3


def test_a_failure_is_a_row_and_the_job_goes_on(out):
    texts = {"empty": " \n", "half": "\ud800", "long": "x" * 600, "wordy": "y" * 99, "mute": "-", "fine": "z"}
    some = [*(Document(*each) for each in texts.items()), Document("fine", "z"), Document("fine", "other")]
    with replying(lambda material, _: text_in(material).strip("-"), context=512) as model:
        summary = run(model, some, "Q", out=out, max_tokens=20)
    rows = {row["document"]: row for row in read_rows(out)}
    assert rows.pop("fine")["answer"] == "z"
    reasons = ["is empty", "surrogate", "has 624 tokens", "by max_tokens", "answer is empty", "has the id"]
    assert [reason in row["error"] for reason, row in zip(reasons, rows.values(), strict=True)] == [True] * 6
    assert [row["finish_reason"] for row in rows.values()] == ["error"] * 3 + ["length"] + ["error"] * 2
    assert {row["answer"] for row in rows.values()} == {None}
    assert (summary.answered, summary.failed) == (1, 6)


def test_an_interruption_stops_the_work_and_keeps_the_rows(model, out):
    def interrupt(row):
        raise KeyboardInterrupt

    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        run(model, documents(9), QUESTIONS, out=out, on_row=interrupt, think=False)
    assert set(threading.enumerate()) <= threads
    assert len(read_rows(out)) == 2
    assert run(model, documents(3), QUESTIONS, out=out, think=False).kept == 2


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"documents": "no such file.txt"}, FileNotFoundError, "no files at"),
        ({"documents": "This is the text of a contract"}, FileNotFoundError, r"Document\(id, text\)"),
        ({"documents": {"a": "text"}}, TypeError, "paths or Documents"),
        ({"documents": [("a", "text")]}, TypeError, "each of documents"),
        ({"questions": {}}, ValueError, "no questions"),
        ({"questions": ["A", "A"]}, ValueError, "same text"),
        ({"questions": {"a": 1}}, TypeError, "string or a Question"),
        ({"questions": "why " * 2000}, ValueError, "no room"),
        (
            {"questions": Question("A", schema={"type": "array", "uniqueItems": True})},
            strata.SchemaError,
            "uniq",
        ),
        ({"overflow": "cut"}, ValueError, "overflow must"),
        ({"schema": Total}, TypeError, "give it to a Question"),
        ({"temprature": 1}, TypeError, "did you mean"),
        ({"concurrency": 0}, ValueError, "concurrency"),
        ({"model": "a.gguf"}, TypeError, "Model or a Cluster"),
    ],
)
def test_a_mistake_is_refused_before_any_work(model, out, change, kind, message):
    before = model.stats.prompt_tokens
    with pytest.raises(kind, match=message):
        run(**{"model": model, "documents": documents(1), "questions": "Q", "out": out, **change})
    assert model.stats.prompt_tokens == before


@pytest.mark.parametrize(
    "fields",
    [{"choices": "yes"}, {"choices": ["a"]}, {"choices": ["a", "b"], "schema": Total}, {"schema": "x"}],
)
def test_a_question_checks_itself(fields):
    with pytest.raises((TypeError, ValueError), match=r"choices|schema"):
        Question("Q", **fields)


def add_up(material, question):
    """Counts the stars of a part, or sums the counts of parts."""
    if "<answers>" in material:
        total = {"euros": sum(map(int, re.findall(r'^Part.*: \{"euros": (\d+)', material, re.MULTILINE)))}
    else:
        total = {"euros": text_in(material).count("*")}
    return json.dumps({"answer": total} if '"answer"' in question else total)


@pytest.mark.parametrize(
    ("piece", "repeats", "end", "merges"),
    [
        ("A star * here. And\nmore.\n\n", 60, "\n\n", 1),
        ("A star * here. And more.\r\n\r\n", 60, "\r\n\r\n", 1),
        ("A star * here. ", 100, ". ", 1),
        ("星*", 400, "", 1),
        ("A star * here. And more.\n\n", 900, "\n\n", None),
    ],
)
def test_a_long_document_is_split_and_nothing_is_left_out(out, piece, repeats, end, merges):
    text = piece * repeats
    questions = {"stars": Question("Stars?", schema=Total)}
    with replying(add_up, context=1024) as model:
        assert run(model, Document("a", text), questions, out=out).failed == 1
        run(model, Document("a", text), questions, out=out, overflow="split")
    (row,) = read_rows(out)
    assert row["answer"] == {"euros": repeats}
    parts = [text[part["start"] : part["end"]] for part in row["parts"]]
    assert "".join(parts) == text
    assert all(part.endswith(end) for part in parts)
    assert [part["answer"]["euros"] for part in row["parts"]] == [part.count("*") for part in parts]
    calls = len(model.requests) - len(parts)
    assert calls == merges if merges else calls > 1


def test_a_part_that_fails_fails_its_row(out):
    with replying(lambda material, _: "long " * 9 if "!" in material else "ok", context=1024) as model:
        text = "word\n\n" * 150 + "!\n\n" + "word\n\n" * 300
        run(model, Document("a", text), "Q", out=out, overflow="split", max_tokens=9)
    (row,) = read_rows(out)
    assert (row["answer"], row["finish_reason"]) == (None, "length")
    assert row["error"].startswith("part 2 of ")


def test_a_real_model_splits_for_choices_and_schemas(model, out):
    assert not run(model, documents(1, lines=90), QUESTIONS, out=out, overflow="split", think=False).failed
    kind, name = read_rows(out)
    assert sum(kind["probabilities"].values()) == pytest.approx(1)
    assert len(kind["parts"]) == len(name["parts"]) > 1


def test_a_dry_run_foretells_what_will_not_fit(out):
    some = [Document(str(size), "x" * size) for size in range(0, 500, 25)]
    with replying(lambda *_: "ok", context=512) as model:
        estimate = dry_run(model, some, ["Q", "A longer one"])
        assert model.stats.prompt_tokens == 0
        run(model, some, ["Q", "A longer one"], out=out)
    assert (estimate.documents, list(estimate.unreadable)) == (20, ["0"])
    assert {"0", *estimate.too_long} == {row["document"] for row in read_rows(out) if row["error"]}
    assert 0 < len(estimate.too_long) < 19


def test_no_cell_of_a_csv_can_become_a_formula(tmp_path):
    attacks = ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t=1", "a;=1+1", "a\n=1+1", '"=1', "＝1"]
    out = tmp_path / "rows.csv"
    with replying(
        lambda material, question: '{"answer": -5}' if "JSON" in question else text_in(material)
    ) as model:
        questions = {"=q": "Q", "n": Question("N", schema=int)}
        run(model, [Document(text, text) for text in [*attacks, "plain, é"]], questions, out=out)
    for delimiter in ",;\t":
        with out.open(encoding="utf-8-sig", newline="") as file:
            cells = {cell.strip() for row in csv.reader(file, delimiter=delimiter) for cell in row}
        assert {cell for cell in cells if cell.startswith(tuple("=+-@＝"))} <= {"-5"}
    with out.open(encoding="utf-8-sig", newline="") as file:
        assert [row["answer"] for row in csv.DictReader(file)][-2:] == ["plain, é", "-5"]
    assert read_rows(tmp_path / "rows.jsonl")[0]["answer"] == "=1+1"


def test_the_library_draws_a_bar_only_when_asked(out, capfd):
    with scripted_model(["ok"] * 3) as model:
        run(model, documents(1), "Q", out=out)
        assert capfd.readouterr() == ("", "")
        run(model, documents(3), "Q", out=out, progress=True)
    bar = capfd.readouterr().err
    assert all(piece in bar for piece in ("3/3", "<00:00", "tokens/s"))


def test_the_command(mini_path, tmp_path, monkeypatch, capsys):
    def command(*arguments):
        common = ["--threads", "1", "--context", "512", "--no-think", "--questions", "questions.json"]
        return main(["batch", str(mini_path), "in", *common, *arguments]), *capsys.readouterr()

    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.chdir(tmp_path)
    questions = {"kind": {"text": "Code?", "choices": ["yes", "no"]}}
    (tmp_path / "questions.json").write_text(json.dumps(questions), "utf-16")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text("import os")
    (tmp_path / "in/b.txt").write_text("import os\n\n" * 200)

    status, printed, _ = command("--dry-run")
    assert status == 3
    assert "in/a.txt: read as ascii" in printed
    assert re.findall("(.*): will not fit", printed) == ["in/b.txt"]
    status, printed, complaint = command("--out", "in/rows.jsonl")
    assert (status, "1 rows answered, 1 failed" in printed, "tokens/s" in complaint) == (3, True, True)
    status, printed, complaint = command("--out", "in/rows.jsonl", "--overflow", "split", "--quiet")
    assert (status, "0 failed, 1 kept" in printed, complaint) == (0, True, "")
    assert pairs(read_rows(tmp_path / "in/rows.jsonl")) == [("in/a.txt", "kind"), ("in/b.txt", "kind")]
    assert command("--out", "x.jsonl", "-q", "kind=Again?") == (
        1,
        "",
        "strata: the name 'kind' is used twice\n",
    )
    assert command()[0] == 1
