"""inspect_hip.py LIBRARY: fails if a hot kernel lacks its fast instruction, or spills on a tuned target."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

MATRIX = {"gfx9": "v_mfma_f32_16x16x16", "gfx10": "v_dot2", "gfx11": "v_wmma_f32", "gfx12": "v_wmma_f32"}
# For each source, what some kernel of it must contain. None stands for the family's matrix instruction.
HOT = {
    "matvec": "v_dot4",
    "matvec_routed": "v_dot4",
    "matvec_tiles": None,
    "matvec_scaled": None,
    "matmul": None,
    "matmul_few": None,
    "matmul_halves": None,
    "mix_streams": None,
    "attend": None,
    "score_chunks": None,
    "advance": None,
}
COLD = ("attend_plainly", "multiply", "embed")
TUNED = ("gfx1100",)  # on most other targets, some kernels do spill
OUT_OF_REGISTERS = ("vgpr_spill_count", "private_segment_fixed_size")


def llvm(tool: str, *arguments: object) -> str:
    command = [shutil.which(f"llvm-{tool}-22") or f"llvm-{tool}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def plain_name(symbol: str) -> str:
    match = re.match(r"_ZN6strata3gpu(?:12_GLOBAL__N_1)?(\d+)(.*)", symbol)
    return match[2][: int(match[1])] if match else symbol


def problems(target: str, objects: list[Path]) -> Iterator[str]:
    unseen = set(HOT)
    for path in objects:
        for kernel in re.split(r"\n  - ", llvm("readelf", "--notes", path))[1:]:
            fields = dict(re.findall(r"^    \.(\w+): +(\S+)$", kernel, re.MULTILINE))
            if "symbol" not in fields or (name := plain_name(fields["name"])) in COLD:
                continue
            if target in TUNED and any(int(fields[key]) for key in OUT_OF_REGISTERS):
                yield f"{name}: {', '.join(f'{key} {fields[key]}' for key in OUT_OF_REGISTERS)}"
            if name in HOT:
                unseen.discard(name)
                wanted = HOT[name] or MATRIX[target[:-2]]
                code = llvm("objdump", f"--disassemble-symbols={fields['name']}", path)
                if "s_swappc" in code and target not in TUNED:  # RDNA2's products are too long to be inlined
                    code = llvm("objdump", "--disassemble", path)
                if wanted not in code:
                    yield f"{name}: no {wanted}"
                print(f"{target} {name}: {fields['vgpr_count']} VGPRs, {wanted}")
    yield from (f"{name}: not found" for name in unseen)


def as_elf(library: str, folder: str) -> str:
    """objdump takes kernels only out of ELF files, and puts them beside those."""
    if not library.endswith(".dll"):
        return shutil.copy(library, folder)
    kernels = f"{folder}/kernels"
    llvm("objcopy", f"--dump-section=.hip_fat={kernels}", library, f"{folder}/copy.dll")
    llvm("objcopy", "-I", "binary", "-O", "elf64-x86-64", "--rename-section=.data=.hip_fatbin", kernels)
    return kernels


def main(library: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        llvm("objdump", "--offloading", as_elf(library, folder))
        targets: dict[str, list[Path]] = {}
        for path in sorted(Path(folder).glob("*-gfx*")):
            targets.setdefault(path.name.rpartition("-")[2], []).append(path)
        found = [f"{target} {each}" for target, paths in targets.items() for each in problems(target, paths)]
    if found or not targets:
        sys.exit("\n".join(found) or "the library has no code for any GPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
