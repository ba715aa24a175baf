"""A program as the arrays of strata.h."""

import os
from pathlib import Path
from typing import Any

from strata._binding.native import call, ffi, lib, new
from strata._binding.program import Program, Value, Weight

FLAGS = {
    name: getattr(lib, f"STRATA_{name.upper()}")
    for name in (
        "accumulate",
        "silu",
        "adjacent",
        "sigmoid",
        "grouped",
        "gelu",
        "clamped",
        "in_groups",
        "tanh",
    )
}


class CompiledProgram:
    """`fields` are those of `strata_config` that hold the program, and last as long as this."""

    def __init__(self, program: Program) -> None:
        self._buffers, self.widths = program.allocate()
        self._files: dict[Path, int] = {}
        self.ops = ffi.new("strata_op[]", len(program.instructions))
        self._constants: list[Any] = []
        for i, op in enumerate(program.instructions):
            self.ops[i] = {
                "size": ffi.sizeof("strata_op"),
                "kind": getattr(lib, f"STRATA_OP_{op.kind.upper()}"),
                "flags": sum(flag for name, flag in FLAGS.items() if op.parameters.get(name)),
                "out": self._view(op.out),
                "in": [self._view(value) for value in op.inputs],
                "weights": [self._weight(weight) for weight in op.weights],
                **{name: value for name, value in op.parameters.items() if name not in FLAGS},
            }
        self._paths = [ffi.new("char[]", os.fsencode(path)) for path in self._files]
        trunk_ops = program.draft_begin or len(self.ops)
        self.fields = {
            "files": ffi.new("char*[]", self._paths),
            "file_count": len(self._paths),
            "buffer_widths": ffi.new("uint32_t[]", self.widths),
            "buffer_count": len(self.widths),
            "ops": self.ops,
            "op_count": trunk_ops,
            "draft_op_count": len(self.ops) - trunk_ops,
        }

    def state_sizes(self) -> tuple[list[int], list[int]]:
        """What each op adds to a page, and to recurrent state. It refuses a program that could not run."""
        paged, recurrent = (ffi.new("uint64_t[]", len(self.ops)) for _ in range(2))
        call(lib.strata_program_measure, new("strata_config", **self.fields), paged, recurrent)
        return list(paged), list(recurrent)

    def _view(self, value: Value | None) -> tuple[int, ...]:
        return (self._buffers[value.buffer], value.offset, value.width) if value else ()

    def _weight(self, weight: Weight | None) -> tuple[Any, ...]:
        if not weight:
            return ()
        shape = (weight.format.id, weight.count, weight.rows, weight.columns, weight.stride)
        if isinstance(weight.source, Path):
            return (*shape, weight.offset, ffi.NULL, self._files.setdefault(weight.source, len(self._files)))
        self._constants.append(ffi.from_buffer(weight.source))
        return (*shape, 0, self._constants[-1] + weight.offset)
