"""Where a vision tower goes. It is loaded at its first picture, so the plan keeps its memory free."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from strata._devices.discovery import Found
from strata._devices.footprint import MemoryEstimator
from strata._errors import OutOfMemoryError
from strata._loading.planning import Limits, Plan, plan_encoder
from strata._loading.towers import Joined

_GPU_PATCHES = 4096  # in a step of several tiles: enough to fill a GPU

Placing = tuple[Plan, dict[str, Any]]  # a plan, and the arguments of `Engine` that carry it out


class WithTower(NamedTuple):
    plan: Plan
    model_options: dict[str, Any]
    tower_options: dict[str, Any]


def plan_with_tower(
    joined: Joined,
    limits: Limits,
    devices: Sequence[Found],
    place: Callable[[Limits, Sequence[Found]], Placing],
) -> WithTower:
    """`place` plans the model. A tower that was only found takes no GPU memory that the model can use."""
    on_host = _plan(joined, limits, devices, place, None)
    gpu = devices[0] if devices and on_host.model_options.get("devices") else None
    if gpu is None or not gpu.info.available or not isinstance(gpu.device.source, str):
        return on_host  # a backend in Python serves one engine
    with suppress(OutOfMemoryError):
        on_gpu = _plan(joined, limits, devices, place, gpu)
        costs_nothing = _held(on_gpu.plan, gpu) == _held(on_host.plan, gpu)
        if on_gpu.model_options.get("devices") and (joined.was_named or costs_nothing):
            return on_gpu
    advice = "" if joined.was_named else " To give it room there, name it with vision= (or --vision)."
    note = f"The vision tower runs on the CPU, since the model fills the GPU.{advice}"
    return on_host._replace(plan=replace(on_host.plan, notes=[*on_host.plan.notes, note]))


def _held(plan: Plan, gpu: Found) -> list[int]:
    return [plan.memory.get(gpu.label, {}).get(part, 0) for part in ("experts", "state", "buffers")]


def _plan(
    joined: Joined,
    limits: Limits,
    devices: Sequence[Found],
    place: Callable[[Limits, Sequence[Found]], Placing],
    gpu: Found | None,
) -> WithTower:
    tower = joined.tower
    rows = max(tower.most_patches, _GPU_PATCHES if gpu else 0)
    outputs = rows // tower.merge**2
    estimator = MemoryEstimator(tower.program, gpu.device if gpu else None)
    own, _ = plan_encoder(estimator, replace(limits, context=rows), gpu, rows, outputs)
    sizes = {where: sum(parts.values()) for where, parts in own.memory.items()}
    ram = max(limits.ram - sizes["RAM"], limits.ram // 2)
    if gpu:
        devices = [_without(gpu, sizes[gpu.label]), *devices[1:]]
    left = replace(limits, ram=ram, free_ram=max(0, limits.free_ram - sizes["RAM"]))
    if limits.free_commit is not None:
        left = replace(left, free_commit=max(0, limits.free_commit - sum(sizes.values())))
    plan, options = place(left, devices)
    plan = replace(
        plan,
        memory={where: {**parts, "vision": sizes.get(where, 0)} for where, parts in plan.memory.items()},
        budgets={where: own.budgets.get(where, budget) for where, budget in plan.budgets.items()},
        notes=[*plan.notes, f"The vision tower is {tower.pack.paths[0].name}."],
    )
    tower_options = {"context": rows, "max_rows": rows, "max_outputs": outputs, "gives_logits": False}
    return WithTower(plan, options, tower_options | {"devices": [gpu.device] if gpu else []})


def _without(gpu: Found, taken: int) -> Found:
    limit = (gpu.device.memory_limit or gpu.info.available) - taken
    available = gpu.info.available - taken
    return Found(gpu.label, replace(gpu.device, memory_limit=limit), gpu.info._replace(available=available))
