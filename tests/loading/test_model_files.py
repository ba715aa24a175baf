"""flash-next-mini written again in the ways that publishers write models, and in ways that are wrong."""

from pathlib import Path

import numpy as np
import pytest
from helpers import kl
from helpers.rewrite import Rewrite, Tensor
from helpers.systems import linux_only
from numpy.testing import assert_allclose, assert_array_equal

import strata
from strata._gguf import open_pack
from strata.quant import quantize

TEXT = kl.texts("mini")["small"]


@pytest.fixture
def mini(mini_path, tmp_path):
    return Rewrite(mini_path, tmp_path)


def logits(path, device="cpu"):
    with strata.Model(path, device=device, kv="f16") as model:
        return model.logits(TEXT.ids)


@pytest.fixture(scope="module")
def expected(mini_path):
    return logits(mini_path)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_files(mini, expected, small_first_shard):
    last = mini.write(split_max_tensors=29, small_first_shard=small_first_shard)
    assert len(open_pack(last).paths) > 3
    assert_array_equal(logits(last), expected)
    assert_array_equal(logits(mini.folder), expected)


def test_separate_tensors(mini, expected):
    mini.separate("down_inject", "down", 32, "inject")
    mini.separate("attn_qkv_gate", "attn_qkv", 1024, "attn_gate")
    mini.separate("ssm_beta_alpha", "ssm_beta", 4, "ssm_alpha")
    del mini.keys["qwen4exp.attention.recurrent_layers"]  # packs with these names predate the key
    assert_array_equal(logits(mini.write()), expected)


def test_fused_tensors(mini, expected):
    mini.fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
    mini.fuse("attn_qkv", "attn_q", "attn_k", "attn_v")
    assert_array_equal(logits(mini.write()), expected)


def test_no_draft_head_and_the_ngram_table_in_a_file_of_its_own(mini, expected):
    table = {"per_layer_token_embd": mini.tensors.pop("per_layer_token_embd")}
    mini.tensors = {name: tensor for name, tensor in mini.tensors.items() if not name.startswith("blk.4.")}
    mini.keys["qwen4exp.block_count"] -= mini.keys.pop("qwen4exp.nextn_predict_layers")
    path = mini.write()
    mini.keys = {"general.architecture": "qwen4exp"}
    mini.tensors = table
    mini.write("ple-model.gguf")
    assert_array_equal(logits(path), expected)


def test_a_type_for_each_tensor(mini):
    """The same values, written as F32, say what the mixed file should give."""
    mini.separate("attn_qkv_gate", "attn_qkv", 1024, "attn_gate")
    rng = np.random.default_rng(0)
    for name, tensor in mini.tensors.items():
        if tensor.format == "Q8_0":
            values = tensor.floats()
            choices = ["F32", "F16", "BF16", "Q8_0", "IQ4_NL"] + ["Q4_K", "Q6_K"] * (
                values.shape[-1] % 256 == 0
            )
            format = str(rng.choice(choices))
            mini.tensors[name] = Tensor(format, quantize(values, format))
    assert len({tensor.format for tensor in mini.tensors.values()}) == 7
    mixed = mini.write("mixed.gguf")
    mini.tensors = {name: Tensor("F32", t.floats().view(np.uint8)) for name, t in mini.tensors.items()}
    plain = logits(mini.write("plain.gguf"), "numpy")
    assert_allclose(logits(mixed, "numpy"), plain, rtol=0, atol=1e-4)

    best = np.argsort(-plain)[:, :32]
    logprobs = plain - np.logaddexp.reduce(plain.astype(float), 1, keepdims=True)
    reference = kl.Text(TEXT.ids, best, np.take_along_axis(logprobs, best, 1))
    assert reference.kl(logits(mixed)).mean() < kl.CPU_LIMITS["mini"]


