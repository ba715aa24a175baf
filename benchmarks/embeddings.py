"""Embed 1,000 sentences with MiniLM on the CPU, in turns with ONNX Runtime and llama.cpp.

Needs onnxruntime. strata's and ONNX Runtime's times include tokenizing and pooling. llama.cpp's is the time
that it reports for its passes, which leaves out both.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import tokenizers
from common import Row, alternate, print_table, timed
from huggingface_hub import hf_hub_download

import strata

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX = "Xenova/all-MiniLM-L6-v2"
SENTENCES = 1000
BATCH = 32  # sentences, as in sentence-transformers


def sentences() -> list[str]:
    """Prose from Python's own help texts."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    found = re.findall(r"(?<=\. )[A-Z][^.]{30,300}\.", text)
    return list(dict.fromkeys(found))[:SENTENCES]


def onnx_embedder(file: str, threads: int) -> Callable[[list[str]], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX, f"onnx/{file}"), options)
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str]) -> np.ndarray:
        encoded = [each.ids for each in tokenizer.encode_batch(texts)]
        order = np.argsort(list(map(len, encoded)))  # so that batches need little padding
        sums = []
        for start in range(0, len(order), BATCH):
            batch = [encoded[index] for index in order[start : start + BATCH]]
            ids = np.array([each + [0] * (len(batch[-1]) - len(each)) for each in batch])
            mask = (ids > 0).astype(np.int64)
            rows = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            sums.append((mask[:, None].astype(np.float32) @ rows)[:, 0])
        found = np.vstack(sums)[np.argsort(order)]
        return found / np.linalg.norm(found, axis=1, keepdims=True)

    return embed


def llama_seconds(program: Path, model: Path, texts: Path, threads: int) -> float:
    options = ["-c", "512", "-b", "512", "-ub", "512", "--perf", "-v", "--embd-output-format", "none"]
    command = [program, "-m", model, "-f", texts, "-t", threads, *options]
    log = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"prompt eval time = +([\d.]+) ms", log)[-1]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_embedding", type=Path, help="llama.cpp's llama-embedding")
    parser.add_argument("gguf", type=Path, help="MiniLM in Q8_0, from llama.cpp's converter")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    threads = arguments.threads
    texts = sentences()
    with (
        strata.Model(MODEL, device="cpu", threads=threads) as own,
        strata.Model(arguments.gguf, device="cpu", threads=threads) as published,
        tempfile.TemporaryDirectory() as folder,
    ):
        embedders = {
            "strata": own.embed,
            "strata, on llama.cpp's file": published.embed,
            "ONNX Runtime, float32": onnx_embedder("model.onnx", threads),
            "ONNX Runtime, int8": onnx_embedder("model_quantized.onnx", threads),
        }
        results = {name: embed(texts) for name, embed in embedders.items()}
        runs = {name: partial(timed, partial(embed, texts)) for name, embed in embedders.items()}
        lines = Path(folder) / "sentences.txt"
        lines.write_text("\n".join(texts))
        runs["llama.cpp"] = partial(llama_seconds, arguments.llama_embedding, arguments.gguf, lines, threads)
        seconds = dict(zip(runs, alternate(arguments.rounds, *runs.values()), strict=True))
        print(f"{len(texts)} sentences, {own.stats.prompt_tokens // (arguments.rounds + 1)} tokens")

    exact = results["ONNX Runtime, float32"]
    notes = {name: f"least cosine {(found * exact).sum(1).min():.4f}" for name, found in results.items()}
    rows = [Row(name, samples, " s", note=notes.get(name, "")) for name, samples in seconds.items()]
    faster = min("ONNX Runtime, float32", "llama.cpp", key=lambda name: statistics.median(seconds[name]))
    for peer, limits in ((faster, (1.0, 1.8)), ("ONNX Runtime, int8", ())):
        rows.append(
            Row(f"against {peer}", np.divide(seconds[peer], seconds["strata"]).tolist(), "x", *limits)
        )
    print_table(rows)


if __name__ == "__main__":
    main()
