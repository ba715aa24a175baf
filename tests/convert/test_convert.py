"""Conversion of tiny seeded checkpoints, against stored outputs of llama.cpp's converter and transformers."""

import json
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest
from data.convert import tiny

import strata
from strata._convert.vocabulary import vocabulary_metadata
from strata._errors import ModelFileError
from strata._gguf import open_pack
from strata._text import Tokenizer
from strata.quant import convert, dequantize

LLAMA_CPP = json.loads((tiny.HERE / "llama_cpp.json").read_text())
SENTENCEPIECE = tiny.HERE / "sentencepiece"


def converted(folder, format="F32"):
    return open_pack(convert(folder, folder.with_suffix(f".{format}.gguf"), format=format))


def values(tensor):
    return dequantize(tensor.read(), tensor.format.name)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def assert_equals_llama_cpp(pack, name):
    expected = LLAMA_CPP[name]["tensors"]
    assert pack.tensors.keys() == expected.keys()
    for key, (shape, fingerprint) in expected.items():
        assert pack.tensors[key].shape == tuple(shape), key
        assert tiny.fingerprint(values(pack.tensors[key])) == pytest.approx(fingerprint, abs=1e-5), key


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {name: tiny.save(root / name, *tiny.load(name)) for name in LLAMA_CPP}


@pytest.fixture
def llama(folders, tmp_path):
    return shutil.copytree(folders["llama"], tmp_path / "llama")


@pytest.mark.parametrize("name", LLAMA_CPP)
def test_tensors_and_metadata_equal_llama_cpp_s(folders, name):
    pack = converted(folders[name])
    assert_equals_llama_cpp(pack, name)
    for key, expected in LLAMA_CPP[name]["metadata"].items():
        found = pack.metadata[key]
        assert (found.tolist() if isinstance(found, np.ndarray) else found) == expected, key


@pytest.mark.parametrize("name", LLAMA_CPP)
def test_logits_equal_transformers(folders, name):
    with np.load(tiny.HERE / "logits.npz") as stored:
        expected = stored[name].astype(np.float32)
    with strata.Model(converted(folders[name]).paths[0], kv="f16", device="numpy") as model:
        np.testing.assert_allclose(model.logits(tiny.IDS), expected, atol=0.02 * expected.std())


@pytest.mark.parametrize("dtype", ["F32", "F16"])
def test_shards_and_other_float_types(tmp_path, dtype):
    config, tensors = tiny.load("mixtral")
    pack = converted(tiny.save(tmp_path / "m", config, tensors, shards=3, dtype=dtype))
    assert_equals_llama_cpp(pack, "mixtral")


def test_the_published_layout_of_flash_next(tmp_path):
    """It nests the text model beside a vision tower, and fuses the experts."""
    config, tensors = tiny.load("qwen4exp")
    for experts in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{i}.{part}_proj.weight") for i in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], 1), f"{experts}.down_proj": down}
    tensors = {name.replace("model.", "model.language_model."): array for name, array in tensors.items()}
    tensors["model.visual.pos_embed.weight"] = np.ones((4, 4), np.float32)
    config = {
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "text_config": config,
        "image_token_id": 260,
    }
    pack = converted(tiny.save(tmp_path / "m", config, tensors))
    assert_equals_llama_cpp(pack, "qwen4exp")
    assert pack.metadata["qwen4exp.ple.image_token_id"] == 260


def test_a_config_of_transformers_4(llama):
    rope = json.loads((llama / "config.json").read_text())["rope_parameters"]
    edit_json(
        llama / "config.json", rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope
    )
    assert_equals_llama_cpp(converted(llama), "llama")


def test_linear_rope_scaling_and_a_sliding_window(llama):
    edit_json(llama / "config.json", rope_parameters={"type": "linear", "factor": 4}, sliding_window=100)
    pack = converted(llama)
    assert values(pack.tensors["rope_freqs.weight"]).tolist() == [4] * 16
    assert pack.metadata["llama.context_length"] == 100


