"""evaluation.py FOLDER: lm-evaluation-harness must score a model over HTTP as through transformers."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from loopback import serving

import strata

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a large city on the Seine"]),
    ("Water freezes at zero degrees", ["Celsius", "Fahrenheit", "of latitude"]),
    ("The opposite of hot is", ["cold", "green", "très chaud"]),
    ("One, two, three,", ["four", "nine", "banana"]),
    ("A week has seven", ["days", "months", "legs"]),
    ("Bees make", ["honey", "steel", "寿司"]),
    ("The sun rises in the", ["east", "west", "kitchen"]),
    ("Thank you very", ["much.", "little.", "table."]),
]
# For a whole choice, in nats. The weights are the same, but strata keeps keys and values in 16 bits.
TOLERANCE = 0.05


def task(folder: str) -> dict[str, Any]:
    path = Path(folder, "questions.jsonl")
    path.write_text(
        "".join(json.dumps({"text": text, "choices": choices}) + "\n" for text, choices in QUESTIONS)
    )
    return {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": folder},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }


def evaluate(kind: str, arguments: dict[str, Any]) -> tuple[float, list[tuple[float, bool]]]:
    """The accuracy, and for each choice its log-probability and whether it is the greedy one."""
    import lm_eval

    with tempfile.TemporaryDirectory() as folder:
        results = lm_eval.simple_evaluate(kind, arguments, tasks=[task(folder)], batch_size=4, device="cpu")
    scores = [score for sample in results["samples"]["questions"] for score in sample["filtered_resps"]]
    return results["results"]["questions"]["acc,none"], scores


def main(folder: str) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.gguf")
        strata.quant.convert(folder, file, format="F32")
        with strata.Model(file, device="cpu", kv="f16") as model, serving(model) as origin:
            arguments = {"model": folder, "base_url": f"{origin}/v1/completions", "max_retries": 1}
            accuracy, scores = evaluate("local-completions", arguments)
    expected_accuracy, expected = evaluate("hf", {"pretrained": folder, "dtype": "float32"})
    error = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(scores, expected, strict=True))
    print(f"accuracy {accuracy} and {expected_accuracy}; the log-probabilities differ by {error:.3f} at most")
    assert accuracy == expected_accuracy
    assert error < TOLERANCE
    assert [greedy for _, greedy in scores] == [greedy for _, greedy in expected]


if __name__ == "__main__":
    main(sys.argv[1])
