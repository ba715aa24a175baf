"""The state of sliding layers, which must stop growing at the window."""

import numpy as np
import pytest
from data.families import seeded
from helpers import kl
from helpers.fake_device import FakeDevice
from helpers.rewrite import Rewrite
from numpy.testing import assert_allclose, assert_array_equal

import strata
from strata._binding.engine import Device, Engine, Work
from strata.quant import convert

PAGE = 64
IDS = np.random.default_rng(0).integers(0, 256, 20 * PAGE).astype(np.int32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """One layer slides, and the other does not."""
    root = tmp_path_factory.mktemp("windows")
    return convert(seeded.save(root / "model", "gpt-oss"), root / "model.gguf", format="F32")


@pytest.fixture(params=["cpu", "fake"])
def engine(request, path):
    devices = [Device(FakeDevice())] if request.param == "fake" else []
    with kl.open_engine(path, threads=1, devices=devices) as engine:
        yield engine


def having(engine, length):
    sequence = engine.sequence()
    for start in range(0, length, 100):
        engine.step([Work(sequence, IDS[start : min(start + 100, length)])])
    return sequence


def next_logits(engine, sequence):
    return kl.feed(engine, sequence, IDS[len(sequence) :][:4], decode=True)


def test_only_full_layers_grow(engine):
    assert engine.page_bytes == PAGE * 2 * 2 * 64 * 2  # one layer's keys and values, of two heads, in F16
    sizes = []
    for pages in (4, 16):
        sequence = having(engine, pages * PAGE)
        assert engine.state_bytes <= engine.bytes_for(len(sequence))
        sizes.append((engine.state_bytes, sequence.export().nbytes - 4 * len(sequence)))
        del sequence
    assert np.diff(sizes, axis=0).tolist() == [[12 * engine.page_bytes] * 2]


def test_a_sequence_is_cut_back_only_as_far_as_its_window_is_held(engine):
    sequence = having(engine, 500)
    floor = sequence.floor
    assert 500 - 2 * PAGE < floor <= 500 - PAGE
    with pytest.raises(ValueError, match="can keep"):
        sequence.keep(floor - 1)
    sequence.keep(floor)
    assert_allclose(next_logits(engine, sequence), next_logits(engine, having(engine, floor)), atol=1e-3)


def test_forks_and_exports_outlive_the_pages_that_the_original_drops(engine):
    sequence = having(engine, 300)
    fork, restored = sequence.fork(), engine.restore(sequence.export())
    assert restored.floor == sequence.floor
    expected = next_logits(engine, sequence)
    engine.step([Work(sequence, IDS[304:700])])
    assert_array_equal(next_logits(engine, fork), expected)
    assert_array_equal(next_logits(engine, restored), expected)


def test_a_prompt_that_differs_far_back_gets_the_reply_of_a_cold_one(path):
    other = [*IDS[:400].tolist(), *IDS[900:1000].tolist()]
    with strata.Model(path, device="cpu", threads=1, context=1024, repeatable=True) as model:
        cold = model.generate(other, max_tokens=8, temperature=0)
        model.clear_cache()
        model.generate(IDS[:800].tolist(), max_tokens=1)
        assert model.generate(other, max_tokens=8, temperature=0).tokens == cold.tokens
        assert model.generate([*other[:400], 1, 2], max_tokens=1).usage.cached_tokens >= 400 - PAGE


def test_a_window_longer_than_the_context_hides_nothing(path, tmp_path):
    found = []
    for window in (512, 1 << 20):
        file = Rewrite(path, tmp_path)
        file.keys["gpt-oss.attention.sliding_window"] = window
        with strata.Model(file.write(f"{window}.gguf"), device="cpu", threads=1, context=256) as model:
            found.append(model.logits(IDS[:200]))
    assert_array_equal(*found)


def test_on_two_devices_a_step_has_no_more_rows_than_the_plan_has_room_for(path, monkeypatch):
    opened = {}
    initialize = Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *a, **k: (opened.update(k), initialize(*a, **k))[1])
    with strata.Model(path, device=[Device(FakeDevice()), Device(FakeDevice())], context=2048):
        assert opened["slice_rows"] < opened["max_rows"] <= 2048
