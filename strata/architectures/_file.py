"""A model file as an architecture reads it: every key's type and every tensor's shape is checked."""

import math
import re
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from strata._binding.blocks import dequantize
from strata._binding.program import Weight
from strata._errors import ModelFileError
from strata._gguf import Pack
from strata._support.arguments import LARGE

# Far above any real model's, and low enough that a damaged key costs little time or memory.
LARGEST_SIZE = 1 << 24
MOST_LAYERS = 1024


class Pooling(IntEnum):
    """How a model's rows become its result, as `pooling_type` names it."""

    NONE = 0  # it gives logits
    MEAN = 1
    FIRST = 2
    LAST = 3
    RANK = 4


class WeightsFile:
    """Keys are given without the prefix that they share, and tensors without ".weight"."""

    def __init__(self, pack: Pack, prefix: str) -> None:
        self._pack = pack
        self._architecture = prefix
        self._unused = set(pack.tensors)
        self._tensors = dict(pack.tensors)
        self.width = self.size("embedding_length")
        self.layers = self.size("block_count") - self.size("nextn_predict_layers", 0)
        if not 0 < self.layers <= MOST_LAYERS:
            self.refuse(f"it has {self.layers} layers")

    def refuse(self, cause: str) -> NoReturn:
        raise ModelFileError(f"{self._pack.paths[0]}: {cause}")

    def value(self, key: str, default: Any = None) -> Any:
        value = self._pack.metadata.get(f"{self._architecture}.{key}", default)
        if value is None:
            self.refuse(f"the key {self._architecture}.{key} is missing")
        return value.tolist() if isinstance(value, np.ndarray) else value

    def _refuse_value(self, key: str, expected: str) -> NoReturn:
        self.refuse(f"{self._architecture}.{key} is {self.value(key)!r:.60}, and must be {expected}")

    def size(self, key: str, default: int | None = None) -> int:
        """A positive integer, or zero if that is the default. Some files repeat it for each layer."""
        value = self.value(key, default)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        least = 0 if default == 0 else 1
        if type(value) is not int or not least <= value <= LARGEST_SIZE:
            self._refuse_value(key, f"one whole number from 1 to {LARGEST_SIZE}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. Files also write zero for "not set"."""
        value = self.value(key, default)
        value = default if value == 0 and default is not None else value
        if type(value) not in (int, float) or not 0 < value < LARGE:
            self._refuse_value(key, "a positive number")
        return float(value)

    def number_or_zero(self, key: str) -> float:
        return 0.0 if self.value(key, 0) == 0 else self.number(key)

    def sizes(self, key: str) -> list[int]:
        """One for each layer."""
        if isinstance(self.value(key), list):
            sizes = self.integers(key, least=self.layers)
            if not 0 < min(sizes) <= max(sizes) <= LARGEST_SIZE:
                self._refuse_value(key, f"whole numbers from 1 to {LARGEST_SIZE}")
            return sizes
        return [self.size(key)] * self.layers

    def integers(self, key: str, default: list[int] | None = None, *, least: int = 0) -> list[int]:
        values = self.value(key, default)
        if (
            not isinstance(values, list)
            or len(values) < least
            or not all(isinstance(v, int) and v >= 0 for v in values)
        ):
            self._refuse_value(key, f"a list of at least {least} whole numbers")
        return values

    def _full_name(self, name: str) -> str:
        return name if name in self._tensors else f"{name}.weight"

    def __contains__(self, name: str) -> bool:
        return self._full_name(name) in self._tensors

    def weight(self, name: str, *shape: int | None) -> Weight:
        """A vector, a matrix (rows, columns) or experts (count, rows, columns). None matches any size."""
        if name not in self:
            self.refuse(f"the tensor {self._full_name(name)} is missing")
        tensor = self._tensors[self._full_name(name)]
        self._unused.discard(self._full_name(name))
        found = (math.prod(tensor.shape),) if len(shape) == 1 else tensor.shape
        found = (1,) * (len(shape) - len(found)) + found
        if len(found) != len(shape) or any(a not in (None, b) for a, b in zip(shape, found, strict=True)):
            self.refuse(
                f"the tensor {tensor.name} has shape {tensor.shape}, and the metadata implies {shape}"
            )
        count, rows, columns = (1, 1, *found)[-3:]
        if max(found) >= 1 << 32:  # the engine's sizes have 32 bits
            self.refuse(f"the tensor {tensor.name} is too large")
        scales = self._scales(name, count) if len(shape) > 1 else ()
        return Weight(
            tensor.format, count, rows, columns, tensor.nbytes // count, tensor.path, tensor.offset, scales
        )

    def _scales(self, name: str, count: int) -> tuple[float, ...]:
        """NVFP4 keeps a tensor's own scale beside it, or one for each expert."""
        # These are for engines that round activations to four bits, and keys and values to eight.
        self._unused -= {f"{name}.{kind}_scale" for kind in ("input", "k", "v")}
        tensor = self._tensors.get(f"{name}.scale")
        if tensor is None or tensor.shape not in ((1,), (count,)):
            return ()
        return tuple(np.broadcast_to(self.floats(f"{name}.scale", tensor.shape[0]), count).tolist())

    def stack(self, prefix: str, joined: str, columns: int, **parts: int) -> list[Weight]:
        """Matrices whose rows are `parts`, whether the file has them apart or as the one tensor `joined`."""
        if prefix + joined in self:
            return [self.weight(prefix + joined, sum(parts.values()), columns)]
        return [self.weight(prefix + name, rows, columns) for name, rows in parts.items()]

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        weight = self.weight(name, *shape)
        return dequantize(self._tensors[self._full_name(name)].read(), weight.format.name).reshape(shape)

    def biases(self, prefix: str, joined: str, **parts: int) -> NDArray[np.float32] | None:
        """Those of a `stack`, joined, if it has any."""
        if f"{prefix}{joined}.bias" in self:
            parts = {joined: sum(parts.values())}
        names = {f"{prefix}{name}.bias": rows for name, rows in parts.items()}
        if not any(name in self for name in names):
            return None
        return np.concatenate([self.floats(name, rows) for name, rows in names.items()])

    def ignore(self, prefix: str) -> None:
        """Tensors that a converter may keep, though the model does not use them."""
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def check_all_used(self) -> None:
        """A tensor that the program ignores would change the answer. Draft layers come after the trunk's."""
        for name in sorted(self._unused):
            layer = re.match(r"blk\.(\d{1,9})\.", name)
            if not layer or not self.layers <= int(layer[1]) < self.size("block_count"):
                self.refuse(
                    f"the tensor {name} is not part of the {self._architecture} architecture that strata runs"
                )


class ModelFile(WeightsFile):
    """A model that reads text. With a `placeholder` token, its rows may carry a picture's embeddings."""

    def __init__(self, pack: Pack, architecture: str, placeholder: int | None = None) -> None:
        super().__init__(pack, architecture)
        self.placeholder = placeholder
        self.head = "mtp." if pack.head else ""  # the prefix of the MTP head's tensors, if there is one
        self._tensors |= {self.head + name: tensor for name, tensor in pack.head.items()}
        self.context = self.size("context_length")
        if self.value("rope.scaling.type", "") == "yarn":  # many files keep the length from before scaling
            trained = self.size("rope.scaling.original_context_length", 0)
            scaled = int(trained * self.number("rope.scaling.factor", 1.0))
            self.context = max(self.context, min(scaled, LARGEST_SIZE))
        if (experts := self.size("expert_count", 0)) and self.size("expert_used_count") > experts:
            self._refuse_value("expert_used_count", f"at most the {experts} experts that there are")
        self.pooling = self._pooling()

    def _pooling(self) -> Pooling:
        if self._architecture not in ("bert", "qwen3"):
            return Pooling.NONE
        if "cls.output" in self:
            return Pooling.RANK
        if self.size("pooling_type", 0) > max(Pooling):
            self._refuse_value("pooling_type", f"at most {max(Pooling)}")
        # sentence-transformers, too, takes the mean where a BERT does not say.
        usual = Pooling.MEAN if self._architecture == "bert" else Pooling.NONE
        return Pooling(self.size("pooling_type", 0)) or usual
