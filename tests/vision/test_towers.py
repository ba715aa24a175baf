"""Towers and their text models against transformers, and the files that towers come in."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from data.convert import tiny
from data.pictures import scenes
from helpers import kl
from helpers.hub import from_hub
from helpers.rewrite import Rewrite

import strata
from strata._binding.engine import machine
from strata._cli import main
from strata._gguf import open_pack
from strata._scheduling import Job
from strata._text import normalize_messages
from strata.quant import convert, dequantize

LIMIT = 2e-3  # as for the families' text
each_family = pytest.mark.parametrize("family", scenes.FAMILIES)


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    @cache
    def converted(family):
        root = tmp_path_factory.mktemp(family)
        return convert(scenes.save(root / "checkpoint", family), root / f"{family}.gguf", format="F32")

    return converted


def tower_of(path):
    return path.with_name(f"mmproj-{path.name}")


def logits_after(model, chat, following=(), last=1):
    """`Model.logits` takes token ids, which cannot name a picture."""
    runtime = model._runtime
    messages = normalize_messages(chat)
    prompt = np.int32([*runtime.render(messages, (), {}), *following])
    logits = np.empty((last, runtime.engine.vocabulary), np.float32)
    runtime.run(Job(prompt=prompt, logits=logits, sights=runtime.sights(prompt, messages)))
    return logits


def seeded_kl(model, family):
    with np.load(scenes.HERE / "seeded.npz") as stored:
        assert model.render(scenes.seeded_chat()) == stored[f"{family}.ids"].tolist()
        found = logits_after(model, scenes.seeded_chat(), last=scenes.SEEDED_LOGITS)
        return kl.mean_kl(stored[f"{family}.logits"], found)


@each_family
@pytest.mark.parametrize("device", ["numpy", "cpu", "shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_logits_equal_those_of_transformers(path_of, family, device, request, slow):
    limit = kl.NUMPY_LIMIT if device == "numpy" else LIMIT
    if (device == "shim" or (device, family) == ("numpy", "qwen4exp")) and not slow:
        pytest.skip("runs with --slow")
    if device == "shim":
        device = strata.backends.NativeBackend(request.getfixturevalue("build_shim")("RDNA3"))
    elif device == "gpu":
        device = request.getfixturevalue("gpu").label
    path = path_of(family)
    with strata.Model(path, vision=tower_of(path), device=device, kv="f16", threads=1) as model:
        found = seeded_kl(model, family)
        assert next(iter(model.plan.memory.values()))["vision"]  # which is the GPU's, if there is one
    print(f"{family} on {device}: mean KL {found:.1e}")
    assert found < limit


def smolvlm_kl(model, shape):
    """For each token of the reply."""
    chat = [scenes.said(scenes.scene(*scenes.SHAPES[shape]), scenes.QUESTION)]
    with np.load(scenes.HERE / "smolvlm.npz") as stored:
        assert model.render(chat) == stored[f"{shape}.prompt_ids"].tolist()
        reply = kl.Text(*(stored[f"{shape}.{key}"] for key in ("greedy_ids", "top_ids", "top_logprobs")))
    found = reply.kl(logits_after(model, chat, reply.ids[:-1], len(reply.ids)))
    print(f"{shape}: mean KL {found.mean():.1e}")
    return found


def test_smolvlm_in_eight_bits_is_near_transformers(slow):
    """Over all the replies, since rounding alone moves the mean of a single one by a factor of two."""
    if not slow:
        pytest.skip("runs with --slow")
    from_hub(scenes.SMOLVLM)
    with strata.Model(scenes.SMOLVLM, device="cpu") as model:
        found = np.concatenate([smolvlm_kl(model, shape) for shape in scenes.SHAPES]).mean()
    print(f"all: mean KL {found:.1e}")
    assert found < 1e-2


def test_smolvlm_in_halves_equals_transformers(slow, tmp_path):
    if not slow:
        pytest.skip("runs with --slow")
    from_hub(scenes.SMOLVLM)
    path = convert(scenes.SMOLVLM, tmp_path / "model.gguf", format="F16")
    with strata.Model(path, device="cpu", kv="f16") as model:
        assert smolvlm_kl(model, "banner").mean() < 1e-5


@each_family
def test_llama_cpp_s_converter_writes_the_same_tower(path_of, family, tmp_path):
    theirs = json.loads((scenes.HERE / "llama_cpp.json").read_text())[family]
    tower = open_pack(tower_of(path_of(family)))
    assert tower.tensors.keys() == theirs["tensors"].keys()
    for name, (shape, fingerprint) in theirs["tensors"].items():
        assert list(tower.tensors[name].shape) == shape, name
        assert tiny.fingerprint(dequantize(tower.tensors[name].read(), "F32")) == pytest.approx(
            fingerprint
        ), name
    file = Rewrite(tower.paths[0], tmp_path)
    file.keys = {"general.architecture": "clip", **theirs["metadata"]}
    with strata.Model(path_of(family), vision=file.write(), kv="f16", threads=1) as model:
        assert seeded_kl(model, family) < LIMIT


def test_an_older_file_may_swap_the_names_of_the_feed_forward(path_of, tmp_path):
    file = Rewrite(tower_of(path_of("qwen35")), tmp_path)
    swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    file.tensors = {
        ".".join(swapped.get(p, p) for p in name.split(".")): t for name, t in file.tensors.items()
    }
    with strata.Model(path_of("qwen35"), vision=file.write(), kv="f16", threads=1) as model:
        assert seeded_kl(model, "qwen35") < LIMIT


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clip.projector_type": "gemma3"}, "unknown projector 'gemma3'"),
        ({"clip.vision.is_deepstack_layers": [False, True]}, "deepstack"),
        ({"clip.use_gelu": False}, "use_gelu"),
        ({"clip.vision.patch_size": 14}, "v.patch_embd.weight has shape"),
        ({"clip.vision.image_std": [0.5, 0.0, 0.5]}, "three positive numbers"),
    ],
)
def test_a_tower_that_would_run_wrongly_is_refused(path_of, tmp_path, change, message):
    file = Rewrite(tower_of(path_of("qwen35")), tmp_path)
    file.keys |= change
    with pytest.raises(strata.ModelFileError, match=message):
        strata.Model(path_of("qwen35"), vision=file.write())


def test_a_tower_must_be_its_model_s(path_of, mini_path):
    with pytest.raises(strata.ModelFileError, match="its rows are 256 wide, and the model's 128"):
        strata.Model(path_of("qwen35"), vision=tower_of(path_of("qwen4exp")))
    with pytest.raises(strata.ModelFileError, match="not a vision tower, as"):
        strata.Model(mini_path, vision=mini_path)
    with pytest.raises(strata.ModelFileError, match="a vision tower, not a model"):
        strata.Model(tower_of(path_of("qwen35")))


def test_the_tower_is_found_and_is_in_the_plan(path_of, tmp_path, cache):
    path = path_of("qwen35")
    beside = strata.plan(path, device="cpu")
    assert beside.memory["RAM"]["vision"] > tower_of(path).stat().st_size / 2
    assert "vision tower" in str(beside)
    assert "vision" not in strata.plan(path, device="cpu", vision=None).memory["RAM"]
    shutil.copy(path, tmp_path)
    shutil.copy(tower_of(path_of("qwen4exp")), tmp_path)
    assert "vision" not in strata.plan(tmp_path / path.name, device="cpu").memory["RAM"]
    with strata.Model(path.with_name("checkpoint"), threads=1) as converted:
        assert seeded_kl(converted, "qwen35") < 0.1  # in Q8_0


def test_the_tower_counts_against_the_commit_limit_of_windows(path_of, monkeypatch):
    path = path_of("qwen35")
    size = strata.plan(path, device="cpu").memory["RAM"]["vision"]
    monkeypatch.setattr("strata._loading.loader.machine", lambda: machine()._replace(free_commit=size))
    assert strata.plan(path, device="cpu", vision=None).context
    with pytest.raises(strata.OutOfMemoryError, match="larger page file"):
        strata.plan(path, device="cpu")


def test_a_tower_comes_from_the_hub(path_of, hub, cache, capsys):
    path = path_of("qwen35")
    hub.repositories["org/gguf"] = {
        "m-F32.gguf": path.read_bytes(),
        "mmproj-F32.gguf": tower_of(path).read_bytes(),
    }
    hub.repositories["org/tensors"] = {
        file.name: file.read_bytes() for file in path.with_name("checkpoint").iterdir()
    }
    for source, vision in (("org/gguf", "org/gguf:F32"), ("org/tensors", "auto")):
        planned = strata.plan(source, vision=vision, device="cpu").memory["RAM"]["vision"]
        with strata.Model(source, vision=vision, device="cpu", threads=1) as model:
            assert model.plan.memory["RAM"]["vision"] == pytest.approx(planned, rel=1e-3)
    hub.repositories.clear()
    for source in ("org/gguf", "org/tensors"):
        with strata.Model(source, threads=1) as model:
            assert model.chat([scenes.said(scenes.static(40, 40))], max_tokens=1).tokens
    main(["list"])
    assert capsys.readouterr().out.count("vision tower") == 2


def test_on_a_gpu_only_a_named_tower_takes_room_that_the_model_could_use(path_of, build_shim):
    path = path_of("qwen4exp")
    device = strata.backends.NativeBackend(build_shim("RDNA3"))

    (reserve,) = {
        2**32 - b
        for where, b in strata.plan(path, device=device, vram=2**32).budgets.items()
        if where != "RAM"
    }

    def on_gpu(vision, room):
        plan = strata.plan(path, vision=vision, device=device, vram=room and room + reserve)
        label = next(iter(plan.memory))
        assert sum(plan.memory[label].values()) <= plan.budgets[label]
        return plan.memory[label]

    roomy = on_gpu("auto", None)
    assert roomy["vision"]
    tight = sum(roomy.values()) - roomy["buffers"] // 2
    assert on_gpu("auto", tight) == pytest.approx(on_gpu(None, tight) | {"vision": 0}, rel=1e-4)
    assert on_gpu(tower_of(path), tight)["vision"] == roomy["vision"]
    assert not on_gpu(tower_of(path), roomy["vision"])["vision"]
