"""A vision tower, from a file that llama.cpp calls an mmproj: SmolVLM's, or that of Qwen3.5 and Flash-Next.

Its rows are a tile's patches, in the order of the blocks that are joined into one row of the text model. The
caller gives each row its pixels, its position's embedding, and for RoPE the cosines and sines of its angles.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata._binding.program import Program, Value, Weight
from strata._errors import ModelFileError
from strata._gguf import Pack
from strata.architectures._encoder import EncoderBlocks
from strata.architectures._file import WeightsFile


class Projector(NamedTuple):
    architectures: tuple[str, ...]  # of the models that it serves
    placeholder: str  # the token of a picture's row
    markers: str  # a picture, as a chat template writes it


TILED = "idefics3"
WHOLE = "qwen3vl_merger"
PROJECTORS = {
    TILED: Projector(("llama",), "<image>", "<image>"),
    WHOLE: Projector(
        ("qwen35", "qwen35moe", "qwen4exp"), "<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"
    ),
}
MOST_ROWS = (
    4096  # of the text model, for one whole picture, as in llama.cpp. Attention's cost grows as its square
)
CHANNELS = 3
_MOST_PATCHES = 1 << 16  # the rows of one step, in the engine
_LARGEST_PATCH = 64  # pixels on a side; far above any real tower's
_MOST_TILES = 8  # along a side
_USUAL_TILES = 4


class Tower:
    """Making one checks the file."""

    def __init__(self, pack: Pack) -> None:
        self.pack = pack
        keys = pack.metadata
        if pack.architecture != "clip" or keys.get("clip.has_vision_encoder") is not True:
            raise ModelFileError(f"{pack.paths[0]}: not a vision tower, as files named mmproj are")
        self.kind = str(keys.get("clip.projector_type", keys.get("clip.vision.projector_type")))
        if self.kind not in PROJECTORS:
            raise ModelFileError(
                f"{pack.paths[0]}: unknown projector {self.kind!r}; strata runs {', '.join(PROJECTORS)}"
            )
        self.projector = PROJECTORS[self.kind]
        self.file = file = WeightsFile(pack, "clip.vision")
        if keys.get("clip.use_gelu") is not True:
            file.refuse("only a tower with clip.use_gelu is supported")
        if np.any(file.value("is_deepstack_layers", False)):
            file.refuse("it has deepstack layers, as Qwen3-VL does, which strata does not run")
        self.patch = file.size("patch_size")  # pixels on a side
        self.merge = file.size("projector.scale_factor" if self.kind == TILED else "spatial_merge_size", 2)
        self.side = math.isqrt(file.weight("v.position_embd", None, file.width).rows)  # of the table's grid
        self.tile = self.side * self.patch
        self.longest_side = file.size("preproc_image_size", _USUAL_TILES * self.tile)  # of a tiled picture
        self.most_patches = self.side**2 if self.kind == TILED else MOST_ROWS * self.merge**2
        self._check_sizes()
        self.mean, self.deviation = (self._per_channel(key) for key in ("image_mean", "image_std"))
        self.program = Program(epsilon=file.number("attention.layer_norm_epsilon"), kv="f16")
        self._blocks = EncoderBlocks(file, self.program)
        self.turning = self._blocks.head_width * (self.kind == WHOLE)  # the values of a head that RoPE turns
        self.width = self._build().width
        file.check_all_used()

    def _check_sizes(self) -> None:
        if self.patch > _LARGEST_PATCH or self.most_patches > _MOST_PATCHES:
            self.file.refuse("its patches or its tiles are too large")
        if self.kind == TILED and (self.side % self.merge or self.longest_side > _MOST_TILES * self.tile):
            self.file.refuse("its scale_factor or its preproc_image_size does not fit its tiles")

    def _per_channel(self, key: str) -> NDArray[np.float32]:
        match self.file.value(key):
            case [float(red), float(green), float(blue)] if min(red, green, blue) > 0:
                return np.array([red, green, blue], np.float32)
        self.file.refuse(f"clip.vision.{key} should be three positive numbers")

    def position_table(self) -> NDArray[np.float32]:
        table = self.file.floats("v.position_embd", self.side**2, self.file.width)
        return table.reshape(self.side, self.side, -1)

    def _patches(self, pixels: Value) -> Value:
        """A still picture counts as equal frames, so the frames' kernels add up to one."""
        file = self.file
        names = ["v.patch_embd"] if self.kind == TILED else ["v.patch_embd", "v.patch_embd.weight.1"]
        kernel = np.sum([file.floats(name, file.width * pixels.width) for name in names], 0)
        x = self.program.project(pixels, Weight.constant(kernel.reshape(file.width, -1)))
        return self.program.add(file.weight("v.patch_embd.bias", file.width), into=x)

    def _build(self) -> Value:
        file = self.file
        p = self.program
        blocks = self._blocks
        if self.turning % 4:
            file.refuse(f"RoPE cannot turn heads of {self.turning} values on two axes")
        widths = CHANNELS * self.patch**2, file.width, self.turning
        pixels, positions, angles = p.input(sum(widths)).split(*widths)
        x = p.add(positions, into=self._patches(pixels))
        for i in range(file.layers):
            layer = f"v.blk.{i}."
            y = blocks.attention(layer, blocks.norm(layer + "ln1", x), angles if self.turning else None)
            blocks.linear(layer + "attn_out", y, file.width, into=x)
            up, down = layer + "ffn_up", layer + "ffn_down"
            if file.weight(up, None, None).columns != file.width:  # older files swap the two names
                up, down = down, up
            hidden = blocks.gelu_of(up, blocks.norm(layer + "ln2", x), None, tanh=True)
            blocks.linear(down, hidden, file.width, into=x)
        joined = p.gather(blocks.norm("v.post_ln", x), joining=self.merge**2)
        if self.kind == TILED:
            return p.project(joined, file.weight("mm.model.fc", None, joined.width))
        return blocks.linear("mm.2", blocks.gelu_of("mm.0", joined, None), None)
