"""Mean KL from transformers. `pytest --slow -rP tests/architectures/test_accuracy.py` shows the figures."""

import numpy as np
import pytest
from helpers import kl

import strata
from strata._devices.discovery import find_devices

BRIEF = 150  # tokens of each text, which reach into a third page of the KV cache


def measure(path, name, rows, kv, device, longest=None):
    texts = [text.first(longest) for text in kl.texts(name).values()]
    assert sum(len(text.ids) for text in texts) >= (BRIEF if longest == BRIEF else 1200)
    if rows == "prompt":
        with strata.Model(path, device=device, kv=kv, context=2048) as model:
            mean = kl.prompt_kl(model, texts)
    else:
        with kl.open_engine(
            path, kv, max_outputs=8, devices=[found.device for found in find_devices(device)[0]]
        ) as engine:
            mean = kl.decode_kl(engine, texts)
    print(f"{name} on {device}, {kv} KV, {rows} rows: mean KL {mean:.2e}")
    return mean


@pytest.mark.parametrize("rows", ["prompt", "decode"])
def test_the_numpy_backend(mini_path, rows, slow):
    longest = None if rows == "prompt" else 420 if slow else BRIEF  # its steps are slow
    assert measure(mini_path, "mini", rows, "f16", "numpy", longest) < kl.NUMPY_LIMIT


@pytest.mark.parametrize("rows", ["prompt", "decode"])
@pytest.mark.parametrize(("kv", "allowance"), [("f16", 1), ("int8", 2)])
@pytest.mark.parametrize("name", kl.CPU_LIMITS)
def test_the_cpu_backend(request, name, kv, allowance, rows, slow):
    # Decode rows have the bits of prompt rows, which test_kernels.py checks, and take far longer.
    is_long = (name != "mini" and rows == "decode") or (name, kv) == ("granite", "f16")
    if is_long and not slow:
        pytest.skip("runs with --slow")
    path = request.getfixturevalue(f"{name}_path")
    assert measure(path, name, rows, kv, "cpu") < allowance * kl.CPU_LIMITS[name]


def test_the_measure_counts_the_bucket_for_the_rest():
    text = kl.Text(np.int32([0]), np.array([[2]]), np.log([[0.5]]))
    assert text.kl(np.log([[1.0, 3.0, 4.0]])) == pytest.approx([0])
    assert text.kl(np.log([[2.0, 1.0, 1.0]])) == pytest.approx([0.5 * np.log(2) + 0.5 * np.log(2 / 3)])
