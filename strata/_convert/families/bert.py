"""BERT, as a model for embeddings or as a cross-encoder."""

from typing import Any

from strata._convert.checkpoint import Checkpoint
from strata._convert.families.base import Family, Tensors, biased, prefixed
from strata._convert.pooling import pooling_metadata
from strata._convert.settings import Settings
from strata._gguf import FORMATS, Format
from strata.architectures._file import Pooling


class Bert(Family):
    architecture = "bert"
    activation = "gelu"

    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        super().__init__(config, checkpoint)
        config.require(position_embedding_type="absolute", is_decoder=False)
        checkpoint.remove_prefix("bert.")
        checkpoint.discard("embeddings.position_ids")  # a cache that old checkpoints saved
        self.positions = config.count("max_position_embeddings")
        self.segments = config.count("type_vocab_size", 2)

    def metadata(self) -> dict[str, Any]:
        return {
            "block_count": self.layers,
            "context_length": self.positions,
            "embedding_length": self.width,
            "feed_forward_length": self.config.count("intermediate_size"),
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": self.config.number("layer_norm_eps", 1e-12),
            "attention.causal": False,
            **pooling_metadata(self.config.path.parent),
        }

    def format_for(self, name: str, format: Format) -> Format:
        """[CLS] and [SEP] have a few huge values, beside which eight bits lose the rest of their rows.

        These two products suffer most from that: in Q8_0 they would bring a word's cosine down to 0.998.
        """
        if format.block_weights == 1 or not name.endswith(("attn_v.weight", "ffn_up.weight")):
            return format
        return FORMATS["F16" if format.name == "Q8_0" else "Q8_0"]

    def tokenizer_metadata(self) -> dict[str, Any]:
        return super().tokenizer_metadata() | {"tokenizer.ggml.token_type_count": self.segments}

    def tensors(self) -> Tensors:
        width = self.width
        yield "token_embd.weight", self.take("embeddings.word_embeddings.weight", self.vocabulary, width)
        yield "token_types.weight", self.take("embeddings.token_type_embeddings.weight", self.segments, width)
        yield (
            "position_embd.weight",
            self.take("embeddings.position_embeddings.weight", self.positions, width),
        )
        yield from biased(self.checkpoint, "token_embd_norm", "embeddings.LayerNorm", width)
        for index in range(self.layers):
            yield from prefixed(f"blk.{index}.", self.layer(f"encoder.layer.{index}"))
        yield from self.head()

    def layer(self, source: str) -> Tensors:
        width = self.width
        inner = self.config.count("intermediate_size")
        for name, part, *shape in (
            ("attn_q", "attention.self.query", width, width),
            ("attn_k", "attention.self.key", width, width),
            ("attn_v", "attention.self.value", width, width),
            ("attn_output", "attention.output.dense", width, width),
            ("attn_output_norm", "attention.output.LayerNorm", width),
            ("ffn_up", "intermediate.dense", inner, width),
            ("ffn_down", "output.dense", width, inner),
            ("layer_output_norm", "output.LayerNorm", width),
        ):
            yield from biased(self.checkpoint, name, f"{source}.{part}", *shape)

    def head(self) -> Tensors:
        self.checkpoint.discard("pooler.")
        yield from ()


class BertReranker(Bert):
    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"pooling_type": int(Pooling.RANK)}

    def head(self) -> Tensors:
        if (labels := len(self.config.get("id2label", ("LABEL_0", "LABEL_1")))) != 1:
            raise self.config.error(f"it is a classifier with {labels} labels, and a reranker has one")
        yield from biased(self.checkpoint, "cls", "pooler.dense", self.width, self.width)
        yield from biased(self.checkpoint, "cls.output", "classifier", 1, self.width)
