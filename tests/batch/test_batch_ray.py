"""Batch jobs on a Ray cluster of this machine alone."""

import os
import signal
import tempfile
import threading
from pathlib import Path

import pytest
from helpers import ROOT
from helpers.batch_kit import QUESTIONS, documents, pairs, read_rows
from helpers.docs import run_python

import strata
from strata.batch import Cluster, run


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as home:
        # These keep Ray on the loopback interface. Without the file, its head asks which cloud it is in.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        patch.setenv("HOME", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        ray = pytest.importorskip("ray")
        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=80 << 20, _temp_dir=home)
        yield ray
        ray.shutdown()


def live_workers(ray):
    return [actor["Pid"] for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]


def kill_with_work_in_hand(worker):
    os.kill(worker, signal.SIGSTOP)
    threading.Timer(3, os.kill, (worker, signal.SIGKILL)).start()


def test_the_rows_are_the_same_though_a_worker_is_killed(ray, mini_path, tmp_path):
    killed = []
    seen = []

    def kill_one(row):
        seen.append(row)
        if not killed and len(seen) >= 6 and len(workers := live_workers(ray)) == 2:
            killed.append(workers[0])
            kill_with_work_in_hand(workers[0])

    some = documents(30)
    here = tmp_path / "here.jsonl"
    there = tmp_path / "there.jsonl"
    summary = run(Cluster(mini_path, workers=2), some, QUESTIONS, out=there, on_row=kill_one, think=False)
    assert killed
    assert (summary.answered, summary.failed, len(set(pairs(seen)))) == (60, 0, 60)

    with strata.Model(mini_path, threads=1) as model:
        run(model, some, QUESTIONS, out=here, think=False)
        assert run(model, some, QUESTIONS, out=there, think=False).kept == 60
    costs = {"usage": None, "timings": None}
    assert [row | costs for row in read_rows(there)] == [row | costs for row in read_rows(here)]


def test_one_death_costs_a_document_one_attempt(ray, mini_path, tmp_path, caplog):
    def last_document():
        kill_with_work_in_hand(*live_workers(ray))
        yield from documents(1)

    cluster = Cluster(mini_path, workers=1)
    summary = run(
        cluster, last_document(), QUESTIONS, out=tmp_path / "rows.jsonl", concurrency=8, think=False
    )
    assert (summary.answered, summary.failed) == (2, 0)
    assert caplog.text.count("worker was lost") == 1


@pytest.mark.usefixtures("ray", "docs_folder")
def test_the_example_in_the_docs():
    run_python(ROOT / "docs/batch.md", cluster=True)
    assert len(read_rows(Path("run.jsonl"))) == 3


def test_a_model_that_cannot_be_opened_ends_the_job(ray, tmp_path):
    (path := tmp_path / "model.gguf").write_text("not a model")
    with pytest.raises(strata.ModelFileError, match=r"model\.gguf"):
        run(Cluster(path), documents(1), "Q", out=tmp_path / "rows.jsonl")


def test_a_job_does_not_wait_for_workers_for_ever(ray, mini_path, tmp_path):
    cluster = Cluster(mini_path, actor_options={"num_gpus": 64}, patience=0.5)
    with pytest.raises(strata.BackendError, match="no Ray worker"):
        run(cluster, documents(1), "Q", out=tmp_path / "rows.jsonl")


def test_the_models_arguments_are_checked_at_once():
    with pytest.raises(TypeError, match="contxt"):
        Cluster("model.gguf", contxt=5)
