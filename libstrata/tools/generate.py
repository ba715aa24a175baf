"""Write the build's generated files: the IQ codebooks for C++, and the headers' declarations for cffi."""

import re
import sys
from pathlib import Path

import cffi
import gguf.quants
import numpy as np


def packed_codebook(name: str, grid: np.ndarray) -> list[str]:
    """For cpu/codes_avx512.h: the distinct values as eight bytes, and entries as their numbers in 16 bits."""
    levels, numbers = np.unique(grid, return_inverse=True)
    places = np.arange(grid.shape[1])
    words = (numbers.reshape(grid.shape) << places % 2 * 8 + places // 2 * (16 // len(places))).sum(1)
    return [
        f"constexpr uint64_t kLevels{name} = {int.from_bytes(levels.astype(np.uint8).tobytes(), 'little')}u;",
        f"alignas(64) STRATA_TABLE uint16_t kWords{name}[] = {{{','.join(map(str, words))}}};",
    ]


def codebooks() -> str:
    """Each codebook entry is one integer that holds its 4 or 8 signed bytes."""
    lines = ["#pragma once", "#include <cstdint>", "namespace strata::quant {"]

    def table(name: str, rows: np.ndarray) -> None:
        width = rows.shape[1]
        entries = np.ascontiguousarray(rows, np.int8).view(f"<u{width}").ravel()
        values = ",".join(hex(entry) for entry in entries)
        lines.append(f"alignas(64) STRATA_TABLE uint{8 * width}_t k{name}[] = {{{values}}};")

    for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"):
        format_ = getattr(gguf.quants, name)
        format_.init_grid()
        grid = format_.grid.reshape(format_.grid_shape)
        if name == "IQ1_S":  # it adds or subtracts an eighth, so entries count in eighths, from the lower
            grid = grid * 8 - 1
        else:
            lines += ["#if defined(__AVX512VNNI__)", *packed_codebook(name, grid), "#endif"]
        if name == "IQ3_S":  # on a CPU, entries 256 apart share their bytes
            lines.append("#if defined(STRATA_GPU)")
            table(f"Grid{name}", grid)
            lines.append("#else")
            table(f"Grid{name}", (grid[:256] + 16 * grid[256:]).astype(np.uint8))
            lines.append("#endif")
        else:
            table(f"Grid{name}", grid)
    signs = np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8)[:, None]
    table("EvenSigns", -np.unpackbits(signs, axis=1, bitorder="little").astype(np.int8))
    return "\n".join([*lines, "}", ""])


def declarations(header: Path) -> str:
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", header.read_text(), flags=re.DOTALL)
    return re.sub(r"^#.*|STRATA_API", "", text, flags=re.MULTILINE)


def main(include: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    header, text = out / "codebooks.h", codebooks()
    if not header.exists() or header.read_text() != text:  # else every kernel would be compiled again
        header.write_text(text)
    # Parsed now rather than at import, which saves every process a tenth of a second.
    ffi = cffi.FFI()
    ffi.cdef(declarations(include / "strata.h") + declarations(include / "strata_backend.h"))
    ffi.set_source("_strata_native", None)
    ffi.emit_python_code(str(out / "__init__.py"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
