"""The parent's side of the sandbox: a job object limits the child's memory, and the parent keeps its time."""

import ctypes
import math
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from ctypes import byref, c_size_t, c_uint64, wintypes
from pathlib import Path

from strata._support.sandbox_child import MEMORY_STATUS, Limits
from strata._support.windows.api import Handle, check, kernel32

assert sys.platform == "win32"

CONFINEMENT = str(Path(__file__).with_name("confinement.py"))
_TIME_STATUS = MEMORY_STATUS + 1
OUT_OF_TIME = (_TIME_STATUS,)

_TERMINATE, _READ_MEMORY, _SET_QUOTA, _QUERY, _WAIT = 0x1, 0x10, 0x100, 0x400, 0x100000
_QUERY_THREAD = 0x40
_EXTENDED_LIMITS = 9
_LIMIT_MEMORY, _NO_CRASH_DIALOG, _END_WITH_PARENT = 0x100, 0x400, 0x2000
_TICK_SECONDS = 1e-7
_ENDING_MILLISECONDS = 10_000


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION"""

    _fields_ = (
        ("times", c_uint64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set_and_scheduling", c_size_t * 5),
        ("io_counters", c_uint64 * 6),
        ("process_memory", c_size_t),
        ("job_memory_and_peaks", c_size_t * 3),
    )


class _MemoryCounters(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS"""

    _fields_ = (
        ("size_and_faults", wintypes.DWORD * 2),
        ("working_set_and_pools", c_size_t * 6),
        ("committed", c_size_t),
        ("peak_committed", c_size_t),
    )


def start(command: list[str], channel: socket.socket) -> "subprocess.Popen[bytes]":
    """A socket is shared with one process, so this passes by a virtual environment's launcher."""
    environment = None
    if sys.prefix != sys.base_prefix and os.path.isfile(command[0]):  # as `multiprocessing` does it
        environment = os.environ | {"__PYVENV_LAUNCHER__": command[0]}
        command = [getattr(sys, "_base_executable", command[0]), *command[1:]]
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a pair of sockets is TCP here
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=environment,
        creationflags=subprocess.CREATE_NO_WINDOW,  # a console of its own, which Ctrl-C does not reach
    )
    assert process.stdin
    with process.stdin:  # if it closes empty, the child ends
        process.stdin.write(channel.share(process.pid))
    return process


class Warden:
    def __init__(self) -> None:
        self._handles = ExitStack()
        self._process: Handle | None = None
        self._most_memory = math.inf
        self._limits = Limits(0, math.inf)
        self._started = 0.0

    def adopt(self, process_id: int, thread_id: int) -> None:
        def keep(handle: int | None) -> Handle:
            return self._handles.enter_context(Handle(check(handle)))

        rights = _TERMINATE | _READ_MEMORY | _SET_QUOTA | _QUERY | _WAIT
        self._process = keep(kernel32.OpenProcess(rights, False, process_id))
        self._thread = keep(kernel32.OpenThread(_QUERY_THREAD, False, thread_id))
        self._job = keep(kernel32.CreateJobObjectW(None, None))
        self._base = self._committed()
        # A job that we are in may forbid it. Then `check` still keeps both limits.
        kernel32.AssignProcessToJobObject(self._job, self._process)

    def limit(self, limits: Limits) -> None:
        self._limits = limits
        self._most_memory = min(self._base + limits.memory, sys.maxsize)
        flags = _LIMIT_MEMORY | _NO_CRASH_DIALOG | _END_WITH_PARENT
        job = _JobLimits(flags=flags, process_memory=self._most_memory)
        check(kernel32.SetInformationJobObject(self._job, _EXTENDED_LIMITS, byref(job), ctypes.sizeof(job)))

    def start_clock(self) -> None:
        self._started = self._clock()

    def check(self) -> None:
        if self._process is None:
            return
        if self._committed() > self._most_memory:
            kernel32.TerminateProcess(self._process, MEMORY_STATUS)
        elif self._clock() - self._started > self._limits.seconds:
            kernel32.TerminateProcess(self._process, _TIME_STATUS)

    def close(self) -> None:
        if self._process is not None:
            kernel32.TerminateProcess(self._process, 1)
            kernel32.WaitForSingleObject(self._process, _ENDING_MILLISECONDS)  # until it holds no file
            self._process = None
        self._handles.close()

    def _committed(self) -> int:
        counters = _MemoryCounters()
        kernel32.K32GetProcessMemoryInfo(self._process, byref(counters), ctypes.sizeof(counters))
        return int(counters.committed)

    def _clock(self) -> float:
        if not self._limits.cpu_time:
            return time.perf_counter()
        created, ended, in_kernel, in_user = (c_uint64() for _ in range(4))
        kernel32.GetThreadTimes(self._thread, byref(created), byref(ended), byref(in_kernel), byref(in_user))
        return (in_kernel.value + in_user.value) * _TICK_SECONDS
