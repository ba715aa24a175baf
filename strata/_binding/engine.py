"""The handles of strata.h as Python objects."""

import hashlib
import os
import threading
from collections.abc import Sequence as SequenceOf
from contextlib import nullcontext
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata._binding.compiling import CompiledProgram
from strata._binding.native import DIRECTORY, call, ffi, lib, new
from strata._binding.program import Program
from strata._binding.sampler import Sampler
from strata._errors import BackendError, ClosedError
from strata._support.shutdown import delays_exit

Tokens: TypeAlias = NDArray[np.int32]
PAGE_TOKENS: int = lib.STRATA_PAGE_TOKENS
VERIFICATION_ROWS: int = lib.STRATA_WINDOW_ROWS


class Machine(NamedTuple):
    threads: int
    memory: int
    free_memory: int
    cpu_builds: list[str]
    free_commit: int | None


def machine() -> Machine:
    found = new("strata_machine")
    call(lib.strata_machine_describe, found)
    builds = ffi.string(found.cpu_builds).decode().split()
    return Machine(found.threads, found.memory, found.free_memory, builds, found.free_commit or None)


class BackendTable(Protocol):
    """A `strata_backend` whose functions are in Python. An exception in one waits in `failure`."""

    name: str
    struct: Any
    failure: BaseException | None


@dataclass(frozen=True, slots=True)
class Device:
    """A backend beside the CPU: a device of a native library, or a table."""

    source: str | BackendTable
    index: int = 0
    memory_limit: int = 0
    page_limit: int = 0
    expert_limit: int = 0
    first_op: int = 0
    options: str = ""

    def fields(self) -> dict[str, Any]:
        """Those of a `strata_device`. They own what they point to."""
        numbers = ("index", "memory_limit", "page_limit", "expert_limit", "first_op")
        common = {"size": ffi.sizeof("strata_device")} | {name: getattr(self, name) for name in numbers}
        if not isinstance(self.source, str):
            return common | {"backend": self.source.struct}
        texts = {"library": self.source, "options": self.options}
        return common | {name: ffi.new("char[]", os.fsencode(text)) for name, text in texts.items()}

    def describe(self) -> "DeviceInfo":
        if not isinstance(self.source, str):  # the engine would close it
            table = self.source.struct
            return DeviceInfo(self.source.name, table.available(table.self) if table.available else 0, False)
        fields, info = self.fields(), new("strata_device_info")
        call(lib.strata_device_describe, ffi.new("strata_device*", fields), info)
        name = ffi.string(info.name).decode(errors="replace") or os.path.basename(self.source)
        integrated = bool(info.flags & lib.STRATA_INTEGRATED)
        sizes = info.total_bytes, info.used_bytes, info.display_bytes, info.pinnable_bytes
        return DeviceInfo(name, info.available, integrated, *sizes)

    def measure_link(self) -> tuple[float, float]:
        """Bytes a second to a native library's device, and from it."""
        fields, link = self.fields(), new("strata_link")
        call(lib.strata_device_measure_link, ffi.new("strata_device*", fields), link)
        return link.to_device, link.to_host


class DeviceInfo(NamedTuple):
    name: str
    available: int  # 0 if it computes in the host's memory
    integrated: bool
    total: int = 0  # these are 0 unless the backend tells them
    used: int = 0
    for_display: int = 0
    pinnable: int = 0  # of the host's memory, where the system caps that


class Pinning(IntEnum):
    """How the host holds the experts that a GPU lacks."""

    NONE = lib.STRATA_NOT_PINNED
    IN_PLACE = lib.STRATA_PINNED_IN_PLACE
    AS_COPY = lib.STRATA_PINNED_AS_COPY
    REFUSED = lib.STRATA_PIN_REFUSED
    IN_PART = lib.STRATA_PINNED_IN_PART


class StepRoom(NamedTuple):
    """A GPU's memory that state and a step's buffers share, so that steps shrink as the state grows."""

    shared: int
    row: int  # bytes of buffers for one row
    fewest: int  # rows, for which state always leaves room


