"""/v1/embeddings as OpenAI has it, and /v1/rerank as Cohere, Jina, vLLM and llama.cpp have it."""

import base64
import json
from abc import ABC, abstractmethod

import numpy as np

from strata import Model
from strata._conversation.threads import FOR_PROMPTS
from strata._embedding import Embedder, Floats, Pooled, unit_rows
from strata._serving.exchange import new_id
from strata._serving.fields import Fields, Json

MOST_TEXTS = 2048  # in one request; OpenAI's limit


class Retrieval(ABC):
    """Making one checks and tokenizes the request. It never runs the model."""

    def __init__(self, model: Model, fields: Fields, deadline: float) -> None:
        self._embedder = model._embedder
        truncate = fields.optional("truncate", bool) or False
        self._pooled = self._read(self._embedder, fields, truncate, deadline)

    @abstractmethod
    def _read(self, embedder: Embedder, fields: Fields, truncate: bool, deadline: float) -> Pooled: ...

    @abstractmethod
    def _write(self, result: Floats) -> Json: ...

    def _body(self, result: Floats) -> bytes:
        usage = {"prompt_tokens": self._pooled.tokens, "total_tokens": self._pooled.tokens}
        return json.dumps(self._write(result) | {"model": self._embedder.name, "usage": usage}).encode()

    def answer(self) -> bytes:
        with self._embedder.counters.request():
            return self._body(self._pooled.run())

    async def answer_async(self) -> bytes:
        with self._embedder.counters.request():
            result = await self._pooled.run_async()
            return await FOR_PROMPTS.run(lambda: self._body(result))


def _check_count(fields: Fields, name: str, texts: list[str]) -> None:
    if not 1 <= len(texts) <= MOST_TEXTS:
        raise fields.wrong(name, f"should hold 1 to {MOST_TEXTS} texts")


class Embeddings(Retrieval):
    def _read(self, embedder: Embedder, fields: Fields, truncate: bool, deadline: float) -> Pooled:
        is_one = isinstance(fields.given.get("input"), str)
        texts = [fields.required("input", str)] if is_one else fields.required("input", list)
        if not all(isinstance(text, str) for text in texts):
            raise fields.wrong(
                "input",
                "should be text, since token ids are most often those of OpenAI's tokenizer. "
                "In LangChain, pass check_embedding_ctx_length=False",
            )
        _check_count(fields, "input", texts)
        self._as_base64 = fields.one_of("encoding_format", ("float", "base64")) == "base64"
        self._dimensions = fields.count("dimensions", 1, embedder.width)
        fields.refuse_rest(harmless=["model", "user"])
        return embedder.embedding(texts, truncate, deadline)

    def _write(self, result: Floats) -> Json:
        if self._dimensions:
            result = result[:, : self._dimensions]
            result = unit_rows(result) if self._embedder.normalizes else result
        rows = [
            base64.b64encode(row.tobytes()).decode() if self._as_base64 else row.tolist() for row in result
        ]
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return {"object": "list", "data": data}


class Reranking(Retrieval):
    def _read(self, embedder: Embedder, fields: Fields, truncate: bool, deadline: float) -> Pooled:
        query = fields.required("query", str)
        self._documents = []
        for document in fields.required("documents", list):
            match document:
                case str(text) | {"text": str(text)}:
                    self._documents.append(text)
                case _:
                    raise fields.wrong("documents", "should hold strings, or objects with a text")
        _check_count(fields, "documents", self._documents)
        self._top_n = fields.count("top_n", 1)
        self._returns_documents = fields.optional("return_documents", bool)
        fields.refuse_rest(harmless=["model", "user"])
        return embedder.ranking(query, self._documents, truncate, deadline)

    def _write(self, result: Floats) -> Json:
        results = []
        for index in np.argsort(-result, kind="stable")[: self._top_n].tolist():
            entry: Json = {"index": index, "relevance_score": float(result[index])}
            if self._returns_documents:
                entry["document"] = {"text": self._documents[index]}
            results.append(entry)
        return {"id": new_id("rerank-"), "results": results}
