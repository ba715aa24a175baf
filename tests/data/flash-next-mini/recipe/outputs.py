"""The expected outputs, from transformers."""

import json
import random

import numpy as np
import torch
from safetensors.torch import load_file

from recipe.config import STREAMS, WIDTH
from recipe.corpus import conversations
from recipe.network import delay
from recipe.weights import transformers_modules


class Reference:
    """The exported checkpoint, run by transformers in float32."""

    def __init__(self, checkpoint):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        self.lm = AutoModelForCausalLM.from_pretrained(
            checkpoint, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        ).eval()
        self.head = transformers_modules()[1]
        weights = load_file(checkpoint / "model.safetensors")
        self.head.load_state_dict(
            {k.removeprefix("mtp."): v for k, v in weights.items() if k.startswith("mtp.")}
        )

    def trunk(self, ids):
        """Return log-probabilities [time, vocab] and each layer's output [layer, time, stream * width]."""
        outputs = []
        hooks = [
            layer.register_forward_hook(lambda _m, _i, out: outputs.append(out))
            for layer in self.lm.model.layers
        ]
        logits = self.lm(ids[None], use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        return logits.log_softmax(-1), torch.cat(outputs)

    def mtp(self, ids, previous, wide=False):
        """Slot t reads ids[t] and previous[t]. Returns log-probabilities and the head's residual.

        `wide` takes one RMS over all streams of `previous` instead of one for each stream.
        """
        from transformers.masking_utils import create_compression_mask

        head, model = self.head, self.lm.model
        head.pre_fc_norm_hidden.group_size = None if wide else WIDTH
        token = head.fc_embedding(head.pre_fc_norm_embedding(model.embed_tokens(ids)))
        hidden = head.fc_hidden(head.pre_fc_norm_hidden(previous).unflatten(-1, (STREAMS, WIDTH)))
        joined = (hidden + token[:, None]).flatten(1)[None]
        angles = model.rotary_emb(joined, torch.arange(len(ids)).view(1, 1, -1))
        mask = create_compression_mask(
            config=model.config, inputs_embeds=joined, attention_mask=None, cache=None
        )
        residual = head.layers[0](joined, position_embeddings=angles, attention_mask=mask)[0]
        return self.lm.lm_head(head.hyper_connection_mixer(residual)).log_softmax(-1), residual

    def greedy(self, ids, count):
        """Continue with the cache, without stopping at end tokens."""
        cache, step, made = None, ids, []
        for _ in range(count):
            out = self.lm(step[None], cache=cache, use_cache=True)
            cache, step = out.cache, out.logits[0, -1:].argmax(-1)
            made.append(step)
        return torch.cat(made)


def choose_prompts(tokenizer, files, seed):
    """Cut each prompt from a different held-out file, starting at a top-level definition."""
    rng = random.Random(seed)
    names = sorted(files)
    rng.shuffle(names)
    prompts = {}
    for label, length in (("long", 1980), ("medium", 600), ("small", 100), ("short", 16)):
        while label not in prompts:
            name = names.pop()
            text = files[name]
            starts = [i + 1 for i in range(len(text)) if text.startswith(("\ndef ", "\nclass "), i)]
            ids = tokenizer.encode(text[rng.choice(starts) :]) if starts else []
            if len(ids) >= length:
                prompts[label] = name, tokenizer.decode(ids[:length])
    while "chat" not in prompts:
        name = names.pop()
        requests = [messages[:1] for messages, tools in conversations(files[name], rng) if not tools]
        if requests:
            text = tokenizer.apply_chat_template(
                rng.choice(requests), add_generation_prompt=True, tokenize=False
            )
            prompts["chat"] = name, text
    return prompts


def top(prefix, log_probs, count):
    values, ids = log_probs.topk(count)
    return {prefix + "top_ids": ids.numpy().astype(np.int16), prefix + "top_logprobs": values.numpy()}


@torch.no_grad()
def reference(args):
    model = Reference(args.work / "hf")
    files = json.loads((args.work / "held_out.json").read_text())
    files = {name: text for name, text in files.items() if name not in args.skip}
    prompts = choose_prompts(model.tokenizer, files, args.seed)
    arrays = {"names": np.array(["short", "chat", "small", "medium", "long"])}
    for label, (source, text) in prompts.items():
        prompt = torch.tensor(model.tokenizer.encode(text))
        greedy = model.greedy(prompt, 64)
        ids = torch.cat([prompt, greedy])
        log_probs, layers = model.trunk(ids)
        assert torch.equal(log_probs[len(prompt) - 1 : -1].argmax(-1), greedy), (
            "cached and uncached passes differ"
        )
        previous = delay(layers[-1:], 1)[0]
        draft_log_probs, draft_residual = model.mtp(ids, previous)

        # A three-token draft made right after the prompt; each step reads the residual of the step before.
        chain_ids, chain_previous, chain = ids[: len(prompt) + 1], previous[: len(prompt) + 1], []
        for _ in range(3):
            step_log_probs, step_residual = model.mtp(chain_ids, chain_previous)
            chain.append(step_log_probs[-1])
            chain_ids = torch.cat([chain_ids, step_log_probs[-1:].argmax(-1)])
            chain_previous = torch.cat([chain_previous, step_residual[-1:]])

        entry = {
            "text": np.array(text),
            "source": np.array(source),
            "prompt_ids": prompt.numpy().astype(np.int32),
            "greedy_ids": greedy.numpy().astype(np.int32),
            **top("", log_probs, 32),
            **top("mtp_", draft_log_probs, 32),
            **top("chain_", torch.stack(chain), 32),
            **top("mtp_wide_", model.mtp(ids, previous, wide=True)[0], 32),
            **top("mtp_wide_from1_", model.mtp(ids[1:], previous[1:], wide=True)[0], 32),
        }
        if label == "short":
            entry["residuals"] = layers[:, : len(prompt)].unflatten(-1, (STREAMS, WIDTH)).numpy()
            entry["mtp_residual"] = draft_residual[: len(prompt)].unflatten(-1, (STREAMS, WIDTH)).numpy()
        arrays |= {f"{label}.{key}": value for key, value in entry.items()}
        print(label, source, len(prompt), repr(model.tokenizer.decode(greedy)))
    np.savez_compressed(args.out, **arrays)
