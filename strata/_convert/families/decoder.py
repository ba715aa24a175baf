"""The layout that most checkpoints share, for the families whose rows GGUF keeps in their order."""

from typing import Any, ClassVar, NamedTuple

from strata._convert.checkpoint import Checkpoint
from strata._convert.families.base import Family, Tensors, prefixed
from strata._convert.settings import Settings
from strata._convert.weight import Weight


class MtpNames(NamedTuple):
    """Where a checkpoint keeps the parts of its MTP head. The defaults are Qwen's."""

    token_norm: str = "mtp.pre_fc_norm_embedding"
    hidden_norm: str = "mtp.pre_fc_norm_hidden"
    projection: str = "mtp.fc"
    layer: str = "mtp.layers.0"
    output: str = "mtp.norm"


class Decoder(Family):
    feed_forward_norm: ClassVar[str] = "ffn_norm"
    gated_queries: ClassVar[bool] = False
    norms_heads = False
    has_biases = False
    mtp: MtpNames | None = None  # for a family whose head strata runs
    streams = 1  # of the residual

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        config.require(use_sliding_window=False, norm_topk_prob=True)
        self.count = config.count
        multimodal = "model.language_model.embed_tokens.weight" in checkpoint
        self.trunk = "model.language_model" if multimodal else "model"

    @property
    def has_mtp(self) -> bool:
        return self.mtp is not None and f"{self.mtp.projection}.weight" in self.checkpoint

    def metadata(self) -> dict[str, Any]:
        keys = super().metadata()
        if self.config.get("intermediate_size"):
            keys["feed_forward_length"] = self.count("intermediate_size")
        if self.has_mtp:
            keys |= {"block_count": self.layers + 1, "nextn_predict_layers": 1}
        return keys

    def tensors(self) -> Tensors:
        self.checkpoint.discard("model.visual.")
        yield from self.embeddings(self.trunk)
        for index in range(self.layers):
            yield from prefixed(f"blk.{index}.", self.layer(f"{self.trunk}.layers.{index}", index))
        yield "output_norm.weight", self.norm(f"{self.trunk}.norm", self.width)
        if self.has_mtp:
            yield from self.mtp_head()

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
        head = self.head_width
        width = self.width
        query_heads = 2 * self.heads if self.gated_queries else self.heads
        for part, heads in (("q", query_heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            yield f"attn_{part}.weight", self.take(f"{source}.{part}_proj.weight", heads * head, width)
            if self.has_biases:
                yield f"attn_{part}.bias", self.take(f"{source}.{part}_proj.bias", heads * head)
        if self.norms_heads:
            yield "attn_q_norm.weight", self.norm(f"{source}.q_norm", head)
            yield "attn_k_norm.weight", self.norm(f"{source}.k_norm", head)
        yield "attn_output.weight", self.take(f"{source}.o_proj.weight", width, self.heads * head)

    def feed_forward(self, source: str, index: int) -> Tensors:
        return self.swiglu(source, self.count("intermediate_size"))

    def mtp_head(self) -> Tensors:
        """GGUF keeps it as the block after the trunk's last."""
        assert self.mtp is not None
        block = f"blk.{self.layers}."
        yield f"{block}nextn.enorm.weight", self.norm(self.mtp.token_norm, self.width)
        yield f"{block}nextn.hnorm.weight", self.norm(self.mtp.hidden_norm, self.streams * self.width)
        yield f"{block}nextn.eh_proj.weight", self.mtp_projection(self.mtp.projection)
        yield from prefixed(block, self.layer(self.mtp.layer, self.layers))
        yield from prefixed(f"{block}nextn.", self.mtp_output(self.mtp.output))

    def mtp_projection(self, source: str) -> Weight:
        """Its columns are the token's, and then the hidden state's."""
        return self.take(f"{source}.weight", self.width, 2 * self.width)

    def mtp_output(self, source: str) -> Tensors:
        yield "shared_head_norm.weight", self.norm(source, self.width)
