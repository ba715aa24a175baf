"""The HIP backend, host side included, on the SIMT shim. Families other than RDNA3 run with --slow."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from helpers import kl, shim
from helpers.fake_device import holding
from helpers.shim import AS_AMD, AS_HOPPER
from helpers.systems import link_or_copy, linux_only

import strata
from strata._binding.engine import Device
from strata._binding.native import library_name
from strata._cli import main
from strata._devices import discovery, first_use, self_test, tuning
from strata._devices.conformance.cases import cases
from strata.testing import check_backend


@pytest.fixture(params=shim.FAMILIES)
def library(request, build_shim, slow):
    if request.param != "RDNA3" and not slow:
        pytest.skip("runs with --slow")
    return str(build_shim(request.param))


def test_the_backend_conforms(library, slow):
    checks = ["op/*", "model/*", "state/*/model", "invariance/model"]
    report = check_backend(Device(library, AS_AMD), checks=checks + ["state/*", "invariance/*"] * slow)
    assert {each.name for each in report.results if each.status == "declined"} <= {
        "op/ngram_embed",  # its table stays on disk
        "invariance/ngram_embed",
    }


def test_hopper_s_launch_shapes_conform(build_shim):
    """That GPU also has NVIDIA's int8 tensor cores."""
    checks = "op/project Q?_K", "op/project, *", "op/experts*", "op/attend int8 (10*", "model/logits"
    assert not check_backend(Device(str(build_shim("RDNA3")), AS_HOPPER), checks=checks).failures


def test_the_kl_limit_holds_with_offload(library, mini_path):
    device, text = holding(Device(library), 0.35), kl.texts("mini")["medium"].first(150)
    with strata.Model(mini_path, device=device, kv="f16", context=256, mtp=None) as model:
        assert kl.prompt_kl(model, [text]) < kl.CPU_LIMITS["mini"]
        assert model.stats.missed_routes
    with kl.open_engine(mini_path, max_outputs=8, devices=[device]) as engine:
        assert kl.decode_kl(engine, [text.first(40)]) < kl.CPU_LIMITS["mini"]


@pytest.mark.parametrize("options", ["", "no-graphs"])
def test_misses_are_served_while_the_launch_queue_is_full(build_shim, mini_path, options):
    """Steps this short go through the mailbox, and are launched kernel by kernel."""
    device = holding(Device(str(build_shim("RDNA3")), options=options), 0)
    with strata.Model(mini_path, device=device, context=64) as model:
        assert len(model.generate([5, 6, 7], max_tokens=3, decoder=None).tokens) == 3
        assert model.stats.cpu_routes


@pytest.mark.parametrize("name", ["project, mixed formats", "experts, quantized"])
def test_launch_shapes_change_no_bit(build_shim, name):
    device, case = Device(str(build_shim("RDNA3"))), cases()[name]
    expected = case.run(devices=[device])
    for options in ("decode-threads=128 dense-teams=4 expert-teams=4", "decode-threads=256 expert-teams=16"):
        np.testing.assert_array_equal(case.run(devices=[replace(device, options=options)]), expected)


@pytest.fixture
def new_gpu(build_shim, cache, tmp_path, monkeypatch):
    """The shim as this machine's one AMD GPU. Calling the result breaks some part of it."""
    library = build_shim("RDNA3")
    link_or_copy(tmp_path / library_name("hip"), library)
    fields = Device.fields
    monkeypatch.setattr(
        Device,
        "fields",
        lambda self: fields(replace(self, source=str(library)) if self.source == "hip" else self),
    )
    for module in (discovery, first_use):
        monkeypatch.setattr(module, "DIRECTORY", tmp_path)
    for name, small in {"WIDTH": 256, "PROMPT_ROWS": 16, "ROUNDS": 1}.items():
        monkeypatch.setattr(tuning, name, small)
    with shim.Runtime(library) as runtime:
        yield runtime.break_


