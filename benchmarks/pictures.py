"""Time SmolVLM from a picture's file to its first token on the CPU, in turns with llama.cpp's server.

Both read the same Q8_0 files. Every round has a new picture, so that nothing is cached.
"""

import argparse
import base64
import io
import itertools
import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from common import Row, alternate, print_table
from PIL import Image

import strata

SIZE = 1024, 256  # one line of four tiles, and the whole picture
START_SECONDS = 60


def chat_about(seed: int, size: tuple[int, int]) -> list[dict[str, Any]]:
    coarse = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(size).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe it."}]
    return [{"role": "user", "content": parts}]


@contextmanager
def llama_server(program: Path, model: Path, tower: Path, threads: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", model, "--mmproj", tower, "-t", threads, "-c", 4096, "--port", port]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(START_SECONDS):
                time.sleep(1)
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
            yield f"http://127.0.0.1:{port}/v1/chat/completions"
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path, help="llama.cpp's llama-server")
    parser.add_argument("model", type=Path, help="SmolVLM-256M-Instruct in Q8_0")
    parser.add_argument("mmproj", type=Path, help="its tower in Q8_0")
    parser.add_argument("--size", type=int, nargs=2, default=SIZE, metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    chats = (chat_about(seed, tuple(arguments.size)) for seed in itertools.count())
    tokens = {}
    with (
        strata.Model(
            arguments.model, vision=arguments.mmproj, device="cpu", threads=arguments.threads
        ) as model,
        llama_server(arguments.llama_server, arguments.model, arguments.mmproj, arguments.threads) as url,
    ):

        def ours() -> float:
            chat = next(chats)
            started = time.perf_counter()
            tokens["strata"] = model.chat(chat, max_tokens=1).usage.prompt_tokens
            return time.perf_counter() - started

        def theirs() -> float:
            body = json.dumps({"messages": next(chats), "max_tokens": 1}).encode()
            started = time.perf_counter()
            with urllib.request.urlopen(urllib.request.Request(url, body)) as response:
                tokens["llama.cpp"] = json.load(response)["usage"]["prompt_tokens"]
            return time.perf_counter() - started

        own, peer = alternate(arguments.rounds, ours, theirs)
    print_table(
        [
            Row("strata", own, " s", note=f"{tokens['strata']} tokens"),
            Row("llama.cpp", peer, " s", note=f"{tokens['llama.cpp']} tokens"),
            Row("picture to first token, against llama.cpp", np.divide(peer, own).tolist(), "x", 1.3, 2.5),
        ]
    )


if __name__ == "__main__":
    main()