@pytest.mark.parametrize(
    ("format", "error", "narrow", "head", "mixer"),
    [
        ("F16", 1e-6, "F16", "F16", "F16"),
        ("BF16", 0, "BF16", "BF16", "BF16"),
        ("Q8_0", 0.01, "Q8_0", "Q8_0", "Q8_0"),
        ("Q6_K", 0.02, "Q8_0", "Q6_K", "Q8_0"),
        ("Q4_K", 0.1, "IQ4_NL", "Q6_K", "Q8_0"),
        ("IQ4_NL", 0.1, "IQ4_NL", "Q6_K", "Q8_0"),
        ("Q2_0", 0.4, "IQ4_NL", "Q6_K", "Q8_0"),
    ],
)
def test_formats(folders, format, error, narrow, head, mixer):
    pack = converted(folders["qwen4exp"], format)
    exact = converted(folders["qwen4exp"])
    expected = {
        "blk.0.ffn_up_exps.weight": format,
        "blk.0.ffn_down_shexp.weight": narrow,  # rows of 32
        "per_layer_token_embd.weight": "BF16" if format == "BF16" else "F16",  # rows of 16
        "output.weight": head,
        "blk.0.hc_attn_down_inject.weight": mixer,
        "blk.0.ffn_gate_inp.weight": "F32",
        "blk.0.hc_attn_norm.weight": "F32",
    }
    assert {name: pack.tensors[name].format.name for name in expected} == expected
    for name, tensor in exact.tensors.items():
        assert np.linalg.norm(values(pack.tensors[name]) - values(tensor)) <= error * np.linalg.norm(
            values(tensor)
        )


def test_sampling_defaults_and_further_end_tokens(llama):
    settings = {"temperature": 1, "top_k": 20, "top_p": 0.5, "repetition_penalty": 1.25}
    edit_json(llama / "generation_config.json", **settings, eos_token_id=[259, tiny.END])
    fields = gguf.GGUFReader(converted(llama).paths[0]).fields
    found = {key[17:]: (f.types[0].name, f.contents()) for key, f in fields.items() if "sampling" in key}
    assert found == {
        "temp": ("FLOAT32", 1),
        "top_k": ("INT32", 20),
        "top_p": ("FLOAT32", 0.5),
        "penalty_repeat": ("FLOAT32", 1.25),
    }
    assert [fields[f"tokenizer.ggml.{end}_token_id"].contents() for end in ("eos", "eot")] == [tiny.END, 259]


def test_no_end_token_is_left_out(llama):
    ends = [tiny.END, 259, 10, 11, 12]
    edit_json(llama / "generation_config.json", eos_token_id=ends)
    assert Tokenizer(converted(llama).metadata).stop_ids >= set(ends)


def test_a_large_tensor_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("strata._convert.writer._SLAB_WEIGHTS", 10_000)
    config, tensors = tiny.load("llama")
    large = {
        name: np.resize(array, (256, 16384) if "down" in name else (16384, 256))
        for name, array in tensors.items()
        if ".mlp." in name
    }
    folder = tiny.save(tmp_path / "m", config | {"intermediate_size": 16384}, tensors | large)
    tracemalloc.start()
    try:
        pack = converted(folder, "BF16")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    expected = large["model.layers.1.mlp.up_proj.weight"]
    assert peak < expected.nbytes / 4
    assert np.array_equal(values(pack.tensors["blk.1.ffn_up.weight"]), expected)


def test_progress_and_an_interruption(llama, tmp_path):
    out = tmp_path / "out" / "m.gguf"
    events = []
    convert(llama, out, progress=events.append)
    total = sum(tensor.nbytes for tensor in open_pack(out).tensors.values())
    assert {(event.stage, event.total) for event in events} == {("convert", total)}
    done = [event.done for event in events]
    assert (done[0], done[-1], done) == (0, total, sorted(done))

    def interrupt(event):
        if event.done:
            raise KeyboardInterrupt

    before = out.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        convert(llama, out, format="F16", progress=interrupt)
    assert list(out.parent.iterdir()) == [out]
    assert out.read_bytes() == before


