"""Finding models: paths, folders, the cache, and a mock hub on loopback that the real client talks to."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from data.convert import tiny
from helpers.mock_hub import COMMIT, Hub
from helpers.rewrite import Rewrite
from helpers.systems import WINDOWS
from huggingface_hub import constants

from strata._errors import ModelFileError
from strata._gguf import open_pack
from strata._loading.lookup import resolve
from strata.quant import convert

pytestmark = pytest.mark.usefixtures("cache", "hub")


@pytest.fixture
def checkpoint(tmp_path):
    return tiny.save(tmp_path / "tiny", *tiny.load("llama"), shards=2)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def files_under(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def python(code):
    code = f"import os, sys\nfrom strata._loading.lookup import resolve\n{code}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_a_file_is_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(touch(tmp_path, "org/repo"))
    assert resolve("org/repo") == resolve(Path("org/repo")) == tmp_path / "org" / "repo"


@pytest.mark.parametrize(
    "files",
    [
        [
            "m.gguf",
            "mtp-m.gguf",
            "mmproj-F16.gguf",
            "ple-m.gguf",
            "imatrix.gguf",
            "._m.gguf",
            "model.safetensors",
        ],
        ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"],
        ["IQ3_S/m-00001-of-00002.gguf", "IQ3_S/m-00002-of-00002.gguf", "MTP/mtp-m.gguf"],
    ],
)
def test_a_folder_with_one_model(tmp_path, files):
    assert resolve(touch(tmp_path / "folder", *files)) == tmp_path / "folder" / files[0]


def test_a_folder_with_several_models_or_none(tmp_path):
    with pytest.raises(ModelFileError, match=r"several models; open one of a\.gguf, b\.gguf"):
        resolve(touch(tmp_path / "two", "a.gguf", "b.gguf"))
    with pytest.raises(ModelFileError, match="neither a GGUF model nor safetensors"):
        resolve(touch(tmp_path / "none", "pytorch_model.bin"))


@pytest.mark.parametrize(
    "source", ["m.gguf", "models/m.gguf", "./org/repo", "/org/repo", "a/b/c", Path("org/repo")]
)
def test_a_mistyped_path_never_reaches_the_hub(hub, source):
    with pytest.raises(ModelFileError, match="no such file or folder"):
        resolve(source)
    assert not hub.requests


def test_a_folder_is_converted_once_and_again_when_it_changes(checkpoint, cache):
    events = []
    first = resolve(checkpoint, events.append)
    assert open_pack(first).tensors["token_embd.weight"].format.name == "Q8_0"
    assert events[-1].done == events[-1].total > 0
    assert resolve(str(checkpoint), pytest.fail) == first
    (checkpoint / "chat_template.jinja").write_text("new")
    second = resolve(checkpoint)
    assert open_pack(second).metadata["tokenizer.chat_template"] == "new"
    assert files_under(cache) == [second]


def test_rivals_convert_once(checkpoint, cache):
    """Each opens the lock for itself, so threads contend exactly as processes do."""
    events = []
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: resolve(checkpoint, events.append), range(4)))
    assert files_under(cache) == list(paths)
    assert sum(event.done == 0 for event in events) == 1


def test_a_killed_conversion_is_cleared_away(checkpoint, cache, tmp_path):
    killed = python(f"resolve({str(checkpoint)!r}, lambda event: event.done and os.kill(os.getpid(), 9))")
    assert killed.returncode == (9 if WINDOWS else -9)
    assert [path.suffix for path in files_under(cache)] == [".partial"]
    other = resolve(checkpoint.rename(tmp_path / "other"))
    assert files_under(cache) == [other]


def test_a_cache_that_cannot_be_written(checkpoint, tmp_path):
    touch(tmp_path, "cache")
    with pytest.raises(ModelFileError, match=r"cannot write to the cache.*XDG_CACHE_HOME"):
        resolve(checkpoint)


@pytest.mark.parametrize("name", ["org/tiny", "mirror/tiny"])
def test_safetensors_from_the_hub(hub, checkpoint, name):
    hub.repositories[name] = contents(checkpoint) | {"consolidated.safetensors": b"", "onnx/model.json": b""}
    events = []
    path = resolve(name, events.append)
    assert path.read_bytes() == resolve(checkpoint).read_bytes()
    assert not [path for _, path in hub.requests if "consolidated" in path or "onnx" in path]
    size = sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))
    downloads = [(event.done, event.total) for event in events if event.stage == "download"]
    assert (downloads[0], downloads[-1], downloads) == ((0, size), (size, size), sorted(downloads))

    assert resolve(f"{name}:q8_0", pytest.fail) == path
    assert open_pack(resolve(f"{name}:Q4_K")).tensors["blk.0.attn_q.weight"].format.name == "Q4_K"
    with pytest.raises(ModelFileError, match=r"can be converted to .*Q4_K.*, not Q4_K_M"):
        resolve(f"{name}:Q4_K_M")


def test_convert_takes_a_hub_name(hub, checkpoint, tmp_path):
    hub.repositories["org/tiny"] = contents(checkpoint)
    assert convert("org/tiny", tmp_path / "m.gguf").read_bytes() == resolve(checkpoint).read_bytes()


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub):
    hub.repositories["org/bert"] = {"config.json": b'{"architectures": ["Bert"]}', "model.safetensors": b"x"}
    with pytest.raises(ModelFileError, match="Bert"):
        resolve("org/bert")
    assert not [path for _, path in hub.requests if path.endswith(".safetensors")]


def test_a_cached_name_needs_neither_the_hub_nor_its_client(hub, checkpoint, tiny_gguf):
    hub.repositories |= {"org/tiny": contents(checkpoint), "org/pack": {"m.gguf": tiny_gguf}}
    paths = [str(resolve(name)) for name in hub.repositories]
    hub.requests.clear()
    result = python("print(resolve('org/tiny:Q8_0'), resolve('org/pack'), 'huggingface_hub' in sys.modules)")
    assert result.stdout.split() == [*paths, "False"]
    assert not hub.requests


def test_nothing_is_printed(hub, checkpoint, monkeypatch):
    hub.repositories["org/tiny"] = contents(checkpoint)
    monkeypatch.setenv("HF_HOME", str(checkpoint.parent / "home"))
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    result = python("resolve('org/tiny')")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    resolve("org/tiny:F16")
    assert not any(handler.filters for handler in logging.getLogger("huggingface_hub").handlers)


def test_split_files_from_the_hub(hub, tiny_gguf, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "whole.gguf").write_bytes(tiny_gguf)
    whole = Rewrite(tmp_path / "whole.gguf", tmp_path / "parts")
    whole.write("m-IQ3_S.gguf", split_max_tensors=len(whole.tensors) // 3 + 1)
    files = {f"IQ3_S/{name}": data for name, data in contents(tmp_path / "parts").items()}
    hub.repositories["org/pack"] = files | {"m-Q8_0.gguf": b"other"}
    pack = open_pack(resolve("org/pack:IQ3_S"))
    assert len(pack.tensors) == len(whole.tensors)
    assert not [path for _, path in hub.requests if "Q8_0" in path]

    os.unlink(pack.paths[1])
    assert open_pack(resolve("org/pack:IQ3_S")).tensors == pack.tensors

    del files["IQ3_S/m-IQ3_S-00002-of-00003.gguf"]
    hub.repositories["org/gap"] = files
    with pytest.raises(ModelFileError, match=r"00002-of-00003\.gguf is missing"):
        resolve("org/gap")


PACKS = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m.BF16.gguf", "m-F16.gguf", "Q6_K/m.gguf"]
PACKS += ["m-Q6_K_XL.gguf", "mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf", "no-ple-m-Q5_0.gguf", "ple-m-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("variant", "files"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("F16", ["m-F16.gguf"]),
        ("Q6_K", ["Q6_K/m.gguf"]),
        ("m.BF16.gguf", ["m.BF16.gguf"]),
        ("Q5_0", ["no-ple-m-Q5_0.gguf", "ple-m-Q8_0.gguf"]),
    ],
)
def test_a_variant_picks_its_files(hub, tiny_gguf, variant, files):
    hub.repositories["org/pack"] = {name: tiny_gguf + name.encode() for name in PACKS}
    assert resolve(f"org/pack:{variant}").read_bytes() == tiny_gguf + files[0].encode()
    fetched = (path.partition(f"{COMMIT}/")[2] for _, path in hub.requests if COMMIT in path)
    assert list(dict.fromkeys(fetched)) == files


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("org/pack", r"(?s)several files match.* Q6_K .* F16 "),
        ("org/pack:Q4_K", r"several files match.*\n  Q4_K_M .*\n  Q4_K_S .*\n  UD-Q4_K_M .*$"),
        ("org/pack:Q3_K", r"(?s)no file matches 'Q3_K'.* F16 "),
        ("org/empty", "neither a GGUF model nor safetensors"),
        ("org/absent", "no such file or folder, and the hub offers no such repository"),
        ("org/gated", "gated: accept its terms"),
    ],
)
def test_hub_errors(hub, cache, source, cause):
    hub.repositories |= {
        "org/pack": dict.fromkeys(PACKS, b"x"),
        "org/empty": {},
        "org/gated": {"m.gguf": b"x"},
    }
    with pytest.raises(ModelFileError, match=cause):
        resolve(source)
    assert not files_under(cache)


def test_offline(hub, checkpoint, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelFileError, match="not cached, and the hub is offline"):
        resolve("org/tiny")

    stored = Path(constants.HF_HUB_CACHE, "models--org--tiny")  # as `hf download` leaves it
    touch(stored, "refs/main", "snapshots/.keep")
    (stored / "refs" / "main").write_text(COMMIT)
    checkpoint.rename(stored / "snapshots" / COMMIT)
    assert open_pack(resolve("org/tiny")).metadata["general.name"] == "tiny"
    assert not hub.requests


def test_a_hub_that_hangs_up(monkeypatch):
    monkeypatch.setattr(Hub, "do_GET", lambda _: None)
    with pytest.raises(ModelFileError, match="cannot be reached"):
        resolve("org/tiny")


def test_the_callback_can_cancel_a_download(hub, cache, tiny_gguf):
    def cancel(event):
        if event.done:
            raise TimeoutError("mine")

    hub.repositories["org/pack"] = {"m.gguf": tiny_gguf}
    with pytest.raises(TimeoutError, match="mine"):
        resolve("org/pack", cancel)
    assert not files_under(cache)
    assert resolve("org/pack").read_bytes() == tiny_gguf
