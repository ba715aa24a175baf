"""Makes the references. Needs torch, transformers 5.27 and Pillow, and for llama_cpp.json llama.cpp's source.

    cd tests && python -m data.pictures.make WORK_FOLDER seeded|smolvlm [LLAMA_CPP_SOURCE]

seeded.npz       for each family, the ids of `seeded_chat`, and the logits of its last rows
smolvlm.npz      for each shape, the prompt's ids, a greedy reply, and the likeliest tokens along it
llama_cpp.json   the mmproj from llama.cpp's converter: metadata, and each tensor's shape and fingerprint
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from data.convert.peer import llama_cpp_output, write_json
from data.pictures import scenes
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

REPLY_TOKENS = 32
TOP = 32


def pictures_in(chat):
    parts = [
        part for message in chat if not isinstance(message["content"], str) for part in message["content"]
    ]
    return [part["image"] for part in parts if part["type"] == "image"]


def seeded(folder):
    chat = scenes.seeded_chat()
    inputs = Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures_in(chat), return_tensors="pt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    counts = iter((inputs["image_grid_thw"].prod(1) // 4).tolist())
    ids = []
    for id in tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]:
        ids += [id] * (next(counts) if id == scenes.PAD else 1)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    batch = torch.tensor([ids])
    logits = model(input_ids=batch, mm_token_type_ids=(batch == scenes.PAD).int(), **inputs).logits[0]
    return {"ids": np.int32(ids), "logits": logits[-scenes.SEEDED_LOGITS :].numpy()}


def smolvlm():
    processor = transformers.AutoProcessor.from_pretrained(scenes.SMOLVLM)
    processor.image_processor = Idefics3ImageProcessorPil.from_pretrained(scenes.SMOLVLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(scenes.SMOLVLM, dtype=torch.float32)
    for name, size in scenes.SHAPES.items():
        chat = [scenes.said(scenes.scene(*size), scenes.QUESTION)]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=pictures_in(chat), return_tensors="pt")
        reply = model.generate(
            **inputs,
            max_new_tokens=REPLY_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        top = torch.cat(reply.logits).log_softmax(1).topk(TOP)
        prompt = inputs["input_ids"][0].numpy()
        print(name, len(prompt), processor.decode(reply.sequences[0, len(prompt) :]), flush=True)
        yield f"{name}.prompt_ids", np.int32(prompt)
        yield f"{name}.greedy_ids", np.int32(reply.sequences[0, len(prompt) :].numpy())
        yield f"{name}.top_ids", np.int32(top.indices.numpy())
        yield f"{name}.top_logprobs", top.values.numpy()


@torch.no_grad()
def main(work, part, llama_cpp=None):
    if part == "smolvlm":
        return np.savez_compressed(scenes.HERE / "smolvlm.npz", **dict(smolvlm()))
    folders = {family: scenes.save(Path(work) / family, family) for family in scenes.FAMILIES}
    found = {f"{family}.{key}": v for family, folder in folders.items() for key, v in seeded(folder).items()}
    np.savez_compressed(scenes.HERE / "seeded.npz", **found)
    if llama_cpp:
        written = {
            family: llama_cpp_output(Path(llama_cpp), path, "--mmproj") for family, path in folders.items()
        }
        write_json(scenes.HERE / "llama_cpp.json", written)


if __name__ == "__main__":
    main(*sys.argv[1:])
