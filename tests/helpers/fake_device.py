"""An asynchronous device with limited memory, made of NumPy and threads, that checks the engine's conduct.

It is as unhelpful as strata_backend.h allows: memory starts out and ends up as NaNs, and queued work does
not begin until an event after it is recorded. What the engine may not do is noted in `violations`.
"""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from strata._binding.native import ffi, lib
from strata.backends import NumpyBackend
from strata.backends._table import KINDS, Table, array, describe_op, describe_step, describe_weight

DEVICE, MAPPED = lib.STRATA_DEVICE_MEMORY, lib.STRATA_MAPPED_MEMORY
POISON = 0xFF
EXPERT_BYTES = 3 * 128 * 128 * 34 // 32  # in flash-next-mini
SCRATCH = 100  # bytes for each row


class DeviceError(Exception):
    """Becomes a status and a message, as a driver's error does."""


def address(pointer):
    return int(ffi.cast("uintptr_t", pointer))


def holding(device, share):
    """The device, with room for this share of flash-next-mini's 80 experts."""
    return device if share == 1 else replace(device, expert_limit=max(1, round(80 * share) * EXPERT_BYTES))


class FakeDevice(Table):
    """`hook` is called with the name of each thing that the device does, and may raise `DeviceError`."""

    def __init__(self, capacity=1 << 30, declines=lambda op: False):
        super().__init__(NumpyBackend())
        self.capacity, self._declines = capacity, declines
        self.hook = lambda name: None
        self.violations, self.counts, self.mailbox = [], Counter(), None
        self.blocks, self._released, self._lock = {}, [], threading.Lock()
        self.runs, self._events, self._numbers = {}, {}, count(1)
        self._queued = [], []
        self._threads = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

        self._export("available", lambda _: self.capacity - self.used, 0)
        self._export("allocate", self._allocate)
        self._export("release", self._release)
        self._export("discard", lambda _, run: self.runs.__delitem__(address(run)))
        self._export("close", self._close)
        for name in ("measure", "prepare", "launch", "copy", "record", "wait"):
            self._export(name, partial(self._with_status, name), lib.STRATA_BACKEND_FAILED)

    @property
    def used(self):
        with self._lock:
            return sum(len(block) for kind, block in self.blocks.values() if kind == DEVICE)

    @property
    def idle(self):
        return not any(self._queued) and not self._events

    def wait_until_idle(self):
        wait(list(self._events.values()))

    def _note(self, name):
        self.counts[name] += 1
        self.hook(name)

    def _require(self, holds, rule):
        if not holds:
            self.violations.append(rule)
            raise DeviceError(rule)

    def _with_status(self, name, _, *arguments):
        try:
            self._note(name)
            getattr(self, f"_do_{name}")(*arguments[:-1])
        except DeviceError as error:
            arguments[-1].message = str(error).encode()
            return lib.STRATA_BACKEND_FAILED
        return lib.STRATA_OK

    def _close(self, _):
        self.counts["close"] += 1
        if self.blocks or self.runs or not self.idle:
            self.violations.append("closed with memory, runs or work left over")
        for thread in self._threads:
            thread.shutdown()

    # Memory

    def _allocate(self, _, kind, size):
        if kind == DEVICE and self.used + size > self.capacity:
            return ffi.NULL
        padded = np.full(size + 64, POISON, np.uint8)
        block = padded[-padded.ctypes.data % 64 :][:size]
        with self._lock:
            self.blocks[block.ctypes.data] = kind, block
        return ffi.cast("void*", block.ctypes.data)

    def _release(self, _, kind, memory):
        with self._lock:
            allocated_as, block = self.blocks.pop(address(memory))
        if kind != allocated_as:
            self.violations.append("memory was released as another kind")
        block[:] = POISON
        self._released.append(block)  # so that its address never becomes valid again

    def _owns(self, start, size, kind=DEVICE):
        with self._lock:
            return any(
                k == kind and base <= start and start + size <= base + len(block)
                for base, (k, block) in self.blocks.items()
            )

    def _check(self, what, *arrays, kind=DEVICE):
        for values in arrays:
            size = values.itemsize + np.dot(np.subtract(values.shape, 1), values.strides)
            owned = not values.size or any(self._owns(values.ctypes.data, size, k) for k in {kind, MAPPED})
            self._require(owned, f"{what} lies outside the device's memory")

    # Queues

    def _do_copy(self, queue, direction, to, source, size):
        def copy():
            for end, hosts in (to, lib.STRATA_TO_HOST), (source, lib.STRATA_TO_DEVICE):
                right = self._owns(address(end), size, MAPPED) or self._owns(address(end), size) != (
                    direction == hosts
                )
                self._require(right, "an end of a copy is not where its direction says")
            self._note(("to device", "to host", "within device")[direction])
            ffi.memmove(to, source, size)

        self._queued[queue].append(copy)

    def _do_record(self, queue, event):
        tasks, self._queued[queue][:] = list(self._queued[queue]), []
        event[0] = next(self._numbers)
        self._events[event[0]] = self._threads[queue].submit(lambda: [task() for task in tasks])

    def _do_wait(self, event, timeout_us, reached):
        # A wait that never slept would keep the GIL from the queue's thread.
        reached[0] = bool(wait([self._events[event]], max(timeout_us, 1000) / 1e6).done)
        if reached[0]:
            self._events.pop(event).result()

    # Ops

    def _supports(self, _, op):
        return op.kind in KINDS and not self._declines(describe_op(op))

    def _do_measure(self, ops, length, rows, outputs, needs):
        for index in range(length):
            needs[index].scratch_bytes = SCRATCH * rows

    def _do_prepare(self, ops, length, run):
        run[0] = ffi.cast("void*", next(self._numbers))
        self.runs[address(run[0])] = [
            partial(self._compute, op, described := describe_op(op), self._backend.prepare(described))
            for op in ops[0:length]
        ]

    def _do_launch(self, run, batch):
        batch = ffi.new("strata_batch*", batch[0])  # only its arrays outlive the call
        self._queued[lib.STRATA_COMPUTE_QUEUE].extend(partial(op, batch) for op in self.runs[address(run)])

    def _compute(self, op, described, kernel, batch):
        self._require(self._owns(address(batch.abort), 4, MAPPED), "the abort word is not mapped")
        if batch.abort[0] or (op.flags & lib.STRATA_ON_OUTPUTS and not batch.outputs):
            return
        self.rows = batch.rows
        self._note(described.kind)
        scratch = array(op.scratch, (op.scratch_bytes,), np.uint8)
        self._require(
            len(scratch) >= SCRATCH * batch.rows * bool(self.struct.measure), "an op lacks its scratch"
        )
        self._check("scratch", scratch)
        scratch[:] = POISON
        step = describe_step(op, batch)
        self._check("a view", step.out, *step.inputs)
        self._check("a weight", *(weight.data for weight in described.weights if weight))
        for span in step.spans:
            self._check("state", span.state_in, span.state_out, *span.pages)
        if op.offload:
            self._routed_experts(op, described, step, batch)
        else:
            kernel(step)

    def _routed_experts(self, op, described, step, batch):
        slots = array(op.offload.slots, (3 * op.weights[0].count,), np.uintp).reshape(-1, 3)
        uses = array(op.offload.uses, (len(slots),), np.uint32)
        self._check("the slot table", slots, uses)
        ids, shares = np.hsplit(step.inputs[1], 2)
        np.add.at(uses, ids.astype(int), 1)
        resident = slots[ids.astype(int), 0] != 0
        self.counts.update(hits=resident.sum(), misses=(~resident).sum())
        posting = ~resident.all(1)

        mailbox = self.mailbox = op.offload.mailbox
        if not resident.all():
            self._require(self._owns(address(mailbox), ffi.sizeof(mailbox[0]), MAPPED), "an unmapped mailbox")
            self._rows(mailbox.input, step.inputs[0])[posting] = step.inputs[0][posting]
            self._rows(mailbox.routes, step.inputs[1])[posting] = np.hstack(
                [np.where(resident, -1, ids), shares]
            )[posting]
            mailbox.op = op.offload.op
            mailbox.posted += 1
            self._note("post")

        if not described.accumulate:
            step.out[:] = 0
        for expert in np.unique(ids[resident]).astype(int):
            weights = [self._in_slot(op.weights[i], slot) for i, slot in enumerate(slots[expert].tolist())]
            terms = described.weights[3]
            weights.append(terms and replace(terms, data=terms.data[:, expert : expert + 1]))
            routes = np.hstack([np.where(ids == expert, 0, -1), shares], dtype=np.float32)
            kernel = NumpyBackend().prepare(replace(described, weights=weights, accumulate=True))
            kernel(replace(step, inputs=(step.inputs[0], routes, *step.inputs[2:])))

        if not resident.all():
            deadline = time.perf_counter() + mailbox.patience_ms / 1000
            while mailbox.served != mailbox.posted and not batch.abort[0]:
                if time.perf_counter() > deadline:
                    mailbox.expired = 1
                    return
                time.sleep(1e-4)
            step.out[posting] += self._rows(mailbox.output, step.out)[posting]

    def _rows(self, pointer, like):
        rows = array(pointer, (like.size,), np.float32).reshape(like.shape)
        self._check("the mailbox", rows, kind=MAPPED)
        return rows

    def _in_slot(self, weight, slot):
        one = ffi.new("strata_weight*", weight)
        one.count, one.data = 1, ffi.cast("void*", slot)
        described = describe_weight(one)
        self._check("an expert", described.data)
        return described
