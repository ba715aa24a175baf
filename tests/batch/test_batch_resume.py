"""A batch job that is run again: after a change, a kill or a full disk, or while it is still running."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import TESTS
from helpers.batch_kit import QUESTIONS, documents, pairs, read_rows, replying, text_in
from helpers.systems import WINDOWS, disk_full_after, symlink

import strata
from strata.batch import Document, Question, run


@pytest.fixture(scope="module")
def model():
    with replying(lambda material, question: f"{question} é {text_in(material)[:9]}") as model:
        yield model


@pytest.fixture
def out(tmp_path):
    return tmp_path / "rows.jsonl"


def test_only_what_changed_is_redone(model, out):
    def redone(some, questions, **options):
        rows = []
        run(
            model,
            [Document(*each) for each in some.items()],
            questions,
            out=out,
            on_row=rows.append,
            **options,
        )
        assert len(set(pairs(read_rows(out)))) == len(read_rows(out))
        return " ".join(sorted(map("".join, pairs(rows))))

    some = {"a": "tea", "b": "jam", "c": ""}
    questions = {"1": "Who?", "2": "Why?"}
    assert redone(some, questions) == "a1 a2 b1 b2 c1 c2"
    assert redone(some, questions) == "c1 c2"
    assert redone(some := some | {"c": "pie"}, questions) == "c1 c2"
    written = out.stat().st_mtime_ns
    assert redone(some, questions, timeout=99, decoder=None, concurrency=1, overflow="split") == ""
    assert out.stat().st_mtime_ns == written
    assert redone(some := some | {"a": "ale"}, questions) == "a1 a2"
    assert redone(some, questions := questions | {"2": "How?", "3": "When?"}) == "a2 a3 b2 b3 c2 c3"
    assert [row["answer"] for row in read_rows(out)][:3] == ["Who? é ale", "How? é ale", "When? é ale"]
    assert redone({"b": "jam"}, {"1": "Who?"}, seed=1) == "b1"
    assert redone({"b": "jam"}, {"1": "Who?"}, seed=1, system="Be brief.") == "b1"
    assert len(read_rows(out)) == 9


def test_a_model_is_known_by_its_content(mini_path, model, tmp_path, out):
    def kept(path, questions=QUESTIONS, **arguments):
        with strata.Model(path, threads=1, **arguments) as model:
            return run(model, documents(1), questions, out=out, think=False).kept

    assert kept(mini_path) == 0
    assert kept(shutil.copy(mini_path, tmp_path / "copy.gguf"), context=900, mtp=None) == 2
    assert kept(mini_path, QUESTIONS | {"name": Question("Name it.", schema=bool)}) == 1
    assert kept(mini_path, kv="f16") == 0


def test_rows_of_a_file_that_was_unreadable_go_once_it_is_mended(model, tmp_path, out):
    table = tmp_path / "in.csv"
    table.write_text("id,body\na,tea\n")
    assert run(model, table, "Q", out=out).failed == 1
    table.write_text("id,text\na,tea\n")
    run(model, table, "Q", out=out)
    assert pairs(read_rows(out)) == [("a", "Q")]


def test_a_file_cut_at_any_point_is_completed(model, out):
    run(model, documents(2), ["A", "B"], out=out)
    whole = out.read_bytes()
    expected = [row["answer"] for row in read_rows(out)]
    line = whole.index(b"\n")
    inside_a_character = whole.index("é".encode()) + 1
    for cut in (0, 1, 12, inside_a_character, line - 1, line, line + 1, line + 5, len(whole) - 1):
        for padding in (b"", b"\0" * 50):
            out.write_bytes(whole[:cut] + padding)
            summary = run(model, documents(2), ["A", "B"], out=out)
            assert [row["answer"] for row in read_rows(out)] == expected
            assert summary.kept >= whole[:cut].count(b"\n")


def test_a_kill_before_the_file_was_tidied_leaves_no_doubles(model, out):
    run(model, Document("a", "old"), "Q", out=out)
    old = out.read_bytes()
    run(model, Document("a", "new"), "Q", out=out)
    out.write_bytes(old + out.read_bytes())
    out.with_name("rows.jsonl.partial").write_bytes(old[:20])
    assert run(model, Document("a", "new"), "Q", out=out).kept == 1
    assert [row["answer"] for row in read_rows(out)] == ["Q é new"]
    assert list(out.parent.iterdir()) == [out]


JOB = """
import sys
from helpers.batch_kit import documents, replying
from strata.batch import run
with replying(lambda material, question: question) as model:
    run(model, documents(40, lines=1), ["A", "B"], out=sys.argv[1], on_row=lambda row: print(flush=True))
