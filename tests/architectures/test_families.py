"""Each family's small seeded model against transformers and llama.cpp, on every device that is present."""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from data.convert import tiny
from data.families import seeded
from helpers import kl
from helpers.fake_device import FakeDevice
from helpers.kl import mean_kl
from helpers.rewrite import Rewrite, Tensor
from numpy.testing import assert_array_equal

import strata
from strata._binding.engine import Device, Engine, Work
from strata._gguf import open_pack
from strata._loading.heads import with_head
from strata.architectures import _describe
from strata.backends import NumpyBackend
from strata.backends._table import Table
from strata.quant import convert, dequantize

LLAMA_CPP = json.loads((seeded.HERE / "llama_cpp.json").read_text())
with np.load(seeded.HERE / "logits.npz") as stored:
    LOGITS = dict(stored)
# Each family's reference for its head; the later kind is preferred.
WITH_HEADS = {
    n: f"{n}.{kind}" for kind in ("head", "layer_head") for n in LLAMA_CPP if f"{n}.{kind}" in LOGITS
}
LIMIT = 2e-3  # of every backend but NumPy

each_family = pytest.mark.parametrize("name", LLAMA_CPP)


@pytest.fixture(params=["numpy", "cpu", "shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "shim":
        return str(request.getfixturevalue("build_shim")("RDNA3"))
    return request.getfixturevalue("gpu").device.source if request.param == "gpu" else request.param


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    @cache
    def converted(name, format="F32"):
        return convert(seeded.save(root / name, name), root / f"{name}-{format}.gguf", format=format)

    return converted


def open_engine(path, device="cpu", *, kv="f16", mtp=None):
    """`device` is a name, or a backend's table."""
    device = Table(NumpyBackend()) if device == "numpy" else device
    _, program = _describe(with_head(open_pack(path), mtp), kv)
    devices = [] if device == "cpu" else [Device(device)]
    return closing(Engine(program, context=256, max_rows=256, max_outputs=256, threads=1, devices=devices))


def limit_of(device):
    return kl.NUMPY_LIMIT if device == "numpy" else LIMIT


def prompt_logits(engine, name):
    return kl.feed(engine, engine.sequence(), seeded.prompt(name))


def decode_logits(engine, name):
    """In verification batches, which saves steps and changes no decode row."""
    sequence = engine.sequence()
    ids = seeded.prompt(name)
    return np.vstack([kl.feed(engine, sequence, ids[t : t + 8], decode=True) for t in range(0, len(ids), 8)])


def head_kl(engine, reference, positions=range(0, seeded.LENGTH, 7)):
    sequence = engine.sequence()
    ids = seeded.prompt(reference.split(".")[0])
    found = []
    for t in positions:
        if t:
            engine.step([Work(sequence, ids[len(sequence) : t])])
        found.append(kl.feed(engine, sequence, ids[t : t + 1], draft=True))
    return mean_kl(LOGITS[reference][positions], np.vstack(found))


@each_family
def test_logits_equal_those_of_transformers(path_of, name, device):
    with open_engine(path_of(name), device) as engine:
        found = [mean_kl(LOGITS[name], logits(engine, name)) for logits in (prompt_logits, decode_logits)]
    print(f"{name} on {device}: mean KL {found[0]:.1e} for prompt rows, {found[1]:.1e} for decode rows")
    assert max(found) < limit_of(device)


@each_family
def test_int8_state_stays_close(path_of, name, device):
    with open_engine(path_of(name), device, kv="int8") as engine:
        found = mean_kl(LOGITS[name], prompt_logits(engine, name))
    print(f"{name} on {device}: mean KL {found:.1e} with int8 state")
    assert found < 2 * LIMIT


@pytest.mark.parametrize("name", WITH_HEADS)
def test_heads_equal_their_references(path_of, name, device, slow):
    if "simt" in str(device) and name != "qwen35" and not slow:
        pytest.skip("runs with --slow")
    with open_engine(path_of(name), device, mtp="auto") as engine:
        found = head_kl(engine, WITH_HEADS[name])
        assert mean_kl(LOGITS[name], prompt_logits(engine, name)) < limit_of(device)
    print(f"{name} on {device}: mean KL {found:.1e} for the head")
    assert found < limit_of(device)


def test_a_head_without_an_indexer_sees_every_token_as_llama_cpp_s_does(path_of, tmp_path):
    file = Rewrite(path_of("glm-dsa"), tmp_path)
    file.tensors = {name: t for name, t in file.tensors.items() if not name.startswith("blk.3.indexer.")}
    with open_engine(file.write(), mtp="auto") as engine:
        found = head_kl(engine, "glm-dsa.head")
    print(f"glm-dsa: mean KL {found:.1e} for the head without its indexer")
    assert found < LIMIT


@each_family
def test_llama_cpp_s_converter_writes_the_same_model(path_of, name, tmp_path):
    """Its tensors are ours, so our file with its keys is its file."""
    pack = open_pack(path_of(name))
    theirs = LLAMA_CPP[name]
    assert pack.tensors.keys() == theirs["tensors"].keys()
    for key, (shape, fingerprint) in theirs["tensors"].items():
        tensor = pack.tensors[key]
        assert tensor.shape == tuple(shape), key
        assert tiny.fingerprint(dequantize(tensor.read(), "F32")) == pytest.approx(fingerprint, abs=1e-5), key
    file = Rewrite(pack.paths[0], tmp_path)
    for key, expected in theirs["metadata"].items():
        assert np.asarray(file.keys[key]).tolist() == expected, key
    file.keys = {"general.architecture": seeded.architecture(name), **theirs["metadata"]}
    with open_engine(file.write(), "numpy") as engine:
        assert mean_kl(LOGITS[name], prompt_logits(engine, name)) < kl.NUMPY_LIMIT


def without_input(index):
    return lambda step: replace(
        step, inputs=(*step.inputs[:index], step.inputs[index][:, :0], *step.inputs[index + 1 :])
    )


def reversed_weight(op, axis):
    """The op, with its first weight's rows or floats the other way round."""
    weight = op.weights[0]
    data = np.flip(weight.data.view(np.float32), axis).copy().view(np.uint8)
    return replace(op, weights=(replace(weight, data=data), *op.weights[1:]))


def shifted_values(step):
    """Rolling queries and keys alike keeps the scores, and moves the part of a key that is its value."""
    q, k, *others = step.inputs
    q = np.roll(q.reshape(len(q), -1, k.shape[1]), 32, -1).reshape(q.shape)
    return replace(step, inputs=(q, np.roll(k, 32, -1), *others))


def same(unchanged):
    return unchanged


# The family, the kind of op, and what is done to such ops and to their steps.
FAULTS = {
    "a softmax for the sigmoids": ("glm4moe", "route", lambda op: replace(op, sigmoid=False), same),
    "no bias on the routes": ("glm4moe", "route", lambda op: replace(op, weights=(None,) * 4), same),
    "heads that are not grouped": ("qwen3next", "gated_delta", lambda op: replace(op, grouped=False), same),
    "another head's matrix": (
        "glm-dsa",
        "project",
        lambda op: reversed_weight(op, 1) if op.grouped else op,
        same,
    ),
    "other columns": ("glm-dsa", "join", lambda op: reversed_weight(op, 2) if op.weights[0] else op, same),
    "indexer heads of equal weight": ("glm-dsa", "select", same, without_input(2)),
    "no selection": ("glm-dsa", "attend", same, without_input(3)),
    "values from the wrong end of the latent": ("glm-dsa", "attend", same, shifted_values),
    "YaRN without its scale": ("qwen3moe", "angles", lambda op: replace(op, scale=1), same),
    "a window that is one too long": (
        "gpt-oss",
        "attend",
        lambda op: replace(op, window=op.window * 21 // 20),
        same,
    ),
    "no sinks": ("gpt-oss", "attend", lambda op: replace(op, weights=(None,) * 4), same),
    "no limit on the SwiGLU": ("gpt-oss", "experts", lambda op: replace(op, limit=1e9), same),
    "no biases on the experts": (
        "gpt-oss",
        "experts",
        lambda op: replace(op, weights=(*op.weights[:3], None)),
        same,
    ),
    "silu for gelu": ("gemma3", "experts", lambda op: replace(op, gelu=False), same),
    "routing across groups": ("deepseek2", "route", lambda op: replace(op, in_groups=False), same),
    "queries that do not grow": ("mistral3", "angles", lambda op: replace(op, growth=0), same),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_exceeds_the_limit_tenfold(path_of, fault):
    name, kind, change_op, change_step = FAULTS[fault]

    class Faulty(NumpyBackend):
        ops_version = NumpyBackend.ops_version

        def prepare(self, op):
            if op.kind != kind:
                return None
            kernel = super().prepare(change_op(op))
            return lambda step: kernel(change_step(step))

    with open_engine(path_of(name), Table(Faulty())) as engine:
        found = mean_kl(LOGITS[name], prompt_logits(engine, name))
    print(f"{fault}: mean KL {found:.1e}")
    assert found > 10 * LIMIT


def test_a_backend_of_version_1_0_gets_no_op_that_it_would_get_wrong(path_of):
    class Older(NumpyBackend):
        def prepare(self, op):
            return super().prepare(op)

    with strata.Model(path_of("gpt-oss"), device=Older(), kv="f16", context=256) as model:
        assert model.plan.ops["cpu"] == {"attend": 2, "experts": 2}
        assert mean_kl(LOGITS["gpt-oss"], model.logits(seeded.prompt("gpt-oss"))) < LIMIT


@pytest.mark.parametrize(
    "name",
    [
        "qwen3moe",
        "qwen3next",
        "qwen35moe",
        "glm4moe",
        "glm-dsa",
        "deepseek2",
        "gpt-oss",
        "gemma4",
        "minimax-m2",
    ],
)
def test_experts_that_a_device_lacks_run_on_the_host(path_of, name):
    experts = sum(t.nbytes for t in open_pack(path_of(name)).tensors.values() if "_exps" in t.name)
    with open_engine(path_of(name), roomy := FakeDevice(), mtp="auto") as engine:
        capacity = roomy.used + 2 * engine.bytes_for(256) - experts // 2
    with open_engine(path_of(name), device := FakeDevice(capacity), mtp="auto") as engine:
        assert mean_kl(LOGITS[name], decode_logits(engine, name)) < LIMIT
    assert min(device.counts["hits"], device.counts["misses"]) > 0
    assert device.violations == []


@each_family
def test_two_devices_share_a_family_s_layers(path_of, name):
    devices = [Device(FakeDevice()), Device(FakeDevice())]
    with strata.Model(path_of(name), device=devices, kv="f16", context=256, mtp="auto") as model:
        first, second = (kinds["norm"] for kinds in list(model.plan.ops.values())[:2])
        assert first >= second / 4  # a prompt skips the last layer's experts, so the second takes more
        assert mean_kl(LOGITS[name], model.logits(seeded.prompt(name))) < LIMIT


@each_family
@pytest.mark.parametrize("format", ["F32", "Q8_0"])
def test_drafts_forks_and_saved_sessions_change_no_reply(path_of, name, format, tmp_path):
    options = {"max_tokens": 12, "temperature": 0, "logit_bias": {tiny.END: -100}}
    with strata.Model(path_of(name, format), device="cpu", threads=1) as model:
        session = model.session(**options)
        session.chat("A question that is longer than the budget of the indexer, and than one page.")
        session.save(tmp_path / "saved")
        expected = session.fork().chat("More", decoder=None).tokens
        drafted = session.fork().chat(
            "More", decoder=strata.SpeculativeDecoder("mtp" if name in WITH_HEADS else "lookup", drafts=3)
        )
        assert drafted.tokens == expected
        assert drafted.usage.drafted_tokens > 0 or name not in WITH_HEADS
    with strata.Model(path_of(name, format), device="cpu", threads=1) as model:
        restored = model.load_session(tmp_path / "saved").chat("More", **options)
        assert restored.tokens == expected
        assert restored.usage.cached_tokens > 64


def test_latent_attention_keeps_one_latent_for_each_token(path_of):
    with open_engine(path_of("glm-dsa")) as engine:
        halves = 3 * (64 + 32)
        indexer_floats = 2 * 64
        assert engine.page_bytes == 64 * (2 * halves + 4 * indexer_floats)


def fuse_delta_inputs_by_key_head(file):
    for stem in file.stems("attn_gate"):
        qkv, gate = (file.tensors.pop(stem + name).data for name in ("attn_qkv", "attn_gate"))
        parts = [part.reshape(2, -1, qkv.shape[-1]) for part in (*np.split(qkv, [64, 128]), gate)]
        file.tensors[stem + "ssm_in"] = Tensor("F32", np.concatenate(parts, 1).reshape(-1, qkv.shape[-1]))


def separate_delta_inputs(file):
    file.separate("attn_qkv_gate", "attn_qkv", 10 * 32, "attn_gate")
    file.separate("ssm_beta_alpha", "ssm_beta", 6, "ssm_alpha")
    del file.keys["qwen35.attention.recurrent_layers"]
    file.keys["qwen35.full_attention_interval"] = 3


def fuse_attention_inputs(file):
    file.fuse("attn_qkv", "attn_q", "attn_k", "attn_v")
    for stem in file.stems("attn_q.bias"):
        biases = [file.tensors.pop(f"{stem}attn_{part}.bias").data for part in "qkv"]
        file.tensors[stem + "attn_qkv.bias"] = Tensor("F32", np.concatenate(biases))


def keep_unused_tensors(file):
    """An indexer in a layer that shares one, and the head's own copies of the embeddings."""
    file.tensors |= {
        n.replace("blk.0.", "blk.1."): t for n, t in file.tensors.items() if "blk.0.indexer" in n
    }
    file.tensors["blk.3.nextn.embed_tokens"] = file.tensors["token_embd"]
    file.tensors["blk.3.nextn.shared_head_head"] = file.tensors["output"]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3next", fuse_delta_inputs_by_key_head),
        ("qwen35", separate_delta_inputs),
        ("glm4moe", fuse_attention_inputs),
        ("glm-dsa", keep_unused_tensors),
    ],
)
def test_other_spellings_of_published_files(path_of, name, change, tmp_path):
    file = Rewrite(path_of(name), tmp_path)
    change(file)
    with open_engine(file.write(), mtp="auto") as engine, open_engine(path_of(name), mtp="auto") as usual:
        assert_array_equal(prompt_logits(engine, name), prompt_logits(usual, name))


@pytest.mark.parametrize("name", ["qwen35", "glm-dsa"])
def test_a_head_in_a_file_of_its_own(path_of, name, tmp_path):
    trunk = Rewrite(path_of(name), tmp_path)
    head = Rewrite(path_of(name), tmp_path)
    head.tensors = {key: trunk.tensors.pop(key) for key in head.tensors if key.startswith("blk.3.")}
    head.write("mtp-model.gguf")
    with open_engine(trunk.write(), mtp="auto") as engine:
        assert head_kl(engine, f"{name}.head", range(1, seeded.INDEXER_BUDGET, 9)) < LIMIT
    with pytest.raises(strata.ModelFileError, match="cannot be converted by itself"):
        strata.Model(tmp_path / "model.gguf", mtp=seeded.save(tmp_path / "checkpoint", name))


def test_yarn_lengthens_the_context(path_of, tmp_path):
    file = Rewrite(path_of("qwen2"), tmp_path)
    file.keys["qwen2.context_length"] = 128
    with strata.Model(file.write(), device="cpu") as model:
        assert model.context == 4 * 128


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("qwen2", {"rope.scaling.type": "longrope"}, "'longrope' is not supported"),
        ("qwen2", {"rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ("qwen2", {"rope.freq_base": 1.0}, "above 1"),
        ("qwen3next", {"ssm.group_count": 4}, "cannot share 4 key heads"),
        ("glm4moe", {"expert_gating_func": 1}, "not sigmoids"),
        ("glm4moe", {"expert_weights_norm": False}, "add up to 1"),
        ("glm4moe", {"expert_group_count": 3}, "divides"),
        ("deepseek2", {"attention.key_length_mla": 0}, "get a newer file"),
        ("gemma4", {"attention.shared_kv_layers": 1}, "no layer of its kind"),
        ("glm-dsa", {"attention.indexer.types": [False, True, True]}, "first layer has no indexer"),
        (
            "glm-dsa",
            {"attention.indexer.types": [True, True, True]},
            "blk.1.indexer.attn_k.weight is missing",
        ),
        ("glm-dsa", {"attention.key_length_mla": 16}, "attn_k_b.weight has shape"),
    ],
)
def test_a_file_that_would_run_wrongly_is_refused(path_of, name, keys, cause, tmp_path):
    file = Rewrite(path_of(name), tmp_path)
    file.keys |= {f"{name}.{key}": value for key, value in keys.items()}
    with pytest.raises(strata.ModelFileError, match=cause):
        strata.Model(file.write(), device="cpu")


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"rope_parameters": {"type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ("qwen3moe", {"norm_topk_prob": None}, "norm_topk_prob"),
        ("qwen3moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen35", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("gpt-oss", {"swiglu_limit": 5}, "swiglu_limit"),
        ("gemma3", {"query_pre_attn_scalar": 100}, "query_pre_attn_scalar"),
        ("glm4moe", {"attention_bias": False}, "unexpected tensors"),
        ("glm-dsa", {"indexer_types": ["full"]}, "indexer_types"),
    ],
)
def test_a_checkpoint_that_gguf_cannot_hold_is_refused(name, settings, cause, tmp_path):
    config, tensors = seeded.load(name)
    with pytest.raises(strata.ModelFileError, match=cause):
        convert(tiny.save(tmp_path / "model", config | settings, tensors), tmp_path / "model.gguf")
