"""The MTP head: its numbers, the forms in which users have it, and the state that it leaves."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from data.convert import tiny
from helpers import kl
from helpers.fake_device import FakeDevice
from helpers.kl import mean_kl
from helpers.rewrite import Rewrite, Tensor
from helpers.scripted import prose
from numpy.testing import assert_array_equal

import strata
from strata._binding.engine import Device, Engine, Work
from strata._gguf import open_pack
from strata._loading.heads import parse_mtp, with_head
from strata.architectures import _describe
from strata.backends import NumpyBackend
from strata.backends._table import Table
from strata.quant import quantize

pytestmark = pytest.mark.usefixtures("cache")

TEXTS = kl.texts("mini")
IDS = TEXTS["small"].ids
HEAD_LIMIT = 2e-3


def wide(name):
    with np.load(kl.DATA / "flash-next-mini" / "reference.npz") as stored:
        return kl.Text(
            TEXTS[name].ids, *(stored[f"{name}.mtp_wide_top_{key}"] for key in ("ids", "logprobs"))
        )


def head_logits(engine, ids, start=0):
    """Row t predicts the token after `ids[start + t]`. What comes before `start` is read as a prompt."""
    sequence = engine.sequence()
    found = []
    if start:
        engine.step([Work(sequence, ids[:start])])
    for token in ids[start:, None]:
        found.append(kl.feed(engine, sequence, token, draft=True))
        engine.step([Work(sequence, token, decode=True)])
    return np.vstack(found)


def drafts_of(path, mtp="auto"):
    _, program = _describe(with_head(open_pack(path), parse_mtp(mtp)), "f16")
    engine = Engine(program, context=256, threads=1)
    try:
        return head_logits(engine, IDS[:145], start=135)
    finally:
        engine.close()


@pytest.fixture(scope="module")
def expected(mini_path):
    return drafts_of(mini_path)


def test_the_head_matches_the_reference_and_agrees_with_the_trunk(mini_path):
    divergences = []
    agrees = []
    with kl.open_engine(mini_path, threads=1) as engine:
        for name, text in TEXTS.items():
            logits = head_logits(engine, text.ids)
            divergences.append(wide(name).kl(logits))
            agrees.append(logits.argmax(1) == text.top_ids[:, 0])
    divergence = np.concatenate(divergences).mean()
    agreement = np.concatenate(agrees).mean()
    print(f"the head: mean KL {divergence:.2e}, and the trunk's first choice at {agreement:.1%}")
    assert divergence < HEAD_LIMIT
    assert agreement >= 0.6


def test_a_prompt_fills_the_heads_state_on_numpy(mini_path):
    with kl.open_engine(mini_path, devices=[Device(Table(NumpyBackend()))]) as engine:
        assert wide("small").kl(head_logits(engine, IDS, 125), 125).mean() < kl.NUMPY_LIMIT


@pytest.mark.parametrize(
    ("declines", "declined"),
    [
        (lambda op: False, 0),
        (lambda op: op.kind == "attend" and not op.width, 2),
        (lambda op: op.kind == "select" and not op.width, 2),
        (lambda op: op.kind == "join", 2),
    ],
    ids=["nothing", "the store of keys and values", "the store of blocks", "join"],
)
def test_a_device_runs_the_head_and_declines_shared_state_as_a_whole(mini_path, declines, declined):
    with kl.open_engine(
        mini_path, context=192, devices=[Device(device := FakeDevice(declines=declines))]
    ) as engine:
        assert engine.declined_ops == declined
        assert wide("small").kl(head_logits(engine, IDS[:142], 134), 134).mean() < HEAD_LIMIT
        sequence = engine.sequence()
        sampler = engine.sampler(max_tokens=12, head=True, draft_count=3)
        engine.step([Work(sequence, IDS[:100], sampler)])
        engine.decode([sequence], [sampler])
        tokens = sampler.read(0)[0]
    assert [token.id for token in tokens] == IDS[100:112].tolist()
    assert any(token.accepted for token in tokens)
    assert device.violations == []


@pytest.fixture(scope="module")
def headless(mini_path, tmp_path_factory):
    """The model as most packs have it."""
    model = Rewrite(mini_path, tmp_path_factory.mktemp("headless"))
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if not name.startswith("blk.4.")}
    model.keys["qwen4exp.block_count"] = 4
    del model.keys["qwen4exp.nextn_predict_layers"]
    return model.write()


@pytest.fixture
def sidecar(mini_path, tmp_path):
    return Rewrite(mini_path.with_name(f"mtp-{mini_path.name}"), tmp_path)


def rename(file, old, new):
    file.tensors = {name.replace(old, new): tensor for name, tensor in file.tensors.items()}


def shared(file):
    del file.tensors["token_embd"], file.tensors["output"]
    file.separate("down_inject", "down", 32, "inject")
    file.keys["qwen4exp.nextn_shared_target_tensors"] = True
    file.keys["qwen4exp.attention.compress_ratios"] = [0, 0, 0, 4, 0]


def older(file):
    rename(file, "blk.4.nextn.hc_head_", "output_hc_")
    file.tensors["blk.4.nextn.shared_head_norm"] = file.tensors["output_hc_norm"]


def older_with_one_norm(file):
    older(file)
    del file.tensors["output_hc_norm"]


@pytest.mark.parametrize("dialect", [lambda file: None, shared, older, older_with_one_norm])
def test_sidecars_in_each_dialect(headless, sidecar, expected, dialect):
    dialect(sidecar)
    assert_array_equal(drafts_of(headless, sidecar.write()), expected)


@pytest.fixture(scope="module")
def checkpoint(mini_path):
    """The head under its Hugging Face names."""
    file = Rewrite(mini_path, None)
    ours = {n.removeprefix("blk.4."): t.floats() for n, t in file.tensors.items() if n.startswith("blk.4.")}
    ours |= {name: values - 1 for name, values in ours.items() if name.endswith("norm")}
    layer = {f"self_attn.{part}_proj": ours[f"attn_{part}"] for part in "qkv"}
    layer |= {f"self_attn.{part}_norm": ours[f"attn_{part}_norm"] for part in "qk"}
    layer |= {f"self_attn.indexer.{part}_layernorm": ours[f"indexer.{part}_norm"] for part in "qk"}
    layer |= {f"mlp.shared_expert.{part}_proj": ours[f"ffn_{part}_shexp"] for part in ("gate", "up", "down")}
    layer |= {
        "self_attn.o_proj": ours["attn_output"],
        "self_attn.indexer.index_qk_proj": np.vstack([ours["indexer.q_proj"], ours["indexer.k_proj"]]),
        "mlp.gate": ours["ffn_gate_inp"],
        "mlp.shared_expert_gate": ours["ffn_gate_inp_shexp"],
    }
    theirs = {f"layers.0.{name}": values for name, values in layer.items()}
    theirs["fc_embedding"], theirs["fc_hidden"] = np.hsplit(ours["nextn.eh_proj"], 2)
    theirs["pre_fc_norm_embedding"] = ours["nextn.enorm"]
    theirs["pre_fc_norm_hidden"] = ours["nextn.hnorm"]
    for mixer, stem, down in (
        ("layers.0.attn_hyper_connection", "hc_attn_", "down_inject"),
        ("layers.0.mlp_hyper_connection", "hc_ffn_", "down_inject"),
        ("hyper_connection_mixer", "nextn.hc_head_", "down"),
    ):
        parts = {"hc_norm": ours[stem + "norm"], "input_mix_weight_up": ours[stem + "up"]}
        parts["input_mix_weight_down"], parts["block_inject_weight"] = np.vsplit(ours[stem + down], [32])
        theirs |= {f"{mixer}.{name}": values for name, values in parts.items() if values.size}
    return {f"mtp.{name}.weight": values for name, values in theirs.items()} | {
        "mtp.layers.0.mlp.experts.gate_up_proj": np.hstack([ours["ffn_gate_exps"], ours["ffn_up_exps"]]),
        "mtp.layers.0.mlp.experts.down_proj": ours["ffn_down_exps"],
    }


def test_a_gguf_with_checkpoint_names_keeps_its_experts(headless, sidecar, checkpoint, expected):
    sidecar.keys = {"general.architecture": "qwen4exp-mtp"}
    sidecar.tensors = {}
    for name, values in checkpoint.items():
        format = "Q8_0" if ".experts." in name else "F32" if values.ndim == 1 else "BF16"
        sidecar.tensors[name.removesuffix(".weight")] = Tensor(format, quantize(values, format))
    path = sidecar.write()
    assert mean_kl(expected, drafts_of(headless, path)) < HEAD_LIMIT
    assert with_head(open_pack(headless), path).head["ffn_down_exps.weight"].path == path
    with pytest.raises(strata.ModelFileError, match="an MTP head, not a model"):
        strata.Model(path)


def whole_checkpoint(folder, checkpoint):
    """Three shards, of which the first holds none of the head."""
    tensors = {}
    for i, (name, values) in enumerate(checkpoint.items()):
        if i % 2 == 0:
            tensors[f"model.layers.{i}.weight"] = np.zeros(4, np.float32)
        tensors[name] = values
    return tiny.save(folder, {}, tensors, shards=3, dtype="F32")


def test_safetensors_are_converted_once(headless, checkpoint, expected, tmp_path, cache):
    (tmp_path / "head").mkdir()
    tiny.save_safetensors(alone := tmp_path / "head" / "mtp.safetensors", checkpoint, "F32")
    for source in (alone, alone.parent, whole_checkpoint(tmp_path / "whole", checkpoint)):
        assert mean_kl(expected, drafts_of(headless, source)) < HEAD_LIMIT
        events = []
        with_head(open_pack(headless), source, events.append)
        assert events == []
    assert len(list(cache.rglob("*.gguf"))) == 3


def downloads(hub):
    return [path.rpartition("/")[2] for verb, path in hub.requests if verb == "GET" and "/resolve/" in path]


def test_only_the_heads_shards_come_from_the_hub(headless, checkpoint, expected, hub, tmp_path):
    folder = whole_checkpoint(tmp_path / "whole", checkpoint)
    hub.repositories["org/whole"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    found = drafts_of(headless, "org/whole")
    assert mean_kl(expected, found) < HEAD_LIMIT
    assert downloads(hub)[1:] == [f"model-0000{i}-of-00003.safetensors" for i in (2, 3)]
    hub.repositories.clear()
    assert_array_equal(drafts_of(headless, "org/whole"), found)


def test_a_sidecar_comes_from_the_hub(headless, sidecar, expected, hub):
    others = ("m-Q8_0.gguf", "MTP/mtp-m-Q8_0.gguf", "MTP/mtp-m-shared-Q4_K_M.gguf")
    files = dict.fromkeys(others, b"") | {"MTP/mtp-m-shared-Q8_0.gguf": sidecar.write().read_bytes()}
    hub.repositories |= {"org/pack": files, "org/bare": {"m-Q8_0.gguf": b""}}
    for name, cause in (("org/pack", "several files match"), ("org/bare", "it holds no MTP head")):
        with pytest.raises(strata.ModelFileError, match=cause):
            drafts_of(headless, name)
    for _ in range(2):
        assert_array_equal(drafts_of(headless, "org/pack:shared-Q8_0"), expected)
        hub.repositories.clear()
    assert downloads(hub) == ["mtp-m-shared-Q8_0.gguf"]


def placed(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, path)


@pytest.mark.parametrize(
    "where", ["Q8_0/mtp-m.gguf", "Q8_0/m-MTP-Q8_0.gguf", "Q8_0/MTP/a.gguf", "MTP/mtp-m.gguf"]
)
def test_a_sidecar_is_found_near_the_model(headless, sidecar, tmp_path, where):
    path = placed(headless, tmp_path / "Q8_0" / "m.gguf")
    assert not with_head(open_pack(path), "auto").head
    placed(sidecar.write(), tmp_path / where)
    with strata.Model(path, threads=1) as model:
        decoder = strata.SpeculativeDecoder("mtp", drafts=3)
        assert (
            model.generate(IDS[:100], max_tokens=12, temperature=0, decoder=decoder).usage.accepted_tokens > 0
        )


def change(name, how):
    return lambda file: file.tensors.update(
        {name: file.tensors[name]._replace(data=how(file.tensors[name].data))}
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda file: file.keys["tokenizer.ggml.tokens"].reverse(), "another vocabulary"),
        (lambda file: file.keys.update({"general.architecture": "qwen35moe"}), "its architecture is"),
        (lambda file: rename(file, "blk.4.", "blk.48."), "a trunk of 4 layers"),
        (lambda file: file.tensors.pop("blk.4.attn_q"), "attn_q.weight is missing"),
        (lambda file: file.tensors.pop("blk.4.nextn.eh_proj"), "it holds none"),
        (change("blk.4.ffn_up_exps", lambda data: data[:8]), "ffn_up_exps.weight has shape"),
        (change("token_embd", lambda data: data[::-1].copy()), "embeddings are another model's"),
    ],
)
def test_another_models_head_is_refused_if_named_and_else_skipped(headless, sidecar, caplog, fault, cause):
    fault(sidecar)
    head = sidecar.write("mtp-m.gguf")
    path = placed(headless, sidecar.folder / "m.gguf")
    with pytest.raises(strata.ModelFileError, match=f"mtp-m.gguf: not an MTP head for m.gguf: .*{cause}"):
        strata.Model(path, mtp=head)
    assert not with_head(open_pack(path), "auto").head
    assert cause in caplog.text


def test_safetensors_of_another_shape_are_refused(headless, checkpoint, tmp_path):
    narrow = checkpoint | {"mtp.fc_hidden.weight": np.zeros((128, 128), np.float32)}
    tiny.save_safetensors(tmp_path / "mtp.safetensors", narrow)
    with pytest.raises(strata.ModelFileError, match=r"mtp\.fc_hidden\.weight' has shape"):
        strata.Model(headless, mtp=tmp_path)


def test_what_cannot_be_a_head_or_take_one(headless, sidecar, tmp_path):
    (runtime := tmp_path / "mtp" / "rt").mkdir(parents=True)
    (runtime / "experts.bin").touch()
    for folder in (runtime, runtime.parent):
        with pytest.raises(strata.ModelFileError, match=r'another engine.*mtp="unsloth/'):
            strata.Model(headless, mtp=folder)
    with pytest.raises(strata.ModelFileError, match="no such file"):
        strata.Model(headless, mtp=tmp_path / "absent.gguf")
    with pytest.raises(TypeError, match="mtp must be"):
        strata.Model(headless, mtp=True)
    with pytest.raises(strata.ModelFileError, match="none for the llama architecture"):
        strata.Model(tiny.save(tmp_path / "llama", *tiny.load("llama")), mtp=sidecar.write())


def test_state_serves_only_the_head_that_it_was_made_with(headless, sidecar, tmp_path):
    first = sidecar.write("first.gguf")
    change("blk.4.attn_k", lambda data: data[::-1].copy())(sidecar)
    heads = [first, sidecar.write("second.gguf"), None]

    def cached(mtp, **options):
        with strata.Model(headless, mtp=mtp, threads=1, **options) as model:
            if options:
                return model.generate(IDS, max_tokens=1).usage.cached_tokens
            return model.load_session(tmp_path / "a").chat("Two", max_tokens=1).usage.cached_tokens

    for maker in (first, None):
        with strata.Model(headless, mtp=maker, threads=1) as model:
            session = model.session(system=prose(model, 50))
            session.prefill()
            session.save(tmp_path / "a")
        assert [cached(head) > 0 for head in heads] == [head == maker for head in heads]
    assert [cached(head, cache_dir=tmp_path / "prefixes") > 0 for head in heads * 2] == [False] * 3 + [
        True
    ] * 3


def test_an_op_that_the_engine_refuses_is_reported_with_the_models_path(mini_path, monkeypatch):
    def faulty(*arguments):
        file, program = _describe(*arguments)
        program.instructions[0] = replace(program.instructions[0], parameters={"scale": np.inf})
        return file, program

    monkeypatch.setattr("strata._loading.loader._describe", faulty)
    with pytest.raises(strata.ModelFileError, match=rf"{mini_path.name}: op 0 .* is invalid"):
        strata.Model(mini_path)
