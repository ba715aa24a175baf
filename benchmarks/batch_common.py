"""What the batch benchmarks share: documents of real prose, and llama-cpp-python on the same prompts."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import strata
from strata._conversation.choice import instructions
from strata._loading.lookup import resolve
from strata.batch import Question
from strata.batch._prompts import Prompts, in_json, whole
from strata.batch._questions import Survey
from strata.batch._shapes import Shape

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def passages(model: strata.Model, count: int, tokens: int) -> list[str]:
    """Consecutive pieces of the Python language reference, which every Python has."""
    paragraphs = dict.fromkeys(" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    ids = model.tokenize("\n\n".join(paragraphs))
    assert len(ids) >= count * tokens, "the reference is too short"
    return [model.detokenize(ids[at * tokens :][:tokens]).strip() for at in range(count)]


def prompt_ids(model: strata.Model, text: str, question: Question) -> list[int]:
    """The document and the question in one prompt, as a plain loop would put them."""
    prompts = Prompts(model._runtime, Survey.check({"only": question}, None, "error", {}))
    wording = question.text
    if question.choices:
        wording += "\n" + instructions(question.choices)[0]
    elif question.schema is not None:
        wording = in_json(wording, Shape.of(question))
    return model.render(prompts.messages(whole(text), wording))


def open_peer(source: str | Path, context: int, threads: int, flash: bool) -> Any:
    """Its cache is f16, and it reads only what differs from its last prompt."""
    from llama_cpp import Llama

    return Llama(
        str(resolve(source)),
        n_ctx=context,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        verbose=False,
    )
