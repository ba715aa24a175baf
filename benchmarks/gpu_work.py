"""What people do besides one request at a time: prompts beside replies, documents and short turns."""

import io
import itertools
import string
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common import timed
from gpu_rates import RNG, random_ids, varied

import strata
from strata._text.pictures import data_url

DOCUMENT, ANSWER = 4000, 400  # tokens
PEOPLE = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 24},
            "age": {"type": "integer", "maximum": 99},
        },
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}


@contextmanager
def in_background(work: Callable[[threading.Event], object]) -> Iterator[None]:
    """`work` runs on another thread until the event that it is given is set."""
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work, stop := threading.Event())
        try:
            yield
        finally:
            stop.set()
            done.result()


def beside_a_stream(model: strata.Model, measure: Callable[[], float]) -> tuple[float, float]:
    """What `measure` gives while a reply is being written, and that reply's longest pause in seconds."""
    times: list[float] = []

    def read(stop: threading.Event) -> None:
        with model.stream(random_ids(1), **varied(model, 50_000)) as stream:
            for _ in itertools.takewhile(lambda _: not stop.is_set(), stream):
                times.append(time.perf_counter())

    with in_background(read):
        while len(times) < 20:
            time.sleep(0.01)
        first = len(times)
        figure = measure()
        time.sleep(0.1)
    return figure, max(after - before for before, after in itertools.pairwise(times[first - 1 :]))


def answer_documents(model: strata.Model, documents: list[Any], at_once: int) -> float:
    """Documents a second. Each of several workers starts once the one before has read its first document."""
    turn = threading.Semaphore()

    def answer(worker: int) -> None:
        turn.acquire()
        for number, document in enumerate(documents[worker::at_once]):
            with model.stream(document, **varied(model, ANSWER)) as stream:
                next(event for event in stream if not isinstance(event, strata.Progress))
                if number == 0:
                    turn.release()
                list(stream)

    with ThreadPoolExecutor(at_once) as pool:
        return len(documents) / timed(lambda: list(pool.map(answer, range(at_once))))


def random_texts(count: int) -> list[str]:
    """In the synthetic vocabulary each character is a token."""
    letters = list(string.ascii_letters + string.digits + string.punctuation)
    return ["".join(RNG.choice(letters, DOCUMENT)) for _ in range(count)]


def run_batch(model: strata.Model, texts: list[str]) -> float:
    """Documents a second."""
    documents = [strata.batch.Document(str(number), text) for number, text in enumerate(texts)]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run.jsonl")
        return len(texts) / timed(
            lambda: strata.batch.run(model, documents, "Why?", out=out, **varied(model, ANSWER))
        )


def first_token_ms(model: strata.Model, prefix: list[int], new: int) -> float:
    prompt = prefix + random_ids(new)
    started = time.perf_counter()
    reply = model.generate(prompt, max_tokens=1)
    elapsed = time.perf_counter() - started
    assert reply.usage.cached_tokens >= len(prefix)
    model.generate(random_ids(1), **varied(model, 16))  # as between two turns, decoding takes the memory back
    return 1000 * elapsed


def use_pytorch(stop: threading.Event) -> None:
    """Each call here takes the driver's lock, and waits for the whole device."""
    import torch

    while not stop.is_set():
        matrix = torch.randn(512, 512, device="cuda")
        (matrix @ matrix).sum()
        del matrix
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        time.sleep(0.001)


def tower_ms(model: strata.Model, side: int) -> float:
    """From a new picture's pixels to its rows. Decoding its file, and the text model, are left out."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(RNG.integers(256, size=(side, side, 3), dtype="u1")).save(file, "JPEG")
    vision = model._runtime.vision
    assert vision
    picture = vision.picture(data_url(file.getvalue()))
    picture.tiles()
    started = time.perf_counter()
    request, _ = vision.encode(picture)
    while not request.finished:
        time.sleep(1e-4)
    if request.error:
        raise request.error
    return 1000 * (time.perf_counter() - started)
