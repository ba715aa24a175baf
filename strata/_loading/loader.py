"""From a model's name and a few limits to a plan, and to a running engine."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from strata._binding.engine import Engine, Pinning, machine
from strata._binding.program import KvFormat, Program
from strata._devices.discovery import DeviceChoice, Found, distinct_labels, find_devices
from strata._devices.first_use import with_kernels_chosen
from strata._devices.footprint import MemoryEstimator
from strata._errors import BackendError, ModelFileError, OutOfMemoryError
from strata._events import Progress
from strata._gguf import Pack, open_pack
from strata._loading.head_lookup import WITH_HEADS, head_advice
from strata._loading.heads import parse_mtp, with_head
from strata._loading.hollow import hollow_folder
from strata._loading.lookup import resolve
from strata._loading.planning import (
    HOST_ROWS,
    KEPT_ROWS,
    OUTPUTS,
    Limits,
    Plan,
    plan_encoder,
    plan_gpus,
    plan_host,
)
from strata._loading.tower_planning import WithTower, plan_with_tower
from strata._loading.towers import Joined, find_tower, parse_vision
from strata._support.arguments import check_number
from strata._support.sizes import parse_bytes
from strata.architectures import _describe
from strata.architectures._file import ModelFile, Pooling

logger = logging.getLogger("strata")

LONGEST_CONTEXT = 1 << 24
_MOST_ROWS = 1 << 16  # of one step, in the engine
_SHORT_TEXT = 8  # tokens; a step has room for the results of texts this short
_NO_GPU = "The GPU is not used, since "
_PINNING_NOTES = {
    Pinning.AS_COPY: "The driver cannot pin a file, so the experts were copied into pinned RAM.",
    Pinning.REFUSED: "The driver would not pin the experts, so they reach the GPU more slowly.",
    Pinning.IN_PART: "Not all experts can be pinned, so pinned RAM holds copies of those that the GPU lacks.",
}


@contextmanager
def _naming(pack: Pack) -> Iterator[None]:
    """The engine does not know whose program it refuses."""
    try:
        yield
    except ModelFileError as error:
        raise ModelFileError(f"{pack.paths[0]}: {str(error).removeprefix(f'{pack.paths[0]}: ')}") from None


class Loader:
    """It checks its arguments at once, before any download."""

    def __init__(
        self,
        device: DeviceChoice,
        context: int | None,
        kv: KvFormat,
        vram: int | str | None,
        ram: int | str | None,
        threads: int | None,
        repeatable: bool = False,
    ) -> None:
        if kv not in ("int8", "f16"):
            raise ValueError(f'kv must be "int8" or "f16", not {kv!r}')
        if not isinstance(repeatable, bool):
            raise TypeError(f"repeatable must be True or False, not {repeatable!r}")
        if vram is not None:
            parse_bytes("vram", vram, 0)
        host = machine()
        memory = host.memory if ram is None else parse_bytes("ram", ram, host.memory)
        self._limits = Limits(
            0 if context is None else check_number("context", context, int, 1, LONGEST_CONTEXT),
            context is not None,
            host.threads if threads is None else check_number("threads", threads, int, 1, 1024),
            memory,
            host.free_memory if ram is None else memory,
            host.free_commit,
        )
        self._kv, self._repeatable = kv, repeatable
        self._gpu_is_optional = device == "auto" and vram is None
        devices, self._cpu = find_devices(device)
        self._devices = [found.within(vram) for found in devices]

    def plan(self, pack: Pack, tower: Joined | None = None) -> tuple[Program, WithTower]:
        file, program = _describe(pack, self._kv, tower.placeholder if tower else None)
        if file.pooling:
            file, program = _describe(pack, "f16")  # it keeps no state for long, so int8 would save little
            with _naming(pack):
                return program, WithTower(*self._place_pooling(file, program), {})
        limits = replace(self._limits, context=self._limits.context or min(file.context, LONGEST_CONTEXT))
        if limits.context > file.context:
            logger.warning(
                "the model was trained on %d tokens, and may degrade before %d", file.context, limits.context
            )
        place = partial(self._place, program)
        with _naming(pack):
            if tower:
                placed = plan_with_tower(tower, limits, self._devices, place)
            else:
                placed = WithTower(*place(limits, self._devices), {})
        notes = list(placed.plan.notes)
        for note in notes:
            if note.startswith(_NO_GPU):
                logger.warning("the model runs on the CPU, since %s", note.removeprefix(_NO_GPU).rstrip("."))
        if not pack.head and (architecture := pack.metadata["general.architecture"]) in WITH_HEADS:
            notes.append(f"No MTP head is used: {head_advice(architecture)}.")
        return program, placed._replace(plan=replace(placed.plan, notes=notes))

    def _place(
        self, program: Program, limits: Limits, devices: Sequence[Found]
    ) -> tuple[Plan, dict[str, Any]]:
        gpus = [found.device for found in devices if found.info.available]
        if not gpus:
            plan, options = plan_host(MemoryEstimator(program), limits)
            return plan, options | {"devices": [found.device for found in devices]}
        try:
            return plan_gpus(MemoryEstimator(program, gpus[0]), limits, devices)
        except OutOfMemoryError as error:
            if not self._gpu_is_optional:
                raise
            plan, options = plan_host(MemoryEstimator(program), limits)
            return replace(plan, notes=[*plan.notes, f"{_NO_GPU}{error}."]), options

    def _place_pooling(self, file: ModelFile, program: Program) -> tuple[Plan, dict[str, Any]]:
        both_ways = any(op.kind == "attend_all" for op in program.instructions)
        context = self._limits.context or min(file.context, file.size("pooling_max_length", file.context))
        if both_ways and context > min(file.context, _MOST_ROWS):
            raise ValueError(
                f"context must be at most {min(file.context, _MOST_ROWS)}, this model's positions"
            )
        limits = replace(self._limits, context=context)

        def on(found: Found | None) -> tuple[Plan, dict[str, Any]]:
            gpu = found if found and found.info.available else None
            rows = max(KEPT_ROWS if gpu else HOST_ROWS, context if both_ways else 0)
            outputs = rows if file.pooling is Pooling.MEAN else rows // _SHORT_TEXT
            estimator = MemoryEstimator(program, gpu.device if gpu else None)
            plan, room = plan_encoder(estimator, limits, gpu, rows, outputs)
            sizes = {"max_rows": rows, "max_outputs": outputs, "state_limit": room}
            return plan, sizes | {"devices": [found.device] if found else [], "gives_logits": False}

        try:
            return on(self._devices[0] if self._devices else None)
        except OutOfMemoryError as error:
            if not (self._gpu_is_optional and self._devices):
                raise
            logger.warning("the model runs on the CPU, since %s", error)
            return on(None)

    def _choose_kernels(self) -> None:
        try:
            self._devices = [with_kernels_chosen(found, self._repeatable) for found in self._devices]
        except BackendError as error:
            if not self._gpu_is_optional:
                raise
            logger.warning("the model runs on the CPU, since %s", error)
            self._devices = []

    def open(
        self, pack: Pack, expert_scores: Sequence[float], tower: Joined | None = None
    ) -> tuple[Engine, Plan, dict[str, Any]]:
        """Also gives the arguments for the tower's `Engine`."""
        self._choose_kernels()
        program, (plan, options, for_tower) = self.plan(pack, tower)
        with _naming(pack):
            engine = Engine(
                program,
                context=plan.context,
                threads=plan.threads,
                cpu=self._cpu,
                repeatable=self._repeatable,
                expert_scores=expert_scores,
                **{"max_outputs": OUTPUTS, **options},
            )
        labels = distinct_labels(self._devices)[: len(options.get("devices", ()))]
        ops = {label: Counter[str]() for label in [*labels, "cpu"]}
        for op, place in zip(program.instructions, engine.places, strict=True):
            ops[labels[place - 1] if place else "cpu"][op.kind] += 1
        if note := _PINNING_NOTES.get(engine.pinning):
            plan = replace(plan, notes=[*plan.notes, note])
        plan = replace(plan, ops={label: dict(kinds) for label, kinds in ops.items()})
        return engine, plan, for_tower | {"threads": plan.threads, "cpu": self._cpu}


def plan(
    source: str | os.PathLike[str],
    *,
    device: DeviceChoice = "auto",
    context: int | None = None,
    kv: Literal["int8", "f16"] = "int8",
    vram: int | str | None = None,
    ram: int | str | None = None,
    threads: int | None = None,
    mtp: str | os.PathLike[str] | None = "auto",
    vision: str | os.PathLike[str] | None = "auto",
    progress: Callable[[Progress], None] | None = None,
) -> Plan:
    """Where a `Model` with these arguments would put its parts. No weight is loaded or downloaded."""
    loader = Loader(device, context, kv, vram, ram, threads)
    head = parse_mtp(mtp)
    wanted = parse_vision(vision)
    with hollow_folder() as folder:
        model = open_pack(resolve(source, progress, folder))
        tower = find_tower(model, source, wanted, progress, folder)
        return loader.plan(with_head(model, head, progress, folder), tower)[1].plan
