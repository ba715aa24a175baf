"""From a model's name and a few limits to a plan, and to a running engine."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

from strata._binding.engine import Engine, Pinning, machine
from strata._binding.program import KvFormat, Program
from strata._devices.discovery import DeviceChoice, distinct_labels, find_devices
from strata._devices.first_use import with_kernels_chosen
from strata._devices.footprint import MemoryEstimator
from strata._errors import BackendError, ModelFileError, OutOfMemoryError
from strata._events import Progress
from strata._gguf import Pack, open_pack
from strata._loading.head_lookup import WITH_HEADS, head_advice
from strata._loading.heads import parse_mtp, with_head
from strata._loading.hollow import hollow_folder
from strata._loading.lookup import resolve
from strata._loading.planning import OUTPUTS, Limits, Plan, plan_gpus, plan_host
from strata._support.arguments import check_number
from strata._support.sizes import parse_bytes
from strata.architectures import _describe

logger = logging.getLogger("strata")

LONGEST_CONTEXT = 1 << 24
_PINNING_NOTES = {
    Pinning.AS_COPY: "The driver cannot pin a file, so the experts were copied into pinned RAM.",
    Pinning.REFUSED: "The driver would not pin the experts, so they reach the GPU more slowly.",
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
        )
        self._kv, self._repeatable = kv, repeatable
        self._gpu_is_optional = device == "auto" and vram is None
        devices, self._cpu = find_devices(device)
        self._devices = [found.within(vram) for found in devices]

    def plan(self, pack: Pack) -> tuple[Program, Plan, dict[str, Any]]:
        file, program = _describe(pack, self._kv)
        limits = replace(self._limits, context=self._limits.context or min(file.context, LONGEST_CONTEXT))
        if limits.context > file.context:
            logger.warning(
                "the model was trained on %d tokens, and may degrade before %d", file.context, limits.context
            )
        with _naming(pack):
            plan, options = self._place(program, limits)
        if not pack.head and (architecture := pack.metadata["general.architecture"]) in WITH_HEADS:
            plan = replace(plan, notes=[*plan.notes, f"No MTP head is used: {head_advice(architecture)}."])
        return program, plan, options

    def _place(self, program: Program, limits: Limits) -> tuple[Plan, dict[str, Any]]:
        gpus = [found.device for found in self._devices if found.info.available]
        if not gpus:
            plan, options = plan_host(MemoryEstimator(program), limits)
            return plan, options | {"devices": [found.device for found in self._devices]}
        try:
            return plan_gpus(MemoryEstimator(program, gpus[0]), limits, self._devices)
        except OutOfMemoryError as error:
            if not self._gpu_is_optional:
                raise
            plan, options = plan_host(MemoryEstimator(program), limits)
            logger.warning("the model runs on the CPU, since %s", error)
            return replace(plan, notes=[*plan.notes, f"The GPU is not used, since {error}."]), options

    def _choose_kernels(self) -> None:
        try:
            self._devices = [with_kernels_chosen(found, self._repeatable) for found in self._devices]
        except BackendError as error:
            if not self._gpu_is_optional:
                raise
            logger.warning("the model runs on the CPU, since %s", error)
            self._devices = []

    def open(self, pack: Pack, expert_scores: Sequence[float]) -> tuple[Engine, Plan]:
        self._choose_kernels()
        program, plan, options = self.plan(pack)
        with _naming(pack):
            engine = Engine(
                program,
                context=plan.context,
                threads=plan.threads,
                max_outputs=OUTPUTS,
                cpu=self._cpu,
                repeatable=self._repeatable,
                expert_scores=expert_scores,
                **options,
            )
        labels = distinct_labels(self._devices) if options.get("devices") else []
        ops = {label: Counter[str]() for label in [*labels, "cpu"]}
        for op, place in zip(program.instructions, engine.places, strict=True):
            ops[labels[place - 1] if place else "cpu"][op.kind] += 1
        if note := _PINNING_NOTES.get(engine.pinning):
            plan = replace(plan, notes=[*plan.notes, note])
        return engine, replace(plan, ops={label: dict(kinds) for label, kinds in ops.items()})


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
    progress: Callable[[Progress], None] | None = None,
) -> Plan:
    """Where a `Model` with these arguments would put its parts. No weight is loaded or downloaded."""
    loader = Loader(device, context, kv, vram, ram, threads)
    head = parse_mtp(mtp)
    with hollow_folder() as folder:
        model = open_pack(resolve(source, progress, folder))
        return loader.plan(with_head(model, head, progress, folder))[1]
