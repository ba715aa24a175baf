"""Hub names, what is known before a download, and the commands that look after the cache."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from data.convert import tiny
from helpers.mock_hub import COMMIT
from helpers.rewrite import Rewrite, Tensor
from huggingface_hub import constants

import strata
from strata._cli import main
from strata._loading.lookup import resolve

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def pack(hub, tiny_gguf):
    """Equal files would share one blob."""
    names = ["m-Q4_K_M.gguf", "big/m-Q8_0.gguf", "dflash-m-Q4_0.gguf", "eagle3-m-Q8_0.gguf"]
    hub.repositories["org/pack"] = {name: tiny_gguf + name.encode() for name in names}
    return hub.repositories["org/pack"]


@pytest.fixture
def checkpoint(hub, tmp_path):
    folder = tiny.save(tmp_path / "tiny", *tiny.load("llama"), shards=2)
    hub.repositories["org/tiny"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    return folder


def stored(pattern="*"):
    return [
        path for path in Path(constants.HF_HUB_CACHE).glob(f"*/snapshots/*/**/{pattern}") if path.is_file()
    ]


@pytest.mark.parametrize(
    "source",
    [
        "hf.co/org/pack:Q8_0",
        "huggingface.co/org/pack:q8_0",
        "hf://org/pack:Q8_0",
        "hf://org/pack/big/m-Q8_0.gguf",
        "hf://models/org/pack@main/big/m-Q8_0.gguf",
        "org/pack/big/m-Q8_0.gguf",
        "org/pack@main:Q8_0",
        "https://huggingface.co/org/pack/blob/main/big/m-Q8_0.gguf",
        "https://huggingface.co/org/pack/resolve/main/big%2Fm-Q8_0.gguf?download=true",
        "https://huggingface.co/org/pack/tree/main/big",
        "https://huggingface.co/org/pack?show_file_info=big%2Fm-Q8_0.gguf",
    ],
)
def test_spellings_of_a_name(pack, source):
    assert resolve(source).read_bytes() == pack["big/m-Q8_0.gguf"]


@pytest.mark.parametrize(
    "source", ["https://huggingface.co/org/one/", "hf.co/org/one:latest", "hf://org/one"]
)
def test_spellings_of_a_repository(hub, tiny_gguf, source):
    hub.repositories["org/one"] = {"m.gguf": tiny_gguf}
    assert resolve(source) == resolve("org/one")


def test_a_path_names_one_file(hub, pack, tmp_path, monkeypatch):
    with pytest.raises(strata.ModelFileError, match=r"no file matches 'm-Q8_0\.gguf'"):
        resolve("org/pack/m-Q8_0.gguf")
    (tmp_path / "org").mkdir()
    monkeypatch.chdir(tmp_path)
    hub.requests.clear()
    with pytest.raises(strata.ModelFileError, match="no such file or folder"):
        resolve("org/pack/m-Q4_K_M.gguf")
    assert not hub.requests


def test_each_revision_is_its_own_model(hub, tiny_gguf):
    for suffix in ("", "@v1", "@refs/pr/3"):
        hub.repositories["org/one" + suffix] = {"m.gguf": tiny_gguf + suffix.encode()}
    for _ in range(2):
        assert resolve("org/one@v1").read_bytes().endswith(b"@v1")
        assert resolve("org/one").read_bytes() == tiny_gguf
        assert resolve("org/one:m@refs/pr/3").read_bytes().endswith(b"/3")
    with pytest.raises(strata.ModelFileError, match="no branch, tag or commit 'v2'"):
        resolve("org/one@v2")


def test_drafters_are_not_models(pack):
    with pytest.raises(strata.ModelFileError, match="no file matches 'Q4_0'") as raised:
        resolve("org/pack:Q4_0")
    assert "dflash" not in str(raised.value)


def test_a_bare_name_lists_the_variants_and_marks_those_that_fit(hub, monkeypatch):
    sizes = {"m-Q8_0-00001-of-00002.gguf": 3, "m-Q8_0-00002-of-00002.gguf": 2, "m-Q4_0.gguf": 2}
    sizes["m-UD-Q4_0.gguf"] = 1
    hub.repositories["mirror/pack"] = {name: bytes(size << 20) for name, size in sizes.items()}
    gpu = SimpleNamespace(info=SimpleNamespace(available=3 << 19, integrated=False))
    monkeypatch.setattr("strata._loading.variants.gpus", lambda: [gpu])
    monkeypatch.setattr("strata._loading.variants.machine", lambda: SimpleNamespace(memory=2 << 20))
    with pytest.raises(strata.ModelFileError) as raised:
        resolve("mirror/pack")
    assert str(raised.value).splitlines() == [
        'mirror/pack: several files match; name one as "mirror/pack:VARIANT":',
        "  UD-Q4_0     1.0 MiB  fits on the GPU",
        "  Q4_0        2.0 MiB  fits in memory",
        "  Q8_0        5.0 MiB",
    ]


def unreferenced():
    """What `hf cache prune` deletes."""
    repositories = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    return [revision for repo in repositories for revision in repo.revisions if not revision.refs]


def test_a_download_outlives_pruning_and_other_programs_find_it(pack, monkeypatch):
    path = resolve("org/pack:Q4_K_M")
    assert huggingface_hub.try_to_load_from_cache("org/pack", path.name) == str(path)
    references = path.parents[2] / "refs"
    (references / "main").unlink()  # as when the branch has moved on
    assert not unreferenced()
    shutil.rmtree(references)  # as release 0.1.0 left it
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve("org/pack:Q4_K_M") == path
    assert not unreferenced()


@pytest.mark.parametrize("status", [429, 503])
def test_the_cache_serves_while_the_hub_is_out_of_order(hub, pack, cache, status):
    path = resolve("org/pack:Q4_K_M")
    shutil.rmtree(cache)
    hub.failure = status
    assert resolve("org/pack:Q4_K_M") == path
    with pytest.raises(strata.ModelFileError, match=f"(?s)Only cached files.*{status}"):
        resolve("org/pack:Q8_0")


@pytest.mark.parametrize(
    ("keys", "format", "cause"),
    [
        ({"general.architecture": "gpt9"}, "F32", "unknown architecture 'gpt9'"),
        ({"tokenizer.ggml.pre": "novel"}, "F32", "unknown pre-tokenizer 'novel'"),
        ({"prism.hadamard.version": 1}, "F32", "its weights are rotated"),
        ({}, "I32", r"tensor 'output_norm.weight' has type 26 \(I32\)"),
    ],
)
def test_a_model_is_refused_by_its_header(hub, mini_path, tmp_path, keys, format, cause):
    model = Rewrite(mini_path, tmp_path)
    model.keys |= keys
    if format != "F32":
        model.tensors["output_norm"] = Tensor(format, np.zeros(32, np.uint8))
    hub.repositories["org/odd"] = {"m.gguf": model.write().read_bytes()}
    with pytest.raises(strata.ModelFileError, match=f"^org/odd/m.gguf: {cause}"):
        strata.Model("org/odd")
    assert hub.sent < mini_path.stat().st_size / 3


@pytest.mark.parametrize("name", ["org/mini", "mirror/mini"])
def test_a_plan_needs_only_headers(hub, mini_path, tmp_path, name):
    Rewrite(mini_path, tmp_path).write("m-Q8_0.gguf", split_max_tensors=100)
    head = mini_path.with_name(f"mtp-{mini_path.name}")
    files = [*tmp_path.glob("m-Q8_0-*"), head]
    hub.repositories[name] = {path.name: path.read_bytes() for path in files}
    assert strata.plan(f"{name}:Q8_0", mtp=name, device="cpu") == strata.plan(
        mini_path, mtp=head, device="cpu"
    )
    assert not stored()
    assert "mirror" in name or hub.sent < sum(path.stat().st_size for path in files) / 3


@pytest.mark.parametrize("family", ["llama", "qwen4exp"])
def test_a_plan_for_safetensors_converts_nothing(hub, cache, tmp_path, family):
    folder = tiny.save(tmp_path / "tiny", *tiny.load(family), shards=2)
    hub.repositories["org/tiny"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    found = strata.plan("org/tiny", device="cpu")
    assert not stored("*.safetensors") + list(cache.rglob("*.gguf"))
    assert found == strata.plan(folder, device="cpu")


def test_a_full_disk_is_noticed_first(pack, checkpoint, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=1 << 10))
    with pytest.raises(strata.ModelFileError, match=r"the download needs .* has 1\.0 KiB free; `strata rm`"):
        resolve("org/pack:Q4_K_M")
    assert not stored()
    with pytest.raises(strata.ModelFileError, match=r"the conversion needs .* has 1\.0 KiB free"):
        resolve(checkpoint, lambda event: pytest.fail("it began"))


def test_pull_list_and_rm(pack, checkpoint, cache, capsys):
    def run(*arguments, status=0):
        assert main(arguments) == status
        return capsys.readouterr().out.splitlines()

    def listed():
        return [line.split()[0] for line in run("list")]

    assert listed() == []
    sources = ["org/pack:q4_k_m", "org/pack/m-Q4_K_M.gguf", "org/pack:Q8_0", "org/tiny", str(checkpoint)]
    paths = [Path(run("pull", source)[0]) for source in sources]
    assert paths[0] == paths[1] == stored("m-Q4_K_M.gguf")[0]
    assert paths[0].parent.name == COMMIT
    *names, local = listed()
    assert names == [sources[1], "org/pack:Q4_K_M", "org/pack:Q8_0", "org/tiny:Q8_0", "org/tiny:safetensors"]
    assert local.startswith("tiny-")

    run("rm", "org/pack:Q8_0", "org/absent", status=1)
    assert all(path.exists() for path in paths)
    blob = paths[0].resolve()
    run("rm", "hf.co/org/pack:Q4_K_M", "org/tiny:safetensors")
    assert listed() == ["org/pack:Q8_0", "org/tiny:Q8_0", local]
    assert (stored(), blob.exists()) == ([paths[2]], False)
    run("rm", "org/pack", "org/tiny", str(checkpoint))
    assert listed() == stored() == list(cache.glob("*/*")) == []
    assert (checkpoint / "config.json").exists()