def refusal(path):
    with pytest.raises(strata.ModelFileError) as caught:
        strata.Model(path)
    return str(caught.value)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        (
            "general.architecture",
            "gpt9",
            "unknown architecture 'gpt9'; strata runs bert, deepseek2, gemma3, gemma4",
        ),
        ("general.architecture", "_file", "unknown architecture '_file'"),
        ("qwen4exp.embedding_length", None, "the key qwen4exp.embedding_length is missing"),
        ("qwen4exp.ple.head_offsets", None, "the key qwen4exp.ple.head_offsets is missing"),
        ("qwen4exp.embedding_length", "256", "embedding_length is '256', and must be one whole number"),
        ("qwen4exp.expert_used_count", 4.0, "expert_used_count is 4.0"),
        ("qwen4exp.expert_used_count", True, "expert_used_count is True"),
        ("qwen4exp.attention.head_count", 0, "head_count is 0"),
        ("qwen4exp.attention.head_count", [4, 4, 2], "head_count is [4, 4, 2]"),
        ("qwen4exp.attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
        ("qwen4exp.attention.compress_ratios", [0, 0], "must be a list of at least 4"),
        ("qwen4exp.attention.compress_ratios", [0] * 5, "layer 3 no block size"),
        ("qwen4exp.attention.indexer.top_k", 130, "cannot keep 130 tokens in blocks of 4"),
        ("qwen4exp.rope.dimension_count", 300, "RoPE cannot turn 300"),
        ("qwen4exp.embedding_length", 512, "token_embd.weight has shape (4096, 256)"),
        (
            "qwen4exp.expert_count",
            8,
            "ffn_gate_inp.weight has shape (16, 256), and the metadata implies (8, 256)",
        ),
        ("qwen4exp.block_count", 4, "is not part of the qwen4exp architecture"),
        ("qwen4exp.expert_used_count", 17, "expert_used_count is 17, and must be at most the 16"),
        ("qwen4exp.ple.head_offsets", [15000] * 16, "table"),
        ("tokenizer.ggml.tokens", None, "tokenizer.ggml.tokens"),
    ],
)
def test_a_wrong_key(mini, key, value, cause):
    mini.keys = {name: old for name, old in (mini.keys | {key: value}).items() if old is not None}
    assert cause in refusal(mini.write())


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("blk.2.ssm_out", None, "the tensor blk.2.ssm_out.weight is missing"),
        ("per_layer_token_embd", None, "the tensor per_layer_token_embd.weight is missing"),
        ("blk.3.attn_k", lambda t: Tensor(t.format, t.data[:-1]), "blk.3.attn_k.weight has shape (511, 256)"),
        (
            "blk.0.ffn_up_exps",
            lambda t: Tensor(t.format, t.data[0]),
            "ffn_up_exps.weight has shape (64, 256)",
        ),
        ("output", lambda t: Tensor(t.format, t.data[:4000]), "output.weight has shape (4000, 256)"),
        ("blk.0.ssm_norm", lambda t: Tensor("I32", t.data), "type 26 (I32)"),
        (
            "blk.3.attn_q.bias",
            lambda _: Tensor("F32", np.zeros(8192, np.uint8)),
            "attn_q.bias is not part of",
        ),
    ],
)
def test_a_wrong_tensor(mini, name, change, cause):
    old = mini.tensors.pop(name, None)
    if change:
        mini.tensors[name] = change(old)
    path = mini.write()
    assert cause in (message := refusal(path))
    assert path.name in message


def test_a_vocabulary_of_another_size(mini):
    for name in ("token_embd", "output"):
        mini.tensors[name] = Tensor("Q8_0", mini.tensors[name].data[:4000])
    assert "the tokenizer has 4096 tokens, and the weights 4000" in refusal(mini.write())


@pytest.mark.parametrize("length", [10, 5000, 1 << 20, -100])
def test_a_truncated_file(mini_path, tmp_path, length):
    (tmp_path / "cut.gguf").write_bytes(mini_path.read_bytes()[:length])
    assert "truncated" in refusal(tmp_path / "cut.gguf")


def test_a_missing_shard(mini):
    last = mini.write(split_max_tensors=60)
    sorted(mini.folder.iterdir())[1].unlink()
    assert "part 2 of 3 is missing" in refusal(last)


def test_files_that_hold_no_model(mini_path, tmp_path):
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html><title>Sign in</title>")
    assert "an HTML page" in refusal(tmp_path / "page.gguf")
    assert "an MTP head, not a model" in refusal(mini_path.with_name(f"mtp-{mini_path.name}"))


def anonymous_bytes():
    lines = Path("/proc/self/smaps").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Anonymous:"))


@linux_only("it reads /proc")
def test_weights_are_mapped_and_not_copied(mini):
    """With 512 experts, so that their bytes dwarf all that a Model allocates."""
    mini.keys["qwen4exp.expert_count"] = 512
    for name, (format, data) in mini.tensors.items():
        if name.endswith(("_exps", "ffn_gate_inp")):
            mini.tensors[name] = Tensor(format, data.repeat(32, 0))
    path = mini.write()
    before = anonymous_bytes()
    with strata.Model(path, device="cpu", threads=1) as model:
        model.logits(TEXT.ids, last=1)
        assert str(path) in Path("/proc/self/maps").read_text()
        assert anonymous_bytes() - before < path.stat().st_size / 3
    assert str(path) not in Path("/proc/self/maps").read_text()