def assert_refused(folder, cause):
    out = folder.parent / "out" / "m.gguf"
    with pytest.raises(ModelFileError, match=cause):
        convert(folder, out)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*cannot be converted"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 4}},
            "RoPE scaling of type 'dynamic'",
        ),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"hidden_size": "big"}, "hidden_size should be a positive integer"),
        ("llama", {"intermediate_size": 64}, r"gate_proj.weight' has shape \(96, 256\)"),
        ("llama", {"num_hidden_layers": 3}, "'model.layers.2.input_layernorm.weight' is missing"),
        ("llama", {"num_hidden_layers": 1}, "unexpected tensors.*model.layers.1"),
        ("granitemoe", {"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ("qwen4exp", {"output_gate_type": None}, "output_gate_type"),
        ("qwen4exp", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen4exp", {"ple_layer_ids": [1, 2]}, "at most one layer"),
        ("qwen4exp", {"layer_types": ["linear_attention"]}, "layer_types"),
    ],
)
def test_a_config_that_cannot_be_represented(folders, tmp_path, name, changes, cause):
    folder = shutil.copytree(folders[name], tmp_path / name)
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, cause)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated: it ends inside tensor"),
        ("model.safetensors", lambda data: data[:100], "truncated: it ends inside its header"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("model.safetensors", lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
        ("model.safetensors", lambda data: data.replace(b"shape", b"shope", 1), "damaged safetensors"),
        ("model.safetensors", lambda data: data.replace(b"[288,", b"[289,", 1), "disagree with the shapes"),
        ("model.safetensors", lambda data: data.replace(b'"BF16"', b'"U16" ', 1), "is U16"),
        ("model.safetensors", lambda data: data[:-2] + b"\xff\x7f", "output_norm.*finite"),
        ("model.safetensors", None, "neither model.safetensors"),
        ("config.json", lambda data: data[:-1], "config.json: not valid JSON"),
        ("config.json", None, "config.json: cannot be read"),
        ("tokenizer.json", None, "neither tokenizer.json"),
        (
            "tokenizer.json",
            lambda data: data.replace(b"{N}|", b"{N}+|"),
            "no GGUF name for the pre-tokenizer",
        ),
        ("tokenizer.json", lambda data: data.replace(b'"NFC"', b'"NFKC"'), "NFKC"),
        ("tokenizer.json", lambda data: data.replace(b'"id": 260', b'"id": 300'), "ids reach 300"),
        ("tokenizer.json", lambda data: data.replace(b'"merges"', b'"other"'), "malformed"),
    ],
)
def test_a_damaged_folder(llama, file, damage, cause):
    if damage:
        (llama / file).write_bytes(damage((llama / file).read_bytes()))
    else:
        (llama / file).unlink()
    assert_refused(llama, cause)


def test_a_missing_shard_is_named(tmp_path):
    folder = tiny.save(tmp_path / "m", *tiny.load("llama"), shards=2)
    (folder / "model-00002-of-00002.safetensors").unlink()
    assert_refused(folder, "model-00002-of-00002.safetensors: cannot be read")


def test_wrong_arguments(llama, tmp_path):
    with pytest.raises(ValueError, match="not 'Q4_K_M'"):
        convert(llama, tmp_path / "m.gguf", format="Q4_K_M")
    with pytest.raises(ValueError, match="is a folder"):
        convert(llama, tmp_path)
    with pytest.raises(ModelFileError, match="not a folder"):
        convert(llama / "model.safetensors", tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "files", [["tokenizer.model"], ["tokenizer.json"], ["tokenizer.model", "tokenizer.json"]]
)
def test_sentencepiece_vocabularies(tmp_path, files):
    expected = json.loads((SENTENCEPIECE / "expected.json").read_text())
    for file in files:
        shutil.copy(SENTENCEPIECE / file, tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", bos_token={"content": "<s>"}, eos_token="</s>")
    metadata = vocabulary_metadata(tmp_path, 421)
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    texts, scores = zip(*expected["pieces"], strict=True)
    assert keys["tokens"] == [*texts, "[PAD420]"]
    assert keys["token_type"].tolist() == [2, 3, 3] + [6] * 256 + [1] * 161 + [5]
    assert (keys["bos_token_id"], keys["eos_token_id"], keys["add_bos_token"]) == (1, 2, True)
    if "tokenizer.model" in files:
        assert keys["scores"][:420].tolist() == list(scores)
    tokenizer = Tokenizer(metadata)
    assert {text: tokenizer.encode(text, special=False) for text in expected["ids"]} == expected["ids"]


def test_a_damaged_sentencepiece_model(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes((SENTENCEPIECE / "tokenizer.model").read_bytes()[:1001])
    with pytest.raises(ModelFileError, match=r"tokenizer\.model: damaged"):
        vocabulary_metadata(tmp_path, 420)


def test_chat_templates(llama):
    def templates():
        return {k[23:]: v for k, v in vocabulary_metadata(llama, tiny.VOCABULARY).items() if "chat" in k}

    listed = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    edit_json(llama / "tokenizer_config.json", chat_template=listed)
    assert templates() == {"": "a", ".tool_use": "b", "s": ["tool_use"]}
    (llama / "chat_template.jinja").write_bytes("鱻\r\n".encode())
    assert templates() == {"": "鱻\n"}
