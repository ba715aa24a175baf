"""`check_backend` passes our own backends, and catches planted faults."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT
from helpers.native import build_backend

import strata
from strata.backends import Backend, NativeBackend, NumpyBackend
from strata.backends._table import KINDS
from strata.testing import check_backend

TOY = ROOT / "examples" / "c-backend" / "toy.c"


def statuses(report):
    return {result.name: result.status for result in report.results}


def failed(backend, checks, **options):
    return [result.name for result in check_backend(backend, checks=checks, raises=False, **options).failures]


class Faulty(Backend):
    """Takes one kind of op. `fault(op, step, compute)` stands in for its kernel."""

    ops_version = NumpyBackend.ops_version

    def __init__(self, kind, fault):
        self.kind, self.fault = kind, fault

    def prepare(self, op):
        compute = NumpyBackend().prepare(op)
        return (lambda step: self.fault(op, step, compute)) if op.kind == self.kind else None


def test_the_numpy_backend_keeps_its_own_state():
    check_backend("numpy", checks=["state/*", "model/*"])


def test_the_full_size_checks_pass_on_the_cpu(slow):
    check_backend(
        "cpu", checks="flash-next/*" if slow else ["flash-next/project, hyper up", "flash-next/route"]
    )


@pytest.mark.parametrize("kind", sorted(set(KINDS.values()) - {"gather"}))
def test_one_wrong_value_in_any_op_is_caught(kind):
    def fault(op, step, compute):
        compute(step)
        has_no_decode_rows = kind in ("input", "attend_all")
        if (len(step.out) if has_no_decode_rows else step.decode_rows) > 1 and op.width:
            step.out[1, -1] += 1 if kind == "select" else 1e-2 * np.linalg.norm(step.out[1])

    name = {"embed": "embed Q4_K", "project": "project Q4_K", "experts": "experts, floats"}.get(kind, kind)
    name = {"rotate": "rotate halves", "attend": "attend f16 (2, 2, 20, False)"}.get(kind, name)
    name = {"gelu": "gelu, biased", "attend_all": "attend_all (3, 32)"}.get(kind, name)
    assert failed(Faulty(kind, fault), f"op/{name}") == [f"op/{name}"]


def without(**fields):
    return lambda op, step, compute: NumpyBackend().prepare(replace(op, **fields))(step)


def with_spans(**fields):
    return lambda op, step, compute: compute(replace(step, spans=[replace(s, **fields) for s in step.spans]))


def drops_the_last_columns(op, step, compute):
    x = step.inputs[0].copy()
    x[:, x.shape[1] // 32 * 32 :] = 0
    compute(replace(step, inputs=(x,)))


def ignores_the_stride(op, step, compute):
    x = step.inputs[0]
    compute(replace(step, inputs=(np.lib.stride_tricks.as_strided(x, strides=(4 * x.shape[1], 4)),)))


def takes_the_first_rows(op, step, compute):
    step.out[:] = step.inputs[0][: len(step.out)]


def writes_to_the_old_state(op, step, compute):
    compute(step)
    for span in step.spans:
        span.state_in[:] = span.state_out


def takes_spans_backwards(op, step, compute):
    compute(replace(step, spans=step.spans[::-1]))


def keeps_state_of_its_own():
    """By the tokens of the last step, which an export does not carry."""
    seen = {}

    def fault(op, step, compute):
        spans = [replace(s, state_in=seen.get(s.state_in.ctypes.data, 0 * s.state_in)) for s in step.spans]
        compute(replace(step, spans=spans))
        seen.update({span.state_out.ctypes.data: span.state_out.copy() for span in spans})

    return fault


def depends_on_company(op, step, compute):
    compute(step)
    step.out[:] *= np.float32(1 + 2e-7 * (len(step.out) > 1))


@pytest.mark.parametrize("precision", ["full", "reduced"])
@pytest.mark.parametrize(
    ("kind", "fault", "check"),
    [
        ("project", without(scale=0.72), "op/project Q8_0"),
        ("project", without(accumulate=False), "op/project, mixed formats"),
        ("project", drops_the_last_columns, "op/project F16"),
        ("project", lambda op, step, compute: step.out.fill(np.nan), "op/project Q8_0, small"),
        ("project", lambda op, step, compute: 1 / 0, "op/project Q8_0, small"),
        ("silu", lambda op, step, compute: None, "op/silu"),
        ("norm", ignores_the_stride, "op/norm"),
        ("rotate", without(adjacent=False), "op/rotate neighbours"),
        ("attend", without(scale=0.066), "op/attend int8 (9, 3, 64, False)"),
        ("gated_delta", with_spans(replay=0), "state/keep/gated_delta, grouped"),
        ("convolve", with_spans(tentative=False), "state/keep/convolve"),
        ("convolve", writes_to_the_old_state, "state/fork/convolve"),
        ("convolve", takes_spans_backwards, "state/snapshot/convolve"),
        ("convolve", keeps_state_of_its_own(), "state/export/convolve"),
        ("gather", takes_the_first_rows, "model/decoding"),
        ("experts", without(accumulate=False), "model/logits"),
        ("project", without(scale=-1), "model/decoding"),
        ("norm", depends_on_company, "invariance/norm"),
    ],
)
def test_a_planted_fault_is_caught(kind, fault, check, precision):
    assert failed(Faulty(kind, fault), check, precision=precision) == [check]


@pytest.mark.parametrize(
    "edit",
    [
        ("if (mails) mailed[k] = -1;", ""),
        ("] += mailbox->output[", "] = mailbox->output["),
        ("if (!missed) continue;", "if (missed >= 0) continue;"),
    ],
    ids=["mails its own experts too", "overwrites its own share", "never posts"],
)
def test_a_fault_in_offloading_is_caught(edit, tmp_path):
    (source := tmp_path / "toy.c").write_text(TOY.read_text().replace(*edit))
    toy = NativeBackend(build_backend(source, strata.get_include(), tmp_path / "toy.so"))
    assert failed(toy, ["model/logits", "model/offloaded experts"]) == ["model/offloaded experts"]


def test_half_precision_passes_only_as_reduced():
    def in_half(op, step, compute):
        weights = op.weights[0].floats().astype(np.float16).astype(np.float32)
        step.out[:] = op.scale * step.inputs[0] @ weights.T

    backend, check = Faulty("project", in_half), "op/project Q6_K"
    assert (failed(backend, check), failed(backend, check, precision="reduced")) == ([check], [])


def test_two_devices_share_the_model_and_each_runs_the_ops(tmp_path):
    library = build_backend(TOY, strata.get_include(), tmp_path / "toy.so")
    pair = [NativeBackend(library, index) for index in range(2)]
    assert statuses(check_backend(pair, checks=["op/project F16", "model/offloaded experts"])) == {
        "op/project F16 on a toy:0": "passed",
        "op/project F16 on a toy:1": "passed",
        "model/offloaded experts": "passed",
    }


def test_the_report_tells_what_ran_and_how_fast():
    backend = Faulty("silu", lambda op, step, compute: compute(step))
    report = check_backend(backend, checks=["op/silu", "op/norm"], timed=True)
    assert statuses(report) == {"op/norm": "declined", "op/silu": "passed"}
    assert min(*report.results[1].seconds, *report.results[1].cpu_seconds) > 0
    assert str(report).endswith("the CPU's speed)\nFaulty: 1 passed, 0 failed, 1 declined")


def test_failing_or_doing_nothing_raises():
    with pytest.raises(AssertionError, match=r"op/silu: FAILED, .*ZeroDivisionError"):
        check_backend(Faulty("silu", lambda *_: 1 / 0), checks="op/silu")
    with pytest.raises(AssertionError, match="0 passed"):
        check_backend(Faulty("silu", None), checks="op/norm")
    with pytest.raises(ValueError, match=r"the groups are op/\*"):
        check_backend("cpu", checks="ops/*")
    with pytest.raises(ValueError, match="precision"):
        check_backend("cpu", precision="half")
