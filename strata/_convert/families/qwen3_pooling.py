"""Qwen3-Embedding and Qwen3-Reranker, whose config.json is that of any Qwen3."""

import re
from functools import cached_property
from typing import Any

import numpy as np

from strata._convert.checkpoint import Checkpoint
from strata._convert.families.base import Tensors
from strata._convert.families.qwen import Qwen3
from strata._convert.pooling import modules_of, pooling_metadata
from strata._convert.settings import Settings
from strata._convert.vocabulary import appended_token
from strata._convert.weight import Weight
from strata.architectures._file import Pooling

# The question that the model was trained to answer. llama.cpp keeps it under the same key.
_RERANK_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_ANSWERS = ("yes", "no")


def qwen3_family(config: Settings, name: str) -> type[Qwen3]:
    """Only its name tells the first release of the reranker from a model that chats."""
    modules = modules_of(config.path.parent)
    if "Pooling" in modules:
        return Qwen3Embedding
    is_reranker = "LogitScore" in modules or re.search("qwen3.reranker", name, re.IGNORECASE)
    return Qwen3Reranker if is_reranker else Qwen3


class Qwen3Embedding(Qwen3):
    def __init__(self, config: Settings, checkpoint: Checkpoint) -> None:
        checkpoint.remove_prefix("model.")  # which it has or lacks, by the class that saved it
        checkpoint.rename_prefix("", "model.")
        super().__init__(config, checkpoint)

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | pooling_metadata(self.config.path.parent)

    def tokenizer_metadata(self) -> dict[str, Any]:
        keys = super().tokenizer_metadata()
        end = appended_token(self.config.path.parent, keys["tokenizer.ggml.tokens"])
        keys["tokenizer.ggml.add_eos_token"] = end is not None
        return keys if end is None else keys | {"tokenizer.ggml.eos_token_id": end}

    def embeddings(self, trunk: str) -> Tensors:
        self.checkpoint.discard("lm_head.")
        yield "token_embd.weight", self.take(f"{trunk}.embed_tokens.weight", self.vocabulary, self.width)


class Qwen3Reranker(Qwen3):
    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {
            "pooling_type": int(Pooling.RANK),
            "classifier.output_labels": list(_ANSWERS),
        }

    @cached_property
    def _tokenizer_keys(self) -> dict[str, Any]:
        keys = super().tokenizer_metadata()
        return {key: value for key, value in keys.items() if not key.startswith("tokenizer.chat_template")}

    def tokenizer_metadata(self) -> dict[str, Any]:
        prompt = {"tokenizer.chat_template.rerank": _RERANK_PROMPT, "tokenizer.chat_templates": ["rerank"]}
        return self._tokenizer_keys | prompt

    def embeddings(self, trunk: str) -> Tensors:
        found = dict(super().embeddings(trunk))
        tokens = self._tokenizer_keys["tokenizer.ggml.tokens"]
        if not all(answer in tokens for answer in _ANSWERS):
            raise self.config.error("a reranker's vocabulary needs the tokens yes and no")
        rows = np.array([tokens.index(answer) for answer in _ANSWERS])
        output = found.get("output.weight", found["token_embd.weight"])
        yield "token_embd.weight", found["token_embd.weight"]
        yield "cls.output.weight", Weight((len(rows), self.width), output.reorder_rows(rows).read)
