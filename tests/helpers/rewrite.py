"""GGUF files, changed and written again."""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from strata._gguf import open_pack
from strata.quant import dequantize

NOT_WEIGHTS = (
    "ssm_a",
    ".bias",
    ".scale",
    ".input_scale",
    "experts.gate_up_proj",
    "experts.down_proj",
    ".weight.1",
)


class Tensor(NamedTuple):
    format: str
    data: np.ndarray  # its last axis counts bytes

    def floats(self):
        return dequantize(self.data, self.format)


class Rewrite:
    """A model's keys and tensors, to change and then write. Tensors are named without ".weight"."""

    def __init__(self, source, folder):
        pack = open_pack(source)
        self.folder = folder
        self.keys = dict(pack.metadata)
        self.tensors = {
            n.removesuffix(".weight"): Tensor(t.format.name, t.read()) for n, t in pack.tensors.items()
        }

    def stems(self, name):
        stems = [full.removesuffix(name) for full in self.tensors if full.endswith(name)]
        assert stems
        return stems

    def separate(self, joined, first, rows, second):
        for stem in self.stems(joined):
            format, data = self.tensors.pop(stem + joined)
            self.tensors |= {
                stem + first: Tensor(format, data[:rows]),
                stem + second: Tensor(format, data[rows:]),
            }

    def fuse(self, joined, *names):
        for stem in self.stems(names[0]):
            parts = [self.tensors.pop(stem + name) for name in names]
            self.tensors[stem + joined] = Tensor(parts[0].format, np.concatenate([p.data for p in parts], -2))

    def write(self, name="model.gguf", **options):
        writer = gguf.GGUFWriter(self.folder / name, self.keys["general.architecture"], **options)
        for key, value in self.keys.items():
            if isinstance(value, np.ndarray) and value.dtype == np.uint64:
                writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
            elif key != "general.architecture":
                plain = value.tolist() if isinstance(value, np.ndarray) else value
                writer.add_key_value(key, plain, gguf.GGUFValueType.get_type(plain))
        for stem, (format, data) in self.tensors.items():
            suffix = "" if stem.endswith(NOT_WEIGHTS) else ".weight"
            writer.add_tensor(stem + suffix, data, raw_dtype=gguf.GGMLQuantizationType[format])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return max(self.folder.glob(f"{Path(name).stem}*"))
