"""The layout that most checkpoints share, for the families whose rows GGUF keeps in their order."""

from typing import Any, ClassVar

from strata._convert.checkpoint import Checkpoint
from strata._convert.families.base import Family, Tensors, prefixed
from strata._convert.settings import Settings
from strata._convert.weight import Weight


class Decoder(Family):
    feed_forward_norm: ClassVar[str] = "ffn_norm"
    gated_queries: ClassVar[bool] = False
    norms_heads = False
    has_biases = False
    has_mtp = False

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        config.require(use_sliding_window=False, norm_topk_prob=True)
        self.count = config.count
        multimodal = "model.language_model.embed_tokens.weight" in checkpoint
        self.trunk = "model.language_model" if multimodal else "model"

    def metadata(self) -> dict[str, Any]:
        keys = super().metadata()
        if self.config.get("intermediate_size"):
            keys["feed_forward_length"] = self.count("intermediate_size")
        return keys | {"block_count": self.layers + 1, "nextn_predict_layers": 1} if self.has_mtp else keys

    def tensors(self) -> Tensors:
        self.checkpoint.discard("model.visual.")
        yield from self.embeddings(self.trunk)
        for index in range(self.layers):
            yield from prefixed(f"blk.{index}.", self.layer(f"{self.trunk}.layers.{index}", index))
        yield "output_norm.weight", self.norm(f"{self.trunk}.norm", self.width)
        if self.has_mtp:
            yield from prefixed(f"blk.{self.layers}.", self.mtp_head())

    def norm(self, source: str, width: int) -> Weight:
        return self.take(f"{source}.weight", width)

    def layer(self, source: str, index: int) -> Tensors:
        yield "attn_norm.weight", self.norm(f"{source}.input_layernorm", self.width)
        yield from self.token_mixer(source, index)
        yield f"{self.feed_forward_norm}.weight", self.norm(f"{source}.post_attention_layernorm", self.width)
        yield from self.feed_forward(f"{source}.mlp", index)

    def token_mixer(self, source: str, index: int) -> Tensors:
        return self.attention(f"{source}.self_attn")

    def attention(self, source: str) -> Tensors:
        head, width = self.head_width, self.width
        for part, heads in (
            ("q", self.heads * (1 + self.gated_queries)),
            ("k", self.kv_heads),
            ("v", self.kv_heads),
        ):
            yield f"attn_{part}.weight", self.take(f"{source}.{part}_proj.weight", heads * head, width)
            if self.has_biases:
                yield f"attn_{part}.bias", self.take(f"{source}.{part}_proj.bias", heads * head)
        for part in "qk" if self.norms_heads else "":
            yield f"attn_{part}_norm.weight", self.norm(f"{source}.{part}_norm", head)
        yield "attn_output.weight", self.take(f"{source}.o_proj.weight", width, self.heads * head)

    def feed_forward(self, source: str, index: int) -> Tensors:
        return self.swiglu(source, self.count("intermediate_size"))

    def mtp_head(self) -> Tensors:
        """A family that sets `has_mtp` gives its head's tensors here."""
        yield from ()
