"""Makes reference.npz. Needs torch, transformers 5.27 and sentence-transformers.

    cd tests && python -m data.retrieval.make WORK_FOLDER

Each array has a row or a score for each of DOCUMENTS, and then for LONG, cut as the library cuts it.
The seeded Qwen3 reranker is run as its model card says, and without LONG.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from data.retrieval import texts
from sentence_transformers import CrossEncoder, SentenceTransformer

PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def qwen3_scores(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = tokenizer.convert_tokens_to_ids(["yes", "no"])
    prompts = [tokenizer(PROMPT.format(texts.QUERY, each), return_tensors="pt") for each in texts.DOCUMENTS]
    return [model(prompt.input_ids).logits[0, -1, answers].softmax(0)[0].item() for prompt in prompts]


@torch.no_grad()
def main(work):
    everything = [*texts.DOCUMENTS, texts.LONG]
    found = {name: SentenceTransformer(name).encode(everything) for name in texts.EMBEDDERS}
    reranker = CrossEncoder(texts.RERANKER, activation_fn=torch.sigmoid)
    found[texts.RERANKER] = reranker.predict([(texts.QUERY, each) for each in everything])
    found["long query"] = reranker.predict([(texts.LONG, texts.LONG), (texts.LONG, texts.DOCUMENTS[1])])
    embedder = SentenceTransformer(str(texts.save_qwen3(work / "embedding", embeds=True)))
    embedder.tokenizer.pad_token = "<|end|>"
    found["qwen3 embedding"] = embedder.encode(everything, batch_size=1)
    found["qwen3 reranker"] = qwen3_scores(texts.save_qwen3(work / "reranker", embeds=False))
    np.savez_compressed(texts.HERE / "reference.npz", **{k: np.float32(v) for k, v in found.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