class StepMemory(NamedTuple):
    """In bytes. `lasting` is what the backend derives from weights, whatever the step."""

    device: int
    host: int
    lasting: int


def measure_step(program: CompiledProgram, rows: int, device: Device | None) -> StepMemory:
    """What a step of prompt rows takes, as the backend tells."""
    fields = [device.fields()] if device else []
    devices = ffi.new("strata_device[]", fields)
    config = new(
        "strata_config",
        max_rows=rows,
        max_outputs=1,
        devices=devices,
        device_count=len(fields),
        **program.fields,
    )
    memory = new("strata_step_memory")
    call(lib.strata_program_measure_step, config, memory)
    return StepMemory(memory.device_bytes, memory.host_bytes, memory.lasting_bytes)


class Sequence:
    """Tokens and their state. It is freed with its last reference, or with its engine."""

    def __init__(self, engine: "Engine", handle: Any) -> None:
        self._engine = engine
        self.handle = handle

    def __del__(self) -> None:
        self._engine.if_open(lib.strata_sequence_free, self.handle)

    def __len__(self) -> int:
        return int(lib.strata_sequence_tokens(self.handle, ffi.NULL, 0))

    @property
    def floor(self) -> int:
        """The fewest tokens that `keep` can leave."""
        return int(lib.strata_sequence_floor(self.handle))

    def tokens(self) -> Tokens:
        tokens = np.empty(len(self), np.int32)
        lib.strata_sequence_tokens(self.handle, ffi.from_buffer("int32_t[]", tokens), len(tokens))
        return tokens

    def keep(self, length: int) -> None:
        call(lib.strata_sequence_keep, self.handle, length)

    def fork(self) -> "Sequence":
        return self._engine.make_sequence(lib.strata_sequence_fork, self.handle)

    def export(self) -> NDArray[np.uint8]:
        size = ffi.new("uint64_t*")
        call(lib.strata_sequence_export, self.handle, ffi.NULL, 0, size)
        data = np.empty(size[0], np.uint8)
        call(lib.strata_sequence_export, self.handle, ffi.from_buffer(data), len(data), size)
        return data


@dataclass(slots=True)
class Work:
    """The rows that one sequence adds to a step; without `tokens`, the one that `sampler` picked last."""

    sequence: Sequence
    tokens: Tokens | None = None
    sampler: Sampler | None = None
    logits: NDArray[np.float32] | None = None  # is filled with those of the last rows
    decode: bool = False
    tentative: bool = False
    draft: bool = False  # run the draft head instead, and leave the sequence as it was
    interleaved: bool = False  # decode in steps of its own, between the layers of the other works
    snapshot_rows: SequenceOf[int] = ()
    values: NDArray[np.float32] | None = None  # a row for each negative id, or for an input each token
    upcoming: Tokens | None = None  # those of the next step, for the disk to get ready
    snapshots: list[Sequence] = field(default_factory=list)  # is filled, one for each of `snapshot_rows`

    @property
    def rows(self) -> int:
        return 1 if self.tokens is None else len(self.tokens)


