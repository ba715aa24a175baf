"""Files that hold prompts or answers: who may read them, and what writing one does to what was there."""

import os
import stat
from pathlib import Path

import pytest
from helpers.systems import linux_only

import strata
from strata.batch import Document, run

pytestmark = linux_only("these are POSIX's modes, and test_windows_files.py has access control lists")


@pytest.fixture(scope="module")
def model(mini_path):
    with strata.Model(mini_path, threads=1) as model:
        yield model


@pytest.fixture(autouse=True)
def generous_umask():
    before = os.umask(0)
    yield
    os.umask(before)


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


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_new_files_are_private(write, path):
    write(path)
    assert {mode(each) for each in path.parent.iterdir()} == {0o600}


def test_a_job_is_private_while_it_runs(model, tmp_path):
    out = tmp_path / "rows.jsonl"
    modes = []
    run(model, Document("a", "b"), "Q", out=out, max_tokens=1, on_row=lambda row: modes.append(mode(out)))
    assert modes == [0o600]


def test_prefixes_are_private(mini_path, tmp_path):
    with strata.Model(mini_path, threads=1, cache_dir=tmp_path) as model:
        model.chat("secret " * 200, max_tokens=1)
    assert {mode(each) for each in tmp_path.rglob("*.prefix")} == {0o600}


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o664], ids=oct)
def test_an_existing_file_keeps_its_mode(write, path, wanted):
    write(path)
    path.chmod(wanted)
    os.utime(path, (0, 0))
    write(path, "other")
    assert b"other" in path.read_bytes()
    assert mode(path) == wanted
    assert path.stat().st_mtime > 0


def test_an_existing_file_keeps_its_group(write, path):
    groups = {1} if os.getuid() == 0 else set(os.getgroups()) - {os.getgid()}
    if not groups:
        pytest.skip("this user is in only one group")
    write(path)
    os.chown(path, -1, min(groups))
    write(path, "other")
    assert path.stat().st_gid == min(groups)


def test_a_link_is_written_through(write, path):
    target = path.parent / "elsewhere" / "kept"
    target.parent.mkdir()
    path.symlink_to(Path("elsewhere", "kept"))
    for text in ("first", "second"):  # the first time, the link leads nowhere
        write(path, text)
        assert path.is_symlink()
        assert text.encode() in target.read_bytes()
    assert mode(target) == 0o600
    assert list(target.parent.iterdir()) == [target]


def test_what_a_killed_writer_left_is_not_reused(write, path):
    with open(f"{path}.partial", "w+b") as left:
        write(path)
        assert left.read() == b""
    assert mode(path) == 0o600


def test_a_pipe_is_not_replaced(write, path):
    os.mkfifo(path)
    with pytest.raises((OSError, ValueError), match="regular file"):
        write(path)
    assert path.is_fifo()
