"""Where a model's weights, state and buffers go, within the memory of the GPUs and of the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from textwrap import wrap
from typing import Any, NoReturn

from strata._binding.engine import PAGE_TOKENS, StepRoom
from strata._devices.discovery import Found, distinct_labels
from strata._devices.footprint import Footprint, MemoryEstimator
from strata._errors import OutOfMemoryError
from strata._loading import commit
from strata._support.sizes import show_bytes

PARTS = {
    "dense": "dense weights",
    "experts": "experts",
    "state": "KV and state",
    "buffers": "buffers",
    "ngrams": "n-gram table",
}
OUTPUTS = 64  # rows of logits in a step
# The rows of a prompt's step:
HOST_ROWS = 512  # on the CPU, which gains nothing from more
RESIDENT_ROWS = 6144  # enough to fill a GPU, where longer steps would cost it some experts
LONG_ROWS = 16384  # that the plan gives buffers for, if the GPU has the room
MOST_ROWS = 32768  # where experts are missing, since each step makes one pass over those
KEPT_ROWS = 4096  # that KV leaves room for, if it can; with fewer, that pass takes longer than the compute
FEWEST_ROWS = 256
# A prompt's missing experts arrive in two stages that take turns, each a twelfth larger than a layer's.
STAGE_LAYERS = 2 * (1 + 1 / 12)
STEP_STATES = 4  # recurrent blocks of one step: before it, after it, and the two snapshots of a turn
USABLE_RAM = 0.9  # the rest is for the process itself, and the system
# Of a step on two GPUs. Both work in all of its slices but the first and the last, so it has many.
SLICED_ROWS = 8 * LONG_ROWS
WINDOW_SLICES = 4  # sliding layers hold a whole step's rows until it ends, so their steps cannot be so long
SNAPSHOTS = 8  # of recurrent state, that are planned for beside a sequence of the whole context


@dataclass(frozen=True, slots=True)
class Plan:
    """Bytes with the context full. Until then, experts use the part of a GPU that is planned for state.

    `memory` maps each place (a GPU's name, "RAM" or "disk") to the bytes there of "dense", "experts",
    "state", "buffers" and "ngrams", and with a vision tower of "vision". `budgets` has what each GPU and
    "RAM" may hold. `ops` maps each device, and "cpu", to how many ops of each kind it runs. Devices choose at
    load, so only a Model's plan has that.
    """

    context: int
    threads: int
    memory: Mapping[str, Mapping[str, int]]
    budgets: Mapping[str, int]
    notes: Sequence[str] = ()
    ops: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    def __str__(self) -> str:
        labels = PARTS | {"vision": "vision tower"}
        rows = {
            label: [parts.get(part, 0) for parts in self.memory.values()] for part, label in labels.items()
        }
        rows["total"] = [sum(parts.values()) for parts in self.memory.values()]
        rows["budget"] = [self.budgets.get(place, 0) for place in self.memory]
        width = max(12, *(len(place) + 2 for place in self.memory))
        lines = [f"{self.context:,} tokens of context, {self.threads} threads", ""]
        lines.append(" " * 14 + "".join(place.rjust(width) for place in self.memory))
        for label, sizes in rows.items():
            if any(sizes):
                cells = (show_bytes(size) if size else "-" for size in sizes)
                lines.append(f"{label:<14}" + "".join(cell.rjust(width) for cell in cells))
        if set(self.ops) - {"cpu"}:
            lines.append("")
            for device, kinds in self.ops.items():
                counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
                lines += wrap(f"Ops on {device}: {counts or 'none'}.", 100, subsequent_indent="  ")
        return "\n".join([*lines, *([""] if self.notes else []), *self.notes])


@dataclass(frozen=True, slots=True)
class Limits:
    context: int
    context_is_firm: bool  # else it shrinks to fit
    threads: int
    ram: int
    free_ram: int  # what other processes leave of it
    free_commit: int | None  # see commit.py


def _parts(**sizes: int) -> dict[str, int]:
    return {part: sizes.get(part, 0) for part in PARTS}


def _longest(limits: Limits, need: Footprint, room: int, option: str) -> int:
    """The context, given the bytes that state may take."""
    left = room - need.state(0)
    fits = max(0, left // need.page * PAGE_TOKENS if need.page else limits.context * (left >= 0))
    least = limits.context if limits.context_is_firm else 1
    if fits < least:
        advice = f"{fits:,} tokens: lower `context`, or raise" if fits else "not enough for one token: raise"
        raise OutOfMemoryError(
            f"a context of {least:,} tokens needs {show_bytes(need.state(least))} of state. With "
            f"{show_bytes(limits.ram)} of RAM there is room for {show_bytes(room)}, "
            f"which is {advice} {option}"
        )
    return min(limits.context, fits)


def plan_host(estimator: MemoryEstimator, limits: Limits) -> tuple[Plan, dict[str, Any]]:
    """The plan, and the arguments of `Engine` that carry it out."""
    need = estimator.measure()
    # Weights are mapped, so the system can page them; state gets a quarter even if they do not all fit.
    state_limit = max(int(USABLE_RAM * limits.ram) - need.dense - need.experts, limits.ram // 4, 1)
    buffers = HOST_ROWS * need.host_row + OUTPUTS * need.output
    allowed = commit.private_memory(limits.free_commit, [], state_limit + buffers) - buffers
    option = "`ram`" if allowed == state_limit else commit.REMEDY
    state_limit = max(allowed, 1)
    context = _longest(limits, need, state_limit, option)
    state = need.state(context)
    dense = min(need.dense, max(0, limits.ram - state - buffers))
    experts = min(need.experts, max(0, limits.ram - state - buffers - dense))
    memory = {
        "RAM": _parts(dense=dense, experts=experts, state=state, buffers=buffers),
        "disk": _parts(dense=need.dense - dense, experts=need.experts - experts, ngrams=need.table),
    }
    paging = ["Weights that do not fit in RAM are read from disk as they are needed, which is slow."]
    notes = paging if dense + experts < need.dense + need.experts else []
    plan = Plan(context, limits.threads, memory, {"RAM": limits.ram}, notes)
    return plan, {"state_limit": state_limit, "max_rows": HOST_ROWS}


def plan_encoder(
    estimator: MemoryEstimator, limits: Limits, gpu: Found | None, rows: int, outputs: int
) -> tuple[Plan, int]:
    """For a program without experts, on one device. Also gives the bytes that its state may take."""
    need = estimator.measure()
    results = outputs * need.output
    host_buffers = rows * need.host_row + results
    if gpu is None:
        room = max(int(USABLE_RAM * limits.ram) - need.dense - host_buffers, limits.ram // 4, 1)
        context = _longest(limits, need, room, "`ram`")
        memory = {"RAM": _parts(dense=need.dense, state=need.state(context), buffers=host_buffers)}
        return Plan(context, limits.threads, memory, {"RAM": limits.ram}), room
    buffers = (rows + outputs) * need.row + results  # the engine keeps a second set for small steps
    room = gpu.info.available - need.dense - buffers
    if room <= need.page:
        raise OutOfMemoryError(
            f"{gpu.label} has {show_bytes(gpu.info.available)} to use, and needs "
            f'{show_bytes(need.page - room)} more. Raise `vram`, or pass device="cpu"'
        )
    context = _longest(limits, need, room, "`vram`")
    memory = {
        gpu.label: _parts(dense=need.dense, state=need.state(context), buffers=buffers),
        "RAM": _parts(buffers=host_buffers),
    }
    budgets = {gpu.label: gpu.info.available, "RAM": limits.ram}
    return Plan(context, limits.threads, memory, budgets, [f"{gpu.label} is {gpu.info.name}."]), room


class _Gpu:
    def __init__(self, found: Found, label: str, need: Footprint, first_op: int) -> None:
        self.found = found
        self.label = label
        self.need = need
        self.first_op = first_op
        self.budget = found.info.available
        self.room = self.budget - need.dense - OUTPUTS * need.output
        if self.page_room() < need.page:
            self._refuse()

    def _refuse(self) -> NoReturn:
        lacking = self.need.page - self.page_room()
        raise OutOfMemoryError(
            f"{self.label} has {show_bytes(self.budget)} to use, and needs {show_bytes(lacking)} more: "
            f"the dense weights alone take {show_bytes(self.need.dense)}. Raise `vram`, close other programs "
            'on the GPU, take a smaller quantization, or pass device="cpu"'
        )

    def buffers(self, rows: int, streaming: bool) -> int:
        return rows * self.need.row + streaming * int(STAGE_LAYERS * self.need.widest_layer)

    def page_room(self, rows: int = FEWEST_ROWS) -> int:
        return self.room - self.buffers(rows, True) - STEP_STATES * self.need.recurrent

    def spare(self, context: int, rows: int) -> int:
        """What is left with every expert resident."""
        state = self.need.state(context) + SNAPSHOTS * self.need.recurrent
        return self.room - self.buffers(rows, False) - state - self.need.experts

    def most_rows(self, context: int, alone: bool) -> int:
        """Larger steps are faster, until their buffers crowd out the experts, or idle the other GPU."""
        if self.need.experts and self.spare(context, 0) < 0:
            most = MOST_ROWS
        else:
            most = LONG_ROWS if alone and self.spare(context, LONG_ROWS) >= 0 else RESIDENT_ROWS
        return _rows_in(self.page_room(0), self.need.row, most)

    def slice_rows(self, context: int) -> int:
        """Short slices keep two GPUs busy, but each must outlast its own pass over the missing experts."""
        missing = max(0, -self.spare(context, KEPT_ROWS)) / max(self.need.experts, 1)
        rows = KEPT_ROWS
        while rows < min(missing, 1) * LONG_ROWS:
            rows *= 2
        return rows

    def kept_rows(self, context: int) -> int:
        """Those of a step when the context is full. Buffers get half the room, or more if KV leaves it."""
        room = self.page_room(0)
        beside_state = _rows_in(room - self.need.state(context), self.need.row, LONG_ROWS)
        return max(beside_state, _rows_in(room // 2, self.need.row, KEPT_ROWS))


def _rows_in(room: int, row: int, most: int) -> int:
    return max(FEWEST_ROWS, min(most, room // row // FEWEST_ROWS * FEWEST_ROWS))


def _share_out(estimator: MemoryEstimator, devices: Sequence[Found], context: int) -> list[_Gpu]:
    """Two GPUs read a prompt at the slower one's pace. So they share the work, unless then less fits."""
    if len(devices) == 1:
        return [_Gpu(devices[0], devices[0].label, estimator.measure(), 0)]
    first, second = devices

    def cut_at(op: int) -> list[_Gpu]:
        return [
            _Gpu(first, first.label, estimator.measure(0, op), 0),
            _Gpu(second, distinct_labels(devices)[1], estimator.measure(op), op),
        ]

    def hold_all(gpus: list[_Gpu]) -> bool:
        return all(gpu.spare(context, KEPT_ROWS) >= 0 for gpu in gpus)

    share = first.info.available / (first.info.available + second.info.available)
    by_bytes = cut_at(estimator.cut(share))
    try:
        by_work = cut_at(estimator.cut_by_work(share))
    except OutOfMemoryError:
        return by_bytes
    return by_bytes if hold_all(by_bytes) and not hold_all(by_work) else by_work


def _sliced(estimator: MemoryEstimator, rows: int) -> tuple[int, int]:
    """The rows of a step and of its slices on two GPUs, which have room for `rows`."""
    if any(op.kind == "attend" and op.parameters.get("window") for op in estimator.ops):
        return rows, max(FEWEST_ROWS, rows // WINDOW_SLICES)
    return SLICED_ROWS, rows


def plan_gpus(
    estimator: MemoryEstimator, limits: Limits, devices: Sequence[Found]
) -> tuple[Plan, dict[str, Any]]:
    """The plan, and the arguments of `Engine` that carry it out."""
    devices, commit_notes = commit.share_with_gpus(limits.free_commit, devices)
    need, gpus = estimator.measure(), _share_out(estimator, devices, limits.context)
    shared_with_gpus = sum(gpu.budget for gpu in gpus if gpu.found.info.integrated)
    ram = max(0, min(int(USABLE_RAM * limits.ram), limits.free_ram) - shared_with_gpus)
    private = commit.private_memory(limits.free_commit, devices, ram)
    most_rows = min(limits.context, *(gpu.most_rows(limits.context, len(gpus) == 1) for gpu in gpus))
    most_rows = _rows_in(min(most_rows * need.host_row, private // 4), need.host_row, MOST_ROWS)
    rows = min(most_rows, *(gpu.kept_rows(limits.context) for gpu in gpus))
    if len(gpus) > 1:  # the engine cuts a step into slices of one size
        most_rows = rows = min(rows, max(gpu.slice_rows(limits.context) for gpu in gpus))
    host_buffers = (
        most_rows * need.host_row + 2 * OUTPUTS * need.output
    )  # prompts and decoding each have logits
    page_rooms = [max(gpu.page_room(rows), gpu.need.page) for gpu in gpus]
    pages_on_gpus = min(room // max(gpu.need.page, 1) for gpu, room in zip(gpus, page_rooms, strict=True))
    state_room = need.state(pages_on_gpus * PAGE_TOKENS) + max(0, private - host_buffers) // 2
    context = _longest(limits, need, state_room, "`vram` or `ram`" if private == ram else commit.REMEDY)

    memory, spilled = {}, 0
    for gpu, page_room in zip(gpus, page_rooms, strict=True):
        outside = max(0, gpu.need.state(context) - gpu.need.state(0) - page_room)
        state = gpu.need.state(context) - outside
        buffers = gpu.buffers(rows, gpu.spare(context, rows) < 0)
        experts = min(gpu.need.experts, max(0, gpu.room - state - buffers))
        buffers += OUTPUTS * need.output
        memory[gpu.label] = _parts(dense=gpu.need.dense, experts=experts, state=state, buffers=buffers)
        spilled += outside
    missing = need.experts - sum(parts["experts"] for parts in memory.values())
    expert_ram = max(1, ram - host_buffers - spilled)
    # With room for all, the host keeps a copy of those on the GPUs too, so that evicting one is free.
    in_ram = need.experts if missing and need.experts <= expert_ram else min(missing, expert_ram)
    on_disk = max(0, missing - in_ram)
    expert_pinned = max(1, private - host_buffers - spilled)
    memory["RAM"] = _parts(experts=in_ram, state=spilled, buffers=host_buffers)
    memory["disk"] = _parts(experts=on_disk, ngrams=need.table)

    notes = [f"{gpu.label} is {gpu.found.info.name}." for gpu in gpus] + commit_notes
    for gpu in gpus:
        if size := gpu.found.info.for_display:
            notes.append(f"{gpu.label} drives a display, for which {show_bytes(size)} more is left free.")
    if missing:
        notes.append(
            f"With the context full, {1 - missing / need.experts:.0%} of the experts are resident. "
            "The others take the room of unused KV, and of the buffers between prompts."
        )
    if missing and expert_pinned < in_ram:
        notes.append(
            f"The system lets only {show_bytes(private)} be pinned, which cannot hold the experts. "
            "Those that do not fit reach the GPU more slowly."
        )
    if on_disk:
        notes.append("Some experts are read from disk as they are needed, which is slow: more RAM helps.")
    if spilled:
        notes.append(f"KV past {pages_on_gpus * PAGE_TOKENS:,} tokens lies in RAM, which is slower.")
    budgets = {gpu.label: gpu.budget for gpu in gpus} | {"RAM": limits.ram}
    # Cached prefixes may have the room that no expert wants, and else compete for a part of the rest.
    wanted = need.state(context) + SNAPSHOTS * need.recurrent
    spare = sum(
        max(gpu.spare(context, rows), (page_room - wanted) // 4, 0)
        for gpu, page_room in zip(gpus, page_rooms, strict=True)
    )
    step_rows, slice_rows = (most_rows, most_rows) if len(gpus) == 1 else _sliced(estimator, most_rows)
    options = {
        "state_limit": wanted + spare,
        "max_rows": step_rows,
        "slice_rows": slice_rows,
        "expert_ram": expert_ram,
        "expert_pinned": expert_pinned,
        "devices": [
            replace(
                gpu.found.device,
                first_op=gpu.first_op,
                page_limit=gpu.found.device.page_limit or page_room,
            )
            for gpu, page_room in zip(gpus, page_rooms, strict=True)
        ],
    }
    if len(gpus) == 1:
        options["step_room"] = StepRoom(gpus[0].page_room(0), need.row, rows)
    return Plan(context, limits.threads, memory, budgets, notes), options
