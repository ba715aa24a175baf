"""`Model`: a model loaded in this process."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, Unpack, cast

import numpy as np
from numpy.typing import NDArray

from strata._chat import as_tools
from strata._chat.tools import ToolLike
from strata._conversation.history import History, as_list, as_messages
from strata._conversation.options import ChatOptions, Options, check_options
from strata._conversation.replying import Replying
from strata._conversation.scoring import Scoring
from strata._conversation.session import AsyncSession, Session
from strata._conversation.stream import Stream, finish
from strata._conversation.threads import FOR_FILES, FOR_PROMPTS, within
from strata._conversation.turn import Request
from strata._devices.discovery import DeviceChoice
from strata._embedding import Embedder
from strata._errors import ClosedError
from strata._events import Logprob, Progress, Reply
from strata._gguf import open_pack
from strata._loading.expert_scores import ExpertScores
from strata._loading.heads import parse_mtp, with_head
from strata._loading.loader import Loader
from strata._loading.lookup import resolve
from strata._loading.open_files import OpenFiles
from strata._loading.planning import Plan
from strata._loading.towers import find_tower, parse_vision
from strata._options import Think
from strata._runtime import Runtime, deadline_for
from strata._scheduling import Job, Stats
from strata._support.arguments import check_number
from strata._support.sizes import parse_limit
from strata._text import Tokenizer

TokenIds = Sequence[int] | NDArray[np.integer[Any]]


class Model:
    """Any thread may call it; concurrent requests run as one batch, and reuse each other's prefixes.

    Args:
        source: a GGUF (any shard), a folder, "org/repo" or "org/repo:Q4_K_M". Safetensors are converted once.
        device: "auto" (a GPU if there is one), "cuda:0", "hip:0", a list of two GPUs, "cpu", one build of it
            such as "cpu:avx2", "numpy", or a plug-in: its name, a `Backend` or a `NativeBackend`.
            A list may end with the CPU's build that helps its GPUs: ["cuda:0", "cpu:avx2"].
        context: the most tokens in one sequence. None: the model's own, as far as memory allows.
        kv: how attention's keys and values are stored.
        vram: the most to take of each GPU, such as "16GiB", or "-2GiB" to leave that much. None: all.
        ram: the same for the host's memory.
        threads: None: one for each core that affinity and cgroups allow.
        repeatable: a request gives the same bits whatever is cached, drafted or beside it. It is slower.
        mtp: the MTP head that drafts: "auto" (one inside or beside the file), a path, a hub name, or None.
        vision: the tower that reads pictures: "auto" (one beside the file), a path, a hub name, or None.
        cache_dir: a folder for prefixes (within `cache_size`) and expert scores that outlive the process.
        progress: is told how far a download or a conversion has come.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        device: DeviceChoice = "auto",
        context: int | None = None,
        kv: Literal["int8", "f16"] = "int8",
        vram: int | str | None = None,
        ram: int | str | None = None,
        threads: int | None = None,
        repeatable: bool = False,
        mtp: str | os.PathLike[str] | None = "auto",
        vision: str | os.PathLike[str] | None = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str = "16GiB",
        progress: Callable[[Progress], None] | None = None,
    ) -> None:
        loader = Loader(device, context, kv, vram, ram, threads, repeatable)
        folder = None if cache_dir is None else Path(cache_dir).expanduser().absolute()
        cache_bytes = parse_limit("cache_size", cache_size)
        head = parse_mtp(mtp)
        wanted = parse_vision(vision)
        self._kv = kv
        pack = with_head(open_pack(resolve(source, progress)), head, progress)
        tower = find_tower(pack, source, wanted, progress)
        with ThreadPoolExecutor(1, "strata-tokenizer") as pool:  # the engine opens without the GIL
            tokenizer = pool.submit(Tokenizer, pack.metadata)
            files = OpenFiles(pack)
            scores = ExpertScores(folder, pack) if folder else None
            engine, self._plan, for_tower = loader.open(pack, scores.read() if scores else (), tower)
            parts = pack, files, engine, self._plan.context, tokenizer
            self._opened = (
                Runtime(*parts, folder, cache_bytes, scores, tower, for_tower)
                if engine.gives_logits
                else Embedder(*parts)
            )

    @property
    def _runtime(self) -> Runtime:
        if isinstance(self._opened, Embedder):
            use = "a reranker: use rerank" if self._opened.ranks else "a model for embeddings: use embed"
            raise ValueError(f"{self.name} writes no text, since it is {use}")
        return self._opened

    @property
    def _embedder(self) -> Embedder:
        if isinstance(self._opened, Runtime):
            raise ValueError(f"{self.name} writes text, and is neither a model for embeddings nor a reranker")
        return self._opened

    @classmethod
    async def open(cls, source: str | os.PathLike[str], **options: Any) -> Self:
        """`Model(source, **options)` on another thread, from which `progress` is called too.

        If the task is cancelled, a download or conversion stops, and whatever was loaded is freed.
        """
        report = options.pop("progress", None)
        is_wanted = True

        def progress(event: Progress) -> None:
            if not is_wanted:
                raise ClosedError("opening the Model was cancelled")
            if report is not None:
                report(event)

        def load() -> Any:
            model = cls(source, progress=progress, **options)
            if not is_wanted:
                model.close()
            return model

        try:
            return cast(Self, await FOR_FILES.run(load))
        except BaseException:
            is_wanted = False
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        import anyio

        with anyio.CancelScope(shield=True):
            await FOR_FILES.run(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<strata.Model {self.name!r}, context {self.context}>"

    def close(self) -> None:
        """End live requests with `ClosedError`, and free memory and threads. Closing twice does nothing."""
        self._opened.close()

    @property
    def name(self) -> str:
        return self._opened.name

    @property
    def context(self) -> int:
        """The most tokens in one sequence: a prompt and its reply."""
        return self._opened.context

    @property
    def plan(self) -> Plan:
        """Where its parts lie. Print it for a table."""
        return self._plan

    @property
    def end_tokens(self) -> frozenset[int]:
        """The ids that end a reply."""
        return self._runtime.tokenizer.stop_ids

    @property
    def stats(self) -> Stats:
        counters = self._opened.counters
        return replace(
            self._opened.stats(),
            generated_tokens=counters.generated_tokens,
            finished_requests=counters.finished_requests,
            failed_requests=counters.failed_requests,
        )

    def clear_cache(self) -> None:
        """Forget every prompt that has been read, in `cache_dir` too. Sessions keep their messages."""
        self._runtime.call(self._runtime.clear_cache, None)

    async def async_clear_cache(self) -> None:
        """`clear_cache`, for async code."""
        await self._runtime.call_async(self._runtime.clear_cache)

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """Never adds BOS. With `special`, the spellings of control tokens become those tokens."""
        return self._opened.tokenizer.encode(text, special)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._opened.tokenizer.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        return self._opened.tokenizer.piece(token)

    def render(
        self,
        messages: Sequence[Any],
        tools: Sequence[ToolLike] | None = None,
        *,
        think: Think | None = None,
        template_options: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The prompt that `chat` would read, with a placeholder token for each row of a picture."""
        given = {
            "think": think,
            "template_options": template_options,
            "continue_final_message": continue_final_message,
        }
        prompt = self._runtime.render(messages, as_tools(tools or ()), check_options(given, chat=True))
        return self._runtime.with_placeholders(prompt)

    def logits(self, ids: TokenIds, last: int | None = None) -> NDArray[np.float32]:
        """[rows, vocabulary]: row i scores the token after `ids[i]`. `last` keeps that many last rows."""
        prompt = self._runtime.check_ids(ids)
        rows = len(prompt) if last is None else check_number("last", last, int, 1, len(prompt))
        logits = np.empty((rows, self._runtime.engine.vocabulary), np.float32)
        self._runtime.run(Job(prompt=prompt, logits=logits, marks=[len(prompt) - rows]))
        return logits

    def score(
        self,
        prompt: str | TokenIds,
        continuation: str | TokenIds,
        *,
        top: int = 0,
        timeout: float | None = None,
    ) -> list[Logprob]:
        """The log-probability of each token of `continuation`, and of the `top` likeliest in its place.

        Texts are read as `generate` reads them, and are tokenized apart.
        """
        with self._runtime.counters.request():
            deadline = _deadline(timeout)
            scoring = within(partial(Scoring, self._runtime, prompt, continuation, top, deadline), deadline)
            self._runtime.run(scoring.job)
            return scoring.logprobs()

    async def async_score(
        self,
        prompt: str | TokenIds,
        continuation: str | TokenIds,
        *,
        top: int = 0,
        timeout: float | None = None,
    ) -> list[Logprob]:
        """`score`, for async code."""
        with self._runtime.counters.request():
            deadline = _deadline(timeout)
            prepare = partial(Scoring, self._runtime, prompt, continuation, top, deadline)
            scoring = await FOR_PROMPTS.run(prepare, deadline)
            await self._runtime.run_async(scoring.job)
            return await FOR_PROMPTS.run(scoring.logprobs)

    def embed(
        self, texts: Sequence[str], *, truncate: bool = False, timeout: float | None = None
    ) -> NDArray[np.float32]:
        """[texts, width], pooled and normed as the model says. `truncate` cuts a text that is too long."""
        with self._embedder.counters.request():
            return self._embedder.embedding(texts, truncate, _deadline(timeout)).run()

    async def async_embed(
        self, texts: Sequence[str], *, truncate: bool = False, timeout: float | None = None
    ) -> NDArray[np.float32]:
        """`embed`, for async code."""
        with self._embedder.counters.request():
            prepare = partial(self._embedder.embedding, texts, truncate, _deadline(timeout))
            return await (await FOR_PROMPTS.run(prepare)).run_async()

    def rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False, timeout: float | None = None
    ) -> NDArray[np.float32]:
        """How well each document answers the query, from 0 to 1. `truncate` cuts a pair that is too long."""
        with self._embedder.counters.request():
            return self._embedder.ranking(query, documents, truncate, _deadline(timeout)).run()

    async def async_rerank(
        self, query: str, documents: Sequence[str], *, truncate: bool = False, timeout: float | None = None
    ) -> NDArray[np.float32]:
        """`rerank`, for async code."""
        with self._embedder.counters.request():
            prepare = partial(self._embedder.ranking, query, documents, truncate, _deadline(timeout))
            return await (await FOR_PROMPTS.run(prepare)).run_async()

    def generate(self, prompt: str | TokenIds, **options: Unpack[Options]) -> Reply:
        """Continue token ids, or raw text, which may hold control tokens and gets a BOS if one is used."""
        return finish(self._stream(prompt, False, options))

    def chat(self, messages: str | Sequence[Any], **options: Unpack[ChatOptions]) -> Reply:
        """Reply to OpenAI-shaped messages, or to one user's message given as text. Nothing is remembered."""
        return finish(self._stream(as_list(messages), True, options))

    def stream(self, prompt: str | TokenIds | Sequence[Any], **options: Unpack[ChatOptions]) -> Stream:
        """`generate` for text or token ids, and `chat` for a list of messages, as events."""
        chat = isinstance(prompt, list | tuple) and any(
            not isinstance(item, int | np.integer) for item in prompt[:1]
        )
        return self._stream(prompt, chat, options)

    def _stream(self, prompt: Any, chat: bool, options: Mapping[str, Any]) -> Stream:
        return Stream(
            Replying(self._runtime, lambda: Request(prompt, chat, check_options(options, chat=chat)))
        )

    def session(
        self,
        *,
        system: str | None = None,
        messages: Sequence[Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Session:
        """A conversation that begins with `system`, then `messages`. Its options are its calls' defaults."""
        return Session(self._history(system, messages, options))

    def async_session(
        self,
        *,
        system: str | None = None,
        messages: Sequence[Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncSession:
        """`session`, for async code."""
        return AsyncSession(self._history(system, messages, options))

    def _history(
        self, system: str | None, messages: Sequence[Any] | None, options: Mapping[str, Any]
    ) -> History:
        opening = as_messages(None if system is None else {"role": "system", "content": system})
        return History(self._runtime, opening + as_messages(messages), options)

    def load_session(self, path: str | os.PathLike[str], **options: Unpack[ChatOptions]) -> Session:
        """Open a saved Session. `options` replace saved ones, whose tools and schema are only JSON."""
        return Session(History.load(self._runtime, path, options))

    async def load_async_session(
        self, path: str | os.PathLike[str], **options: Unpack[ChatOptions]
    ) -> AsyncSession:
        """`load_session`, for async code."""
        return AsyncSession(await FOR_FILES.run(partial(History.load, self._runtime, path, options)))


def _deadline(timeout: float | None) -> float:
    return deadline_for(check_options({"timeout": timeout}, chat=False)["timeout"])
