"""A checkpoint's vision tower to a GGUF of its own, as llama.cpp's mmproj files have it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from strata._convert.checkpoint import Checkpoint
from strata._convert.families.base import Tensors, biased
from strata._convert.settings import Settings
from strata._convert.weight import Weight
from strata.architectures._tower import CHANNELS, TILED, WHOLE

_FRAMES = 2  # that Qwen's patches span


class _Tower:
    """`folder` has the checkpoint's settings."""

    prefixes: tuple[str, ...]  # of its tensors

    def __init__(self, folder: Path) -> None:
        self.whole = Settings.read(folder / "config.json")
        self.config = Settings(self.whole.path, self.whole.get("vision_config"))
        self.config.require(hidden_act="gelu_pytorch_tanh", num_channels=CHANNELS, in_channels=CHANNELS)
        processor = Settings.read(folder / "processor_config.json", optional=True).section("image_processor")
        own = Settings.read(folder / "preprocessor_config.json", optional=True)
        self.processor = Settings(own.path, {**processor.values, **own.values})
        self.checkpoint = Checkpoint.of_folder(folder, self.prefixes)
        self.width = self.config.count("hidden_size", 1152)
        self.inner = self.config.count("intermediate_size")
        self.patch = self.config.count("patch_size", 16)
        self.text_width = self.whole.section("text_config").count("hidden_size")

    def keys(self, projector: str, own: dict[str, Any]) -> dict[str, Any]:
        vision = {
            "embedding_length": self.width,
            "feed_forward_length": self.inner,
            "patch_size": self.patch,
            "projection_dim": self.text_width,
            "attention.layer_norm_epsilon": self.config.number("layer_norm_eps", 1e-6),
            **{key: self._per_channel(key) for key in ("image_mean", "image_std")},
            **own,
        }
        return {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "clip.has_vision_encoder": True,
            "clip.projector_type": projector,
            "clip.use_gelu": True,
            **{f"clip.vision.{key}": value for key, value in vision.items()},
        }

    def _per_channel(self, key: str) -> Any:
        match self.processor.get(key, [0.5] * CHANNELS):
            case [float(), float(), float()] as values:
                return np.array(values, np.float32)
        raise self.processor.error(f"{key} should be three numbers")

    def layers(self, source: str, count: int, names: dict[str, str]) -> Tensors:
        shapes = dict.fromkeys(("ln1", "ln2"), (self.width,)) | {
            "attn_qkv": (3 * self.width, self.width),
            "ffn_up": (self.inner, self.width),
            "ffn_down": (self.width, self.inner),
        }
        for index in range(count):
            for name, part in names.items():
                shape = shapes.get(name, (self.width, self.width))
                yield from biased(
                    self.checkpoint, f"v.blk.{index}.{name}", f"{source}.{index}.{part}", *shape
                )


class _Idefics3(_Tower):
    prefixes = ("model.vision_model.", "model.connector.")

    def metadata(self) -> dict[str, Any]:
        tile = self.config.count("image_size")
        splits = self.processor.get("do_image_splitting", True)
        longest = self.processor.section("size").count("longest_edge", 4 * tile) if splits else tile
        own = {
            "block_count": self.config.count("num_hidden_layers", 12),
            "attention.head_count": self.config.count("num_attention_heads", 16),
            "image_size": tile,
            "preproc_image_size": longest,
            "projector.scale_factor": self.whole.count("scale_factor", 2),
        }
        return self.keys(TILED, own)

    def tensors(self) -> Tensors:
        checkpoint = self.checkpoint
        source = "model.vision_model"
        kernel = (self.width, CHANNELS, self.patch, self.patch)
        positions = (self.config.count("image_size") // self.patch) ** 2
        yield from biased(checkpoint, "v.patch_embd", f"{source}.embeddings.patch_embedding", *kernel)
        table = f"{source}.embeddings.position_embedding.weight"
        yield "v.position_embd.weight", checkpoint.take(table, positions, self.width)
        names = {f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")}
        names |= {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
        yield from self.layers(f"{source}.encoder.layers", self.config.count("num_hidden_layers", 12), names)
        yield from biased(checkpoint, "v.post_ln", f"{source}.post_layernorm", self.width)
        joined = self.whole.count("scale_factor", 2) ** 2 * self.width
        projection = "model.connector.modality_projection.proj.weight"
        yield "mm.model.fc.weight", checkpoint.take(projection, self.text_width, joined)


class _Qwen(_Tower):
    prefixes = ("model.visual.",)

    def metadata(self) -> dict[str, Any]:
        self.config.require(temporal_patch_size=_FRAMES, deepstack_visual_indexes=[])
        own = {
            "block_count": self.config.count("depth"),
            "attention.head_count": self.config.count("num_heads"),
            "image_size": int(self.config.count("num_position_embeddings") ** 0.5) * self.patch,
            "spatial_merge_size": self.config.count("spatial_merge_size", 2),
        }
        return self.keys(WHOLE, own)

    def tensors(self) -> Tensors:
        checkpoint = self.checkpoint
        source = "model.visual"
        patch = self.patch
        kernels = checkpoint.take(
            f"{source}.patch_embed.proj.weight", self.width, CHANNELS, _FRAMES, patch, patch
        )
        rows = np.arange(kernels.rows).reshape(-1, _FRAMES, patch)
        for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
            yield (
                name,
                Weight(
                    (self.width, CHANNELS, patch, patch), kernels.reorder_rows(rows[:, frame].ravel()).read
                ),
            )
        yield "v.patch_embd.bias", checkpoint.take(f"{source}.patch_embed.proj.bias", self.width)
        positions = self.config.count("num_position_embeddings")
        yield "v.position_embd.weight", checkpoint.take(f"{source}.pos_embed.weight", positions, self.width)
        names = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
        names |= {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
        yield from self.layers(f"{source}.blocks", self.config.count("depth"), names)
        joined = self.config.count("spatial_merge_size", 2) ** 2 * self.width
        yield from biased(checkpoint, "v.post_ln", f"{source}.merger.norm", self.width)
        yield from biased(checkpoint, "mm.0", f"{source}.merger.linear_fc1", joined, joined)
        yield from biased(checkpoint, "mm.2", f"{source}.merger.linear_fc2", self.text_width, joined)


# By the class that config.json names.
_TOWERS: dict[str, Callable[[Path], _Idefics3 | _Qwen]] = {
    "Idefics3ForConditionalGeneration": _Idefics3,
    "Qwen3_5ForConditionalGeneration": _Qwen,
    "Qwen3_5MoeForConditionalGeneration": _Qwen,
    "Qwen4ExpForConditionalGeneration": _Qwen,
}


def _tower_type(folder: Path) -> Callable[[Path], _Idefics3 | _Qwen] | None:
    match Settings.read(folder / "config.json", optional=True).values:
        case {"architectures": [str(name), *_], "vision_config": dict(settings)} if settings:
            return _TOWERS.get(name)
    return None


def has_tower(folder: Path) -> bool:
    """Whether the checkpoint has one that can be converted."""
    return _tower_type(folder) is not None


def read_tower(folder: Path) -> tuple[dict[str, Any], dict[str, Weight]]:
    """Its metadata and its tensors."""
    tower_type = _tower_type(folder)
    if tower_type is None:
        raise Settings(folder / "config.json", {}).error(
            f"only the towers of {', '.join(_TOWERS)} can be converted"
        )
    tower = tower_type(folder)
    metadata = tower.metadata()
    weights = dict(tower.tensors())
    tower.checkpoint.check_all_taken()
    return metadata, weights
