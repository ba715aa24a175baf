"""cuda_host_code.py SOURCE FOLDER CLANG TARGET_FLAG... -- SOURCE_FLAG...

Compiles the host side of a CUDA source for Windows. FOLDER holds what nvcc made of it on Linux:
kernels.fatbin, and its PTX. This writes host.o, which holds that fatbin and registers its kernels.
It fails unless both compilers agree on the kernels, and on the size and alignment of each parameter.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# clang's own header for CUDA includes these. The first is for Microsoft's C library, and kernels are only
# parsed here, so it is enough to declare what clang's header calls. The second comes with cuRAND.
STAND_INS = {
    "crt/math_functions.hpp": """
        float rsqrtf(float), rcbrtf(float), sinpif(float), cospif(float), erfcinvf(float), erfcxf(float);
        float normcdff(float), normcdfinvf(float);
        void sincospif(float, float*, float*);
    """,
    "curand_mtgp32_kernel.h": "",
}
SCALARS = {"bool": 1, "int": 4, "unsigned int": 4, "float": 4, "long": 8, "unsigned long": 8}
NAME_CONSTANT = re.compile(r'(?m)^(@\d+ = private unnamed_addr constant) \[\d+ x i8\] c"(_Z\w+)\\00"')


class Size(NamedTuple):
    bytes: int
    alignment: int


def signatures(symbols: list[str]) -> dict[str, str]:
    """Each symbol, by words that are the same for both compilers.

    nvcc gives anonymous namespaces a name of its own, and a 64-bit integer is a `long` only on Linux.
    """
    demangle = shutil.which("llvm-cxxfilt-22") or "llvm-cxxfilt"
    lines = subprocess.check_output([demangle], input="\n".join(symbols), text=True).splitlines()
    return {line.replace("long long", "long"): symbol for line, symbol in zip(lines, symbols, strict=True)}


def device_kernels(ptx: str) -> dict[str, list[Size]]:
    kernels = {}
    for symbol, parameters in re.findall(r"\.entry (\w+)\(([^)]*)\)", ptx):
        found = re.findall(r"\.param (?:\.align (\d+) )?\.[a-z](\d+) [^\[,]*(?:\[(\d+)\])?", parameters)
        kernels[symbol] = [
            Size(int(count or 1) * int(bits) // 8, int(alignment or int(bits) // 8))
            for alignment, bits, count in found
        ]
    return kernels


def host_types(layouts: str) -> dict[str, Size]:
    """From clang's dump, which counts in bits."""
    found = re.findall(r"Type: \w+ (.*)\n\nLayout: .*\n +Size:(\d+)\n(?:.*\n)?? +Alignment:(\d+)", layouts)
    records = {name: Size(int(bits) // 8, int(alignment) // 8) for name, bits, alignment in found}
    return records | {name: Size(size, size) for name, size in SCALARS.items()}


def host_parameters(signature: str, types: dict[str, Size]) -> list[Size]:
    listed = re.findall(r"\(((?:\(anonymous namespace\)|[^()])*)\)$", signature)[0]
    names = re.findall(r"(?:[^,<]|<[^>]*>)+", listed)
    # The dump has every struct, so any other name is an enum's. One that is no int then fails the check.
    return [Size(8, 8) if name.endswith("*") else types.get(name.strip(), types["int"]) for name in names]


def check_kernels(host: dict[str, str], types: dict[str, Size], ptx: str) -> dict[str, str]:
    """Gives nvcc's symbol for each of clang's."""
    kernels = device_kernels(ptx)
    device = signatures(list(kernels))
    if host.keys() != device.keys():
        sys.exit(f"only one of the compilers has these kernels: {sorted(host.keys() ^ device.keys())}")
    for signature, symbol in device.items():
        if (passed := host_parameters(signature, types)) != kernels[symbol]:
            sys.exit(f"{signature} takes {kernels[symbol]}, and the host would pass {passed}")
    return {symbol: device[signature] for signature, symbol in host.items()}


def main(source: str, folder: Path, clang: list[str], flags: list[str]) -> None:
    for name, text in STAND_INS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    code = folder / "host.ll"
    command = [*clang, "-x", "cuda", "--cuda-host-only", "-Wno-unknown-cuda-version", f"-I{folder}", *flags]
    # clang 22 crashes on the pragma that unrolls one of the kernels' loops.
    command += ["-D_Pragma(words)=", "-Wno-builtin-macro-redefined", "-Wno-unused-const-variable"]
    command += ["-Xclang", "-fcuda-include-gpubinary", "-Xclang", str(folder / "kernels.fatbin")]
    command += ["-Xclang", "-fdump-record-layouts-simple", "-S", "-emit-llvm", source, "-o", str(code)]
    types = host_types(subprocess.check_output(command, text=True))

    # The host never reads a table of the device's, so those need no names.
    text = re.sub(r"(?m)^.* call .*@__cudaRegisterVar\(.*\n", "", code.read_text())
    registered = set(re.findall(r"call .*@__cudaRegisterFunction\([^@]*@[^@]*(@\d+)", text))
    symbols = [found[2] for found in NAME_CONSTANT.finditer(text) if found[1].split()[0] in registered]
    if len(symbols) != len(re.findall(r"call .*@__cudaRegisterFunction\(", text)):
        sys.exit(f"{code} does not register its kernels as clang 22 does")
    host = signatures(symbols)
    names, *_ = (check_kernels(host, types, path.read_text()) for path in folder.glob("*.ptx"))

    def renamed(found: re.Match[str]) -> str:
        name = names.get(found[2], found[2])
        return f'{found[1]} [{len(name) + 1} x i8] c"{name}\\00"'

    code.write_text(NAME_CONSTANT.sub(renamed, text))
    subprocess.check_call([*clang, "-O2", "-c", code, "-o", folder / "host.o"])


if __name__ == "__main__":
    divider = sys.argv.index("--")
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:divider], sys.argv[divider + 1 :])
