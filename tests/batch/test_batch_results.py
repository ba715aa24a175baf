"""What stays, moves or goes stale from one run to the next, and the tables that are made from the rows."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import DATA
from helpers.batch_kit import QUESTIONS, read_rows, replying, text_in

import strata
from strata.batch import Document, Files, Question, results, run

OUT = Path("run.jsonl")


@pytest.fixture(scope="module")
def model():
    with replying(lambda material, _: text_in(material)) as model:
        yield model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for name in ("tea", "jam"):
        Path(f"in/{name}.txt").write_text(name)


def answers(stale=False):
    return sorted(row["answer"] or "error" for row in read_rows(OUT) if row["stale"] == stale)


def exported():
    with open("run.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_an_answer_outlives_a_failure_to_read_its_unchanged_file(model):
    Path("in/rows.csv").write_text("text\npie\n")
    run(model, "in", {"q": "Q"}, out=OUT)
    assert run(model, Files("in", encoding="utf-32"), {"q": "Q"}, out=OUT).kept == 2
    assert answers() == ["error", "jam", "pie", "tea"]
    run(model, Files("in", encoding="utf-32"), {"q": "Q"}, out=OUT, seed=1)
    assert answers(stale=True) == ["jam", "tea"]
    assert run(model, "in", {"q": "Q"}, out=OUT).kept == 3
    assert (answers(), answers(stale=True)) == (["jam", "pie", "tea"], [])
    Path("in/tea.txt").write_text("")
    run(model, "in", {"q": "Q"}, out=OUT)
    assert (answers(), answers(stale=True)) == (["error", "jam", "pie"], [])


def test_nothing_is_redone_or_doubled_under_another_name(model):
    Path("in/rows.csv").write_text("text\npie\n")
    run(model, "in", {"q": "Q", "other": "R"}, out=OUT)
    assert run(model, Path("in").absolute(), {"q": "Q"}, out=OUT).kept == 3
    Path("in").rename("moved")
    Path("moved/rows.csv").write_text("text\nale\npie\n")
    summary = run(model, "moved", {"q": "Q"}, out=OUT)
    assert (summary.kept, summary.answered, len(read_rows(OUT))) == (3, 1, 7)
    assert {Path(row["source"]).parent.name for row in read_rows(OUT) if not row["stale"]} == {"moved"}
    assert answers(stale=True) == []


def test_two_tables_with_the_same_ids_both_keep_their_rows(model):
    pandas = pytest.importorskip("pandas")
    for month in ("jan", "feb"):
        Path(f"{month}.csv").write_text(f"id,text\n1,{month} 1\n2,{month} 2\n")
        run(model, f"{month}.csv", "Q", out=OUT)
    for month in ("mar", "apr"):
        run(model, pandas.DataFrame({"text": [f"{month} 1", f"{month} 2"]}), "Q", out=OUT)
    assert len(answers()) == len(results(OUT)) == 8
    run(model, pandas.DataFrame({"text": ["apr 1", "edited"]}), "Q", out=OUT)
    assert answers(stale=True) == ["apr 2"]


def test_rows_of_an_edited_question_or_a_removed_document_are_stale(model):
    def interrupt(row):
        raise KeyboardInterrupt

    run(model, "in", {"q": "Who?"}, out="run.csv")
    with pytest.raises(KeyboardInterrupt):
        run(model, "in", {"q": "Why?"}, out="run.csv", on_row=interrupt, concurrency=1)
    assert sorted((row["stale"], row["question_text"]) for row in read_rows(OUT)) == [
        (False, "Why?"),
        (True, "Who?"),
    ]
    assert [row["question_text"] for row in exported()] == ["Why?"]
    run(model, "in", {"q": "Why?"}, out="run.csv")
    Path("in/jam.txt").unlink()
    run(model, "in", {"q": "Why?"}, out="run.csv")
    assert (answers(stale=True), [row["answer"] for row in exported()]) == (["jam"], ["tea"])


def test_documents_in_memory_go_stale_only_when_their_own_list_comes_again(model):
    for texts in ("ab", "cd", "c"):
        run(model, [Document(text, text) for text in texts], "Q", out=OUT)
    assert (answers(), answers(stale=True)) == (["a", "b", "c"], ["d"])


@pytest.mark.parametrize("layout", ["long", "wide"])
def test_a_table_that_was_edited_is_not_overwritten(model, layout):
    def edit(_=None):
        Path("run.csv").write_bytes(Path("run.csv").read_bytes().replace(b"\r\n", b",note\r\n"))

    run(model, "in", "Q", out="run.csv", layout=layout)
    with pytest.raises(ValueError, match="has been edited"):
        run(model, "in", "R", out="run.csv", layout=layout, on_row=edit)
    with pytest.raises(ValueError, match="has been edited"):
        run(model, "in", "R", out="run.csv", layout=layout)
    Path("run.csv").rename("notes.csv")
    assert run(model, "in", "R", out="run.csv", layout=layout).kept == 2
    assert "note" in Path("notes.csv").read_text()


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_the_wide_table(model, suffix):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("xlsxwriter")
    fee = {"amount": 5, "payer": {"name": "=1+1"}}
    rows = [{"id": "a", "text": json.dumps(fee), "fee.amount": 1}, {"id": "b", "text": ""}]
    Path("a.json").write_text(json.dumps(rows))
    run(
        model,
        "a.json",
        {"fee": Question("Fee?", schema={"type": "object"})},
        out=f"run.{suffix}",
        layout="wide",
    )
    table = getattr(pandas, f"read_{suffix}".replace("xlsx", "excel"))(f"run.{suffix}")
    names = ["document", "source", "fee.amount (input)", "fee.amount", "fee.payer.name", "fee:error"]
    assert list(table.columns) == list(results(f"run.{suffix}").columns) == names
    assert list(table.iloc[0])[2:5] == [1, 5, "'=1+1" if suffix == "csv" else "=1+1"]
    assert table["fee:error"][1] == "the document is empty"


def test_a_format_that_cannot_be_written_is_refused(model):
    with pytest.raises(ValueError, match=r"cannot write \.xls:"):
        run(model, "in", "Q", out="run.xls")


@pytest.mark.parametrize("name", ["contracts", "renamed"])
def test_a_job_of_version_1_opens_whole_and_resumes(mini_path, name):
    pytest.importorskip("pandas")
    shutil.copytree(DATA / "batch", ".", dirs_exist_ok=True)
    Path("contracts").rename(name)
    before = read_rows(Path("version-1.jsonl"))
    assert len(results("version-1.csv", layout="long")) == len(before) == 10
    with strata.Model(mini_path, threads=1) as model:
        summary = run(model, [name, Document("note", "x = 1")], QUESTIONS, out="version-1.csv", think=False)
    assert (summary.kept, summary.failed, summary.read_tokens) == (8, 2, 0)
    after = read_rows(Path("version-1.jsonl"))
    for field in ("answer", "error", "probabilities", "usage"):
        assert [row[field] for row in after] == [row[field] for row in before]
    assert {row["question_text"] for row in after} == {"Is it code?", "Name it."}