"""


def test_kill_9_again_and_again(model, out, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(out.parent))
    for delay in (0, 0.003, 0.011):
        command = [sys.executable, "-c", JOB, out]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=TESTS) as job:
            job.stdout.readline()
            time.sleep(delay)
            job.kill()
        assert job.returncode == (1 if WINDOWS else -signal.SIGKILL)
    finished = out.read_bytes().count(b"\n")
    assert run(model, documents(40, lines=1), ["A", "B"], out=out).kept == finished >= 6
    assert pairs(read_rows(out)) == [(f"d{n}", name) for n in range(40) for name in "AB"]


def test_a_write_that_fails_halfway_loses_no_row(model, out):
    seen = []
    with disk_full_after(2500), pytest.raises(OSError, match=r"rows\.jsonl"):
        run(model, documents(6), ["A", "B"], out=out, on_row=seen.append)
    assert sorted(pairs(read_rows(out))) == sorted(pairs(seen)) != []
    assert run(model, documents(6), ["A", "B"], out=out).kept == len(seen)
    assert len(set(pairs(read_rows(out)))) == len(read_rows(out)) == 12


def test_two_jobs_on_one_file_are_refused(model, tmp_path, out):
    refused = []

    def intrude(row):
        for name in (out, link, tmp_path / "rows.csv"):
            with pytest.raises(strata.BusyError, match="another job"):
                run(model, documents(1), "Other", out=name)
            refused.append(name)

    symlink(link := tmp_path / "link.jsonl", out)
    out.touch(0o600)
    run(model, documents(1), "Q", out=link, on_row=intrude)
    assert (len(refused), pairs(read_rows(out))) == (3, [("d0", "Q")])
    assert (link.is_symlink(), out.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b'{"id": 1, "text": "precious"}\n'),
        ("a.jsonl", b'{"document": "precious"}'),
        ("a.txt", b"notes without a line end"),
        ("a.bin", b"\0\0precious"),
        ("a.csv", b"id,text\n1,precious\n"),
        (
            "a.jsonl",
            json.dumps({"document": "", "question": "", "error": None, "fingerprint": "3-0"}).encode(),
        ),
    ],
)
def test_a_file_that_is_not_a_jobs_is_left_alone(model, tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=r"left as it is|newer strata"):
        run(model, documents(1), "Q", out=path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("elsewhere", ["/home/nobody/in/", "Q:\\work\\in\\"])
def test_rows_follow_their_files_from_either_system(model, out, tmp_path, elsewhere):
    (tmp_path / "old").mkdir()
    for name in ("kept", "gone"):
        (tmp_path / "old" / name).write_text(name)
    run(model, tmp_path / "old", {"q": "Who?"}, out=out)
    rows = [row | {"source": elsewhere + row["source"][-4:]} for row in read_rows(out)]
    out.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    folder = (tmp_path / "old").rename(tmp_path / "new")
    (folder / "gone").unlink()
    assert run(model, folder, {"q": "Who?"}, out=out).answered == 0
    found = [(row["source"], row["stale"]) for row in read_rows(out)]
    assert sorted(found) == sorted([(str(folder / "kept"), False), (elsewhere + "gone", True)])
