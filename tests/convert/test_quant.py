"""Block formats, against the gguf package and stored outputs of llama.cpp."""

import gguf
import numpy as np
import pytest
from helpers import DATA

import strata.quant
from strata._gguf import FORMATS
from strata.quant import dequantize, quantize

with np.load(DATA / "quant" / "llama_cpp.npz") as stored:
    LLAMA_CPP = dict(stored)
VALUES = LLAMA_CPP["values"].astype(np.float32)
SEARCHED = ["Q6_K", "Q4_K", "IQ4_NL", "Q2_0"]
TOLERANCE = {"Q8_0": 0.01, "Q6_K": 0.03, "Q4_K": 0.11, "IQ4_NL": 0.12, "Q2_0": 0.5}


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=np.float64)))


def round_trip(values, format):
    return dequantize(quantize(values, format), format)


def test_the_public_names():
    assert sorted(strata.quant.__all__) == ["convert", "dequantize", "quantize"]


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "Q2_0"])
def test_dequantize_equals_the_gguf_package(format):
    blocks = np.random.default_rng(0).integers(0, 256, (3, 41, 7 * FORMATS[format].block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format])
    found = dequantize(blocks, format)
    assert (found.dtype, found.shape) == (np.float32, expected.shape)
    finite = np.isfinite(expected)  # a random scale is now and then infinite
    np.testing.assert_array_equal(found[finite], expected[finite])


def test_q2_0_equals_llama_cpp():
    np.testing.assert_array_equal(dequantize(LLAMA_CPP["q2_0.blocks"], "Q2_0"), LLAMA_CPP["q2_0.weights"])


@pytest.mark.parametrize("format", ["F32", "F16", "BF16", "Q8_0"])
def test_quantize_equals_the_gguf_package(format):
    ties = np.r_[127, np.arange(31) - 15.5]
    values = np.concatenate([np.random.default_rng(0).standard_normal(1 << 16), VALUES, ties, np.zeros(32)])
    values = values.astype(np.float32).reshape(-1, 32)
    assert (
        quantize(values, format).tobytes()
        == gguf.quantize(values, gguf.GGMLQuantizationType[format]).tobytes()
    )


@pytest.mark.parametrize("format", SEARCHED)
def test_the_error_is_no_larger_than_llama_cpp_s(format):
    assert rms(round_trip(VALUES, format) - VALUES) <= LLAMA_CPP[f"error.{format}"]


@pytest.mark.parametrize("format", TOLERANCE)
def test_awkward_blocks(format):
    noise = np.random.default_rng(0).standard_normal(256)
    spike = np.eye(256)[77]
    for values in (
        np.ones(256),
        -np.ones(256),
        spike,
        -spike,
        3 + noise,
        -3 - noise,
        1e4 * noise,
        5e-3 * noise,
    ):
        assert rms(round_trip(values, format) - values) <= TOLERANCE[format] * rms(values)
    for tiny in (0, 1e-44, 1e-38, 1e-20, 1e-12):
        assert not round_trip(tiny * noise, format).any()


def test_shapes_and_layouts():
    values = VALUES.reshape(2, 128, 64).transpose(0, 2, 1)
    blocks = quantize(values, "q8_0")
    assert (blocks.dtype, blocks.shape) == (np.uint8, (2, 64, 136))
    np.testing.assert_array_equal(blocks, quantize(values.tolist(), "Q8_0"))
    np.testing.assert_array_equal(dequantize(blocks[:, ::2], "Q8_0"), dequantize(blocks, "Q8_0")[:, ::2])
    np.testing.assert_array_equal(dequantize(blocks.tobytes(), "Q8_0"), dequantize(blocks, "Q8_0").ravel())
    assert round_trip(np.zeros((0, 256)), "Q4_K").shape == (0, 256)


@pytest.mark.parametrize(
    ("function", "array", "format", "error", "cause"),
    [
        (quantize, np.full(32, np.nan), "Q8_0", ValueError, "finite.*nan"),
        (quantize, np.r_[-np.inf, np.ones(31)], "Q8_0", ValueError, "finite.*-inf"),
        (quantize, np.full(4, 1e5), "F16", ValueError, "range of F16"),
        (quantize, np.full(32, 1e30), "IQ4_NL", ValueError, "range of IQ4_NL"),
        (quantize, np.ones((8, 32)), "Q4_K", ValueError, r"blocks of 256 weights.*\(8, 32\)"),
        (quantize, np.float32(1), "F32", ValueError, "last axis"),
        (quantize, np.ones(256), "IQ3_S", ValueError, "one of .*Q4_K.*not 'IQ3_S'"),
        (quantize, np.ones(32, complex), "Q8_0", TypeError, "real numbers"),
        (quantize, np.ones(32), 8, TypeError, "a name"),
        (dequantize, np.zeros(35, np.uint8), "Q8_0", ValueError, "blocks of 34 bytes"),
        (dequantize, np.zeros(34), "Q8_0", TypeError, "uint8"),
        (dequantize, np.zeros(34, np.uint8), "Q9", ValueError, "not 'Q9'"),
    ],
)
def test_wrong_arguments(function, array, format, error, cause):
    with pytest.raises(error, match=cause):
        function(array, format)
