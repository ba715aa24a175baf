"""Files on Windows: who may use them, what others may do while they are open, and their names."""

import ctypes
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
from helpers.batch_kit import QUESTIONS, read_rows
from helpers.systems import WINE, windows_only

import strata
from strata._support.folders import cache_home
from strata._support.host import files
from strata.batch import Document, run

pytestmark = windows_only

DACL = 4
OPTIONS = {"temperature": 0, "max_tokens": 4}


@pytest.fixture(scope="module")
def model(mini_path):
    with strata.Model(mini_path, threads=1) as model:
        yield model


@pytest.fixture(params=["chat.strata", "rows.jsonl", "rows.csv"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def write(model):
    def write(path, text="secret"):
        if path.suffix == ".strata":
            model.session(system=text).save(path)
        else:
            run(model, Document(text, text), "Q", out=path, max_tokens=1)

    return write


def allowed(path):
    """The users and groups in its access control list. WD is everyone."""
    api, descriptor, text = ctypes.WinDLL("advapi32"), ctypes.create_string_buffer(4096), ctypes.c_wchar_p()
    assert api.GetFileSecurityW(str(path), DACL, descriptor, len(descriptor), ctypes.byref(ctypes.c_uint32()))
    assert api.ConvertSecurityDescriptorToStringSecurityDescriptorW(
        descriptor, 1, DACL, ctypes.byref(text), None
    )
    return set(re.findall(r"\(A;[^)]*;([^;)]+)\)", text.value))


def let_everyone_read(path):
    api, descriptor = ctypes.WinDLL("advapi32"), ctypes.c_void_p()
    rules = "D:(A;OICI;FR;;;WD)" + "".join(f"(A;OICI;FA;;;{who})" for who in allowed(path) - {"WD"})
    assert api.ConvertStringSecurityDescriptorToSecurityDescriptorW(rules, 1, ctypes.byref(descriptor), None)
    assert api.SetFileSecurityW(str(path), DACL, descriptor)


def test_a_new_file_is_private_and_an_old_one_keeps_its_readers(write, path):
    let_everyone_read(path.parent)
    (path.parent / "control").touch()
    assert "WD" in allowed(path.parent / "control")
    write(path)
    assert "WD" not in allowed(path)
    let_everyone_read(path)
    write(path, "other")
    assert b"other" in path.read_bytes()
    assert "WD" in allowed(path)


def test_a_file_is_replaced_under_a_reader_who_allows_it(write, path):
    write(path)
    before, names = path.read_bytes(), set(path.parent.iterdir())
    with files.open_shared(path) as reader:
        write(path, "other")
        assert reader.read(len(before)) == before
        assert b"other" in path.read_bytes()
    assert set(path.parent.iterdir()) == names


def test_a_reader_who_does_not_is_waited_for_and_then_named(write, tmp_path):
    write(path := tmp_path / "chat.strata")
    with path.open("rb") as reader:
        with pytest.raises(PermissionError, match=r"another program has it open.*chat\.strata"):
            write(path, "other")
        assert list(tmp_path.iterdir()) == [path]
        assert b"secret" in reader.read()
        threading.Timer(0.3, reader.close).start()
        write(path, "other")
    assert b"other" in path.read_bytes()


def test_a_second_job_is_refused_while_a_reader_is_not(model, tmp_path):
    out, seen = tmp_path / "rows.jsonl", []

    def intrude(row):
        with pytest.raises(strata.BusyError, match="another job"):
            run(model, Document("c", "d"), "Q", out=out)
        seen.extend(read_rows(out))

    run(model, Document("a", "b"), "Q", out=out, max_tokens=1, on_row=intrude)
    assert [row["document"] for row in seen] == ["a"]


def test_a_job_that_was_killed_between_two_renames_resumes(model, tmp_path):
    out = tmp_path / "rows.jsonl"
    run(model, Document("a", "b"), QUESTIONS, out=out)
    shutil.copy(out, f"{out}.partial")
    out.rename(f"{out}.0a1b2c3d.replaced")
    assert run(model, Document("a", "b"), QUESTIONS, out=out).kept == len(QUESTIONS)


def test_an_open_model_cannot_be_written_to_but_can_be_removed(mini_path, tmp_path):
    path = Path(shutil.copyfile(mini_path, tmp_path / "model.gguf"))
    with strata.Model(path, threads=1) as model:
        expected = model.generate("def", **OPTIONS).tokens
        with pytest.raises(PermissionError):
            path.open("r+b")
        files.remove(path)
        path.write_bytes(b"another")
        assert model.generate("def", **OPTIONS).tokens == expected
    assert list(tmp_path.iterdir()) == [path]  # so no handle is left


@pytest.fixture(params=["short", "long", "long, with the prefix"])
def far_folder(request, tmp_path):
    root = "\\\\?\\" * ("prefix" in request.param) + str(tmp_path)
    folder = Path(root, *["Größe 契約 😀" + "x" * 50] * (1 if request.param == "short" else 5))
    try:
        folder.mkdir(parents=True)
    except OSError:
        pytest.skip("LongPathsEnabled is off")
    return folder


def test_a_model_opens_at_any_path(model, mini_path, far_folder):
    with strata.Model(shutil.copyfile(mini_path, far_folder / "模型.gguf"), threads=1) as far:
        assert far.generate("def", **OPTIONS).tokens == model.generate("def", **OPTIONS).tokens


def test_sessions_and_jobs_are_at_any_path(model, far_folder):
    if WINE and len(str(far_folder)) > 260:
        pytest.skip("under Wine, os.path.realpath fails on a long path")
    model.session(system="Hi").save(far_folder / "é.strata")
    assert len(model.load_session(far_folder / "é.strata").messages) == 1
    (far_folder / "книга.txt").write_text("tea")
    run(model, far_folder / "книга.txt", QUESTIONS, out=far_folder / "é.jsonl")
    rows = read_rows(far_folder / "é.jsonl")
    assert {(row["document"].rpartition("/")[2], row["error"]) for row in rows} == {("книга.txt", None)}


def test_the_cache_is_in_the_usual_folder(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_home() == Path(os.environ["LOCALAPPDATA"], "strata", "Cache")
