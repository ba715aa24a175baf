"""Runs llama.cpp's converter, for the scripts that make references."""

import json
import runpy
import sys

from data.convert import tiny


def llama_cpp_output(llama_cpp, folder, *options):
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    import gguf
    from conversion.base import ModelBase, TextModel

    # It knows pre-tokenizers by a hash of their output, and is misled by transformers 5's layer names.
    TextModel.get_vocab_base_pre = lambda *_: "qwen35"
    TextModel._set_vocab_glm = TextModel._set_vocab_gpt2  # the tiny vocabulary lacks GLM's markers
    from conversion.gemma import Gemma3Model, Gemma4Model

    Gemma4Model.set_vocab = TextModel._set_vocab_gpt2
    modify = Gemma3Model.modify_tensors  # which would cut the embeddings down to the tokenizer's size
    Gemma3Model.modify_tensors = lambda self, data, name, layer: (
        TextModel.modify_tensors if "embed_tokens" in name else modify
    )(self, data, name, layer)
    ModelBase.load_hparams = staticmethod(lambda *_, **__: json.loads((folder / "config.json").read_text()))
    out = folder / "out.gguf"
    sys.argv = [
        str(llama_cpp / "convert_hf_to_gguf.py"),
        str(folder),
        "--outtype",
        "f32",
        "--outfile",
        str(out),
        *options,
    ]
    runpy.run_path(sys.argv[0], run_name="__main__")
    reader = gguf.GGUFReader(out)
    return {
        "metadata": {
            k: f.contents() for k, f in reader.fields.items() if not k.startswith(("GGUF.", "general."))
        },
        "tensors": {t.name: [t.shape[::-1].tolist(), tiny.fingerprint(t.data)] for t in reader.tensors},
    }


def write_json(path, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
