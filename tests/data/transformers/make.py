"""Store what transformers predicts, in float32, for the tests in test_accuracy.py. Needs torch.

Each file is laid out like flash-next-mini's reference.npz. Token ids are stored, so no tokenizer is on trial.
The code is CPython's (3.11): Copyright Python Software Foundation, under the PSF License Version 2.
"""

import colorsys
import inspect
import statistics
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODELS = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
MOST_TOKENS = 384

PROSE = """\
The ferry left the harbour at six, before the bakery had opened, and most of its passengers were asleep \
by the time it passed the lighthouse. Marta stayed on deck. She had made the crossing every spring for \
23 years, first with her father and later alone, to count the birds that nest on the northern cliffs. In \
the early years there had been about 4,000 pairs. Last season she had found fewer than 900.

Nobody agreed on the cause. The fishermen blamed the warmer water, which had driven the sand eels \
further out to sea, so that a parent now had to fly for two hours to bring home a single meal. The \
farmers blamed the rats. A professor from the mainland had spent one wet week on the island and written \
a paper that blamed the fishermen.

Counting is slower work than people suppose. A cliff is divided into strips, each strip is photographed \
from a boat, and every nest in every photograph is marked by hand, twice, by two people who may not \
compare notes. If their totals differ by more than five per cent, the strip is counted again. The method \
has not changed since 1986, and that is its chief virtue: a better one would give numbers that could not \
be compared with the old.

By nine the island had risen out of the haze. She could see the white stains on the rock, and then the \
birds themselves, turning above it like smoke. She took out her notebook, wrote the date and the \
direction of the wind, and sharpened her pencil."""

CHINESE = """\
春天到了，河边的柳树发了新芽。每天早上，爷爷都带着小狗去公园散步，然后到市场买新鲜的蔬菜和水果。\
他常说，做饭和读书一样，不能着急。今天是3月15日，天气很好，我们打算下午一起去爬山 🌄，晚上回家包饺子。"""

CHAT = [
    {"role": "system", "content": "You are a patient teacher. Keep your answers short."},
    {"role": "user", "content": "Why does ice float on water?"},
    {
        "role": "assistant",
        "content": "When water freezes, its molecules lock into an open, six-sided lattice that takes up "
        "about 9% more room than the liquid. The same mass in a larger volume is less dense, so it floats.",
    },
    {"role": "user", "content": "A block of ice weighs 46 kg. What is its volume? Show the steps."},
    {
        "role": "assistant",
        "content": "1. The density of ice is about 920 kg per cubic metre.\n2. Volume is mass divided by "
        "density.\n3. 46 / 920 = 0.05.\n\nThe block's volume is **0.05 cubic metres**, or 50 litres.",
    },
    {"role": "user", "content": "Thanks! How do I say that ice floats in French and in Chinese?"},
    {"role": "assistant", "content": "In French: « La glace flotte sur l'eau. » In Chinese: 冰浮在水面上。"},
]


def predictions(repository):
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    template = transformers.AutoTokenizer.from_pretrained(repository)
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    texts = {
        "prose": PROSE,
        "code": "\n".join(map(inspect.getsource, (colorsys.rgb_to_hls, colorsys.hsv_to_rgb))),
        "more code": inspect.getsource(statistics.median),
        "chinese": CHINESE,
        "chat": template.apply_chat_template(CHAT, tokenize=False),
    }
    arrays = {"names": list(texts)}
    for name, text in texts.items():
        ids = tokenizer.encode(text, add_special_tokens=False).ids[:MOST_TOKENS]
        with torch.inference_mode():
            top = model(torch.tensor([ids])).logits[0].log_softmax(-1).topk(32)
        arrays[f"{name}.prompt_ids"] = np.array(ids, np.int32)
        arrays[f"{name}.top_ids"] = top.indices.numpy().astype(np.uint16)
        arrays[f"{name}.top_logprobs"] = top.values.numpy()
    return arrays


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, repository in MODELS.items():
        np.savez_compressed(Path(__file__).with_name(f"{name}.npz"), **predictions(repository))
