"""Weights in the formats that models are published in: NVFP4 with its scales, MXFP4 and FP8."""

import gguf
import numpy as np
import pytest
from data.convert import tiny
from data.families import seeded
from helpers import kl
from helpers.rewrite import Rewrite, Tensor
from numpy.testing import assert_array_equal

import strata
from strata._gguf import open_pack
from strata.backends import NumpyBackend
from strata.quant import convert, dequantize

MATRICES = ("_q", "_k", "_v", "_output", "_gate", "_up", "_down")
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = {0x00: 0, 0x01: 2**-9, 0x07: 7 * 2**-9, 0x08: 2**-6, 0x38: 1, 0x3B: 1.375, 0x7E: 448, 0xC4: -3}


def write_nvfp4_and_its_floats(name, folder):
    """Each expert has a scale of its own."""
    rng = np.random.default_rng(0)
    source = convert(seeded.save(folder / name, name), folder / "source.gguf", format="F32")
    small, plain = Rewrite(source, folder), Rewrite(source, folder)
    for stem, tensor in list(plain.tensors.items()):
        floats = tensor.floats()
        if not stem.removesuffix("_exps").endswith(MATRICES) or floats.shape[-1] % 64:
            continue
        blocks = rng.integers(0, 256, (*floats.shape[:-1], floats.shape[-1] // 64, 36), np.uint8)
        blocks[..., :4] = rng.integers(0x60, 0x70, blocks[..., :4].shape)
        blocks = blocks.reshape(*floats.shape[:-1], -1)
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
        scales = np.float32(floats.std() / values.std() * rng.uniform(0.5, 1.5, (*floats.shape[:-2], 1, 1)))
        plain.tensors[stem] = Tensor("F32", (values * scales).view(np.uint8))
        small.tensors[stem] = Tensor("NVFP4", blocks)
        small.tensors[f"{stem}.scale"] = Tensor("F32", scales.ravel().view(np.uint8))
        small.tensors[f"{stem}.input_scale"] = Tensor("F32", (7 * scales).ravel().view(np.uint8))
    return small.write("nvfp4.gguf"), plain.write("floats.gguf")


@pytest.mark.parametrize("name", ["qwen3", "qwen3moe", "gpt-oss"])
@pytest.mark.parametrize("device", ["numpy", "cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_nvfp4_tensors_are_multiplied_by_their_scales(name, device, request, tmp_path):
    limit = kl.NUMPY_LIMIT if device == "numpy" else 5e-3
    if device != "cpu":
        device = NumpyBackend() if device == "numpy" else request.getfixturevalue("gpu").device
    found = []
    for path in write_nvfp4_and_its_floats(name, tmp_path):
        with strata.Model(path, device=device, kv="f16", context=64) as model:
            found.append(model.logits(seeded.prompt(name)[:24]))
    # The median, since rounded activations may change a route.
    assert np.median([kl.mean_kl(a[None], b[None]) for a, b in zip(*found, strict=True)]) < limit


def converted(folder, config, tensors):
    return open_pack(
        convert(tiny.save(folder, config, tensors, dtype="F32"), folder / "out.gguf", format="F32")
    )


def assert_same_floats(first, second):
    assert first.tensors.keys() == second.tensors.keys()
    for name in first.tensors:
        tensors = first.tensors[name], second.tensors[name]
        assert_array_equal(*(dequantize(t.read(), t.format.name) for t in tensors), name)


def test_gpt_oss_s_experts_stay_in_mxfp4(tmp_path):
    rng = np.random.default_rng(0)
    config, plain = seeded.load("gpt-oss")
    packed = dict(plain)
    for name in (name for name in plain if name.endswith(("gate_up_proj", "down_proj"))):
        count, width, height = packed.pop(name).shape
        codes = rng.integers(0, 16, (count, height, width // 32, 32), np.uint8)
        exponents = rng.integers(118, 124, codes.shape[:-1], np.uint8)
        packed[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        packed[f"{name}_scales"] = exponents
        values = np.ldexp(FP4[codes], exponents[..., None].astype(np.int32) - 127)
        plain[name] = values.reshape(count, height, width).swapaxes(1, 2)
    pack = converted(tmp_path / "packed", config | {"quantization_config": {"quant_method": "mxfp4"}}, packed)
    assert {t.format.name for name, t in pack.tensors.items() if name.endswith("_exps.weight")} == {"MXFP4"}
    assert_same_floats(pack, converted(tmp_path / "plain", config, plain))


@pytest.mark.parametrize("in_blocks", [True, False])
def test_fp8_weights_are_multiplied_by_their_scales(in_blocks, tmp_path):
    rng = np.random.default_rng(0)
    config, plain = seeded.load("minimax-m2")
    packed = dict(plain)
    for name in (name for name in plain if "_proj." in name or ".experts." in name):
        height, width = plain[name].shape
        picks = rng.integers(0, len(FP8), (height, width))
        scales = np.float32(rng.uniform(1, 2, (-(-height // 128), -(-width // 128)) if in_blocks else (1,)))
        packed[name] = np.int8(np.uint8(list(FP8)))[picks]
        packed[f"{name}_scale_inv"] = scales
        spread = scales.repeat(128, 0).repeat(128, 1)[:height, :width] if in_blocks else scales
        plain[name] = np.float32(list(FP8.values()))[picks] * spread
    pack = converted(tmp_path / "packed", config | {"quantization_config": {"quant_method": "fp8"}}, packed)
    assert_same_floats(pack, converted(tmp_path / "plain", config, plain))