def _arithmetic(cpu: str, devices: SequenceOf[Device]) -> str:
    """Names all that the bits of a repeatable engine's state depend on, besides the model."""
    builds = sorted(
        (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in DIRECTORY.glob("lib*")
    )
    names = [(device.describe().name, device.options, device.first_op) for device in devices]
    return hashlib.sha256(repr((builds, cpu, names)).encode()).hexdigest()[:12]


class Engine:
    """One thread drives an engine and its sequences, and closes it. Others interrupt it and make samplers."""

    def __init__(
        self,
        program: Program,
        *,
        context: int,
        threads: int = 0,
        max_rows: int = 512,
        max_outputs: int = 64,
        state_limit: int = 0,
        cpu: str | None = None,
        devices: SequenceOf[Device] = (),
        slice_rows: int = 0,
        repeatable: bool = False,
        expert_ram: int = 0,
        expert_pinned: int = 0,
        expert_scores: SequenceOf[float] = (),
        step_room: StepRoom | None = None,
        gives_logits: bool = True,
    ) -> None:
        self.max_rows = max_rows
        self.max_outputs = max_outputs
        self.state_limit = state_limit
        self.repeatable = repeatable
        self.gives_logits = gives_logits
        self._step_room = step_room
        self.lock = threading.RLock()  # re-entrant, because a Sequence may be collected at any point
        self.has_draft_head = program.draft_begin is not None
        self.value_width = program.value_width
        self.takes_embeddings = any(op.kind == "replace" for op in program.instructions)
        self._process = os.getpid()
        self._tables = [device.source for device in devices if not isinstance(device.source, str)]
        self._handle = None
        compiled = CompiledProgram(program)
        device_fields = [device.fields() for device in devices]
        pointers = {
            "expert_scores": ffi.new("float[]", list(expert_scores)),
            "cpu": ffi.new("char[]", cpu.encode()) if cpu else ffi.NULL,
            "devices": ffi.new("strata_device[]", device_fields),
        }
        config = new(
            "strata_config",
            threads=threads,
            context=context,
            max_rows=max_rows,
            max_outputs=max_outputs,
            state_limit=state_limit,
            device_count=len(devices),
            flags=repeatable * lib.STRATA_REPEATABLE | (not gives_logits) * lib.STRATA_NO_LOGITS,
            slice_rows=slice_rows,
            expert_ram=expert_ram,
            expert_pinned=expert_pinned,
            expert_score_count=len(expert_scores),
            **compiled.fields,
            **pointers,
        )
        handle = ffi.new("strata_engine**")
        try:
            with delays_exit() if self._tables else nullcontext():  # only a table calls back into Python
                self._call(lib.strata_engine_open, config, handle)
        except BaseException:
            lib.strata_engine_close(handle[0])
            raise
        self._handle = handle[0]
        info = self.describe()
        self.threads: int = info.threads
        self.vocabulary: int = info.vocabulary
        self.declined_ops: int = info.declined_ops
        self.page_bytes: int = info.page_bytes
        self.recurrent_bytes: int = info.recurrent_bytes
        self.interleaves = bool(info.interleaves)
        self.pinning = Pinning(info.pinning)
        self.cpu: str = ffi.string(info.cpu).decode()
        self.arithmetic = _arithmetic(self.cpu, devices) if repeatable else None
        places = ffi.new("uint32_t[]", len(program.instructions))
        call(lib.strata_engine_placement, self._handle, places, len(places))
        self.places: list[int] = list(places)  # of each op: 0 on the CPU, or 1 + its index in `devices`

    @property
    def handle(self) -> Any:
        if self._handle is None:
            raise ClosedError("the Model is closed")
        return self._handle

    def close(self) -> None:
        with self.lock:
            handle, self._handle = self._handle, None
            if handle is not None:
                lib.strata_engine_close(handle)
            self._tables = []

    def if_open(self, function: Any, *arguments: Any) -> None:
        """Call a function that never waits, on the engine's handle unless it is given arguments."""
        if os.getpid() != self._process:  # after os.fork, any lock may be held for good
            return
        with self.lock:
            if self._handle is not None:
                function(*arguments or (self._handle,))

    def _call(self, function: Any, *arguments: Any) -> None:
        try:
            call(function, *arguments)
        finally:
            for table in self._tables:
                if cause := table.failure:
                    table.failure = None
                    raise BackendError(f"the backend raised {cause!r}") from cause

    def describe(self) -> Any:
        """A `strata_engine_info`."""
        info = new("strata_engine_info")
        with self.lock:
            call(lib.strata_engine_describe, self.handle, info)
        return info

    @property
    def state_bytes(self) -> int:
        return int(self.describe().state_bytes)

    def counters(self) -> dict[str, Any]:
        """The fields of `strata_engine_info` that change."""
        info = self.describe()
        names = [name for name, _ in ffi.typeof(info[0]).fields]
        counters = names[names.index("experts") : names.index("interleaves")]
        return {name: getattr(info, name) for name in ("state_bytes", *counters)}

    def expert_scores(self) -> NDArray[np.float32]:
        scores = np.empty(self.describe().experts, np.float32)
        if len(scores):
            call(
                lib.strata_engine_expert_scores, self.handle, ffi.from_buffer("float[]", scores), len(scores)
            )
        return scores

    def bytes_for(self, tokens: int) -> int:
        """The state of a sequence of this length while it takes a step."""
        return -(-tokens // PAGE_TOKENS) * self.page_bytes + 2 * self.recurrent_bytes

    def rows_that_fit(self, unread: int) -> int:
        """The most rows of a step, while this many tokens are still to get their state."""
        if self._step_room is None:
            return self.max_rows
        shared, row, fewest = self._step_room
        free = shared - self.state_bytes - self.bytes_for(min(unread, self.max_rows))
        return min(self.max_rows, max(fewest, free // row))

    def make_sequence(self, function: Any, *arguments: Any) -> Sequence:
        handle = ffi.new("strata_sequence**")
        self._call(function, *arguments, handle)
        return Sequence(self, handle[0])

    def sequence(self) -> Sequence:
        return self.make_sequence(lib.strata_sequence_create, self.handle)

    def restore(self, data: NDArray[np.uint8]) -> Sequence:
        """The sequence that `Sequence.export` gave these bytes for."""
        return self.make_sequence(lib.strata_sequence_import, self.handle, ffi.from_buffer(data), len(data))

    def sampler(self, **arguments: Any) -> Sampler:
        """The arguments are those of `Sampler`."""
        with self.lock:
            return Sampler(self.handle, **arguments)

    def step(self, works: SequenceOf[Work]) -> None:
        structs = ffi.new("strata_work[]", len(works))
        alive: list[Any] = []
        for struct, work in zip(structs, works, strict=True):
            struct.size = ffi.sizeof("strata_work")
            struct.flags = work.decode * lib.STRATA_DECODE + work.tentative * lib.STRATA_TENTATIVE
            struct.flags += work.draft * lib.STRATA_DRAFT + work.interleaved * lib.STRATA_INTERLEAVED
            struct.sequence = work.sequence.handle
            if work.tokens is not None:
                tokens = work.tokens if work.upcoming is None else np.r_[work.tokens, work.upcoming]
                alive.append(ffi.from_buffer("int32_t[]", tokens))
                struct.tokens, struct.token_count = alive[-1], len(work.tokens)
                struct.upcoming = len(tokens) - len(work.tokens)
            if work.values is not None:
                if work.values.shape[1:] != (self.value_width,) or work.values.dtype != np.float32:
                    raise ValueError(f"values should be rows of {self.value_width} float32")
                struct.values, struct.value_rows = ffi.from_buffer("float[]", work.values), len(work.values)
            if work.logits is not None:
                struct.logits, struct.logit_rows = ffi.from_buffer("float[]", work.logits), len(work.logits)
            if work.sampler:
                struct.sampler = work.sampler.handle
            if count := len(work.snapshot_rows):
                alive.append(
                    (ffi.new("uint32_t[]", work.snapshot_rows), ffi.new("strata_sequence*[]", count))
                )
                struct.snapshot_count, (struct.snapshot_rows, struct.snapshots) = count, alive[-1]
        self._call(lib.strata_step, self.handle, structs, len(works))
        for struct, work in zip(structs, works, strict=True):
            work.snapshots = [Sequence(self, struct.snapshots[i]) for i in range(struct.snapshot_count)]

    def decode(self, sequences: SequenceOf[Sequence], samplers: SequenceOf[Sampler]) -> None:
        """Run ahead, without the GIL, until a sampler is not ready or `yield_now` is called."""
        handles = [s.handle for s in sequences], [s.handle for s in samplers]
        self._call(lib.strata_decode, self.handle, *handles, len(sequences))

    def yield_now(self) -> None:
        self.if_open(lib.strata_engine_yield)

    def abort(self) -> None:
        self.if_open(lib.strata_engine_abort)