def test_a_new_gpu_is_examined_once(new_gpu, mini_path, cache, monkeypatch, caplog):
    with strata.Model(mini_path, context=64) as model:
        assert "hip:0" in model.plan.ops
    (kept,) = (cache / "cards").iterdir()
    examined = []
    monkeypatch.setattr(self_test, "fallbacks_for", lambda gpu: examined.append(gpu) or [])
    strata.Model(mini_path, context=64).close()
    assert not examined
    kept.write_bytes(kept.read_bytes()[:-1])
    strata.Model(mini_path, context=64).close()
    assert len(examined) == 1
    assert not caplog.records


@pytest.mark.parametrize(
    ("broken", "fallbacks"),
    [
        (shim.MATRIX, "plain-decode, plain-prompt, plain-attention, plain-delta"),
        (shim.DOT4 | shim.GRAPHS, "no-graphs, plain-decode"),
    ],
    ids=["matrix units", "dot4 and graphs"],
)
def test_a_wrong_kernel_is_replaced(new_gpu, mini_path, broken, fallbacks, caplog, slow):
    if broken == shim.MATRIX and not slow:
        pytest.skip("runs with --slow")
    new_gpu(broken)
    with strata.Model(mini_path, device="hip", kv="f16", context=128, mtp=None) as model:
        assert kl.prompt_kl(model, [kl.texts("mini")["medium"].first(40)]) < kl.CPU_LIMITS["mini"]
    assert f"with {fallbacks}. Please report" in caplog.text


@pytest.mark.parametrize(
    ("broken", "fallbacks"), [(shim.TRANSFER_QUEUE, "one-queue"), (shim.PINNED_READS, "no-pinning")]
)
def test_a_part_of_offload_that_fails_is_given_up(new_gpu, mini_path, broken, fallbacks, caplog, monkeypatch):
    monkeypatch.setattr(self_test, "fallbacks_for", lambda gpu: [])
    monkeypatch.setattr(tuning, "fastest_shapes", lambda device, fallbacks: [])
    new_gpu(broken)
    strata.Model(mini_path, device=f"hip:{AS_HOPPER}", context=64, mtp=None).close()
    assert f"with {fallbacks}. Please report" in caplog.text


def test_an_unusable_first_gpu_does_not_hide_the_second(new_gpu, mini_path, monkeypatch, capsys):
    new_gpu(shim.FIRST_GPU)
    assert list(strata.plan(mini_path).budgets) == ["hip:1", "RAM"]
    monkeypatch.setattr("strata._cli.doctor.CHECKS", "op/norm")
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "hip: another GPU is not used: this build has no code for SIMT shim (gfx1036" in report
    assert "STRATA_HIP=ON" in report
    for line in (
        "memory: 8.0 GiB, of which",
        "GB/s to the GPU",
        "experts are pinned where",
        "offload: right",
    ):
        assert line in report


def test_a_gpu_that_is_wrong_throughout_is_not_used(new_gpu, mini_path, caplog):
    new_gpu(shim.SQUARE_ROOT)
    with strata.Model(mini_path, context=64) as model:
        assert list(model.plan.ops) == ["cpu"]
    assert "even with plain kernels" in caplog.text


@linux_only("it describes a machine in /sys")
def test_a_gpu_without_a_backend_is_a_warning(mini_path, tmp_path, monkeypatch, caplog):
    for node, version in enumerate([0, 110000]):
        (folder := tmp_path / f"class/kfd/kfd/topology/nodes/{node}").mkdir(parents=True)
        (folder / "properties").write_text(f"simd_count 192\ngfx_target_version {version}\n")
    monkeypatch.setattr("strata._support.linux.gpus.SYSTEM", tmp_path)
    monkeypatch.setattr(discovery, "DIRECTORY", tmp_path)
    with caplog.at_level(logging.WARNING):
        assert list(strata.plan(mini_path).budgets) == ["RAM"]
    assert "an AMD GPU (gfx1100) is not used" in caplog.text
    assert "pip install . --config-settings=cmake.define.STRATA_HIP=ON" in caplog.text
