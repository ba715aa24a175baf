"""The engine's sampler, and the Python code that it calls in the middle of a step."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from strata._binding.native import call, ffi, lib, new

# From the tokens so far and a limit, to valid drafts; or None, to be asked no more.
Propose: TypeAlias = Callable[[NDArray[np.int32], int], Sequence[int] | None]


class LogitMasker(Protocol):
    """Limits which tokens may come next. It sees only picked tokens, so drafts never need taking back."""

    @property
    def finished(self) -> bool: ...
    def mask(self) -> NDArray[np.uint32] | None: ...
    def advance(self, token: int, /) -> None: ...


class Token(NamedTuple):
    id: int
    logprob: float
    top: dict[int, float]
    drafted: int  # drafts in the verification batch that this token ends
    accepted: bool  # whether a draft foresaw it


class _Hooks:
    def __init__(self, masker: LogitMasker | None, propose: Propose | None) -> None:
        self.masker, self.propose = masker, propose
        self.failure: BaseException | None = None
        self.mask: Any = None  # kept alive for the engine


@ffi.callback("int32_t(void*, int32_t, const uint32_t**)", error=-1)  # type: ignore[untyped-decorator]
def _masker(context: Any, last: int, mask: Any) -> int:
    hooks = ffi.from_handle(context)
    try:
        if last >= 0:
            hooks.masker.advance(last)
        if (allowed := hooks.masker.mask()) is not None:
            mask[0] = hooks.mask = ffi.from_buffer("uint32_t[]", allowed)
        return int(not hooks.masker.finished)
    except BaseException as error:
        hooks.failure = error
        return -1


@ffi.callback(
    "int32_t(void*, const int32_t*, uint32_t, int32_t*, uint32_t)", error=-1, onerror=lambda *_: None
)  # type: ignore[untyped-decorator]
def _propose(context: Any, tokens: Any, count: int, drafts: Any, limit: int) -> int:
    proposed = ffi.from_handle(context).propose(
        np.frombuffer(ffi.buffer(tokens, 4 * count), np.int32).copy(), limit
    )
    if proposed is None:
        return -1
    kept = list(proposed)[:limit]
    drafts[0 : len(kept)] = kept
    return len(kept)


def _free(process: int, handle: Any) -> None:
    if os.getpid() == process:  # after os.fork it would wait for a reader that is not there
        lib.strata_sampler_free(handle)


class Sampler:
    """Picks one reply's tokens in the engine, and hands them to a reader on any thread.

    `fields` are the numbers of `strata_sampling`. If `masker` raises, the sampler ends with a `failure`.
    """

    def __init__(
        self,
        engine: Any,
        *,
        stop_tokens: Sequence[int] = (),
        bias: Mapping[int, float] | None = None,
        masker: LogitMasker | None = None,
        head: bool = False,
        lookup: bool = False,
        propose: Propose | None = None,
        **fields: float,
    ) -> None:
        bias = bias or {}
        self._hooks = _Hooks(masker, propose)
        self._context = ffi.new_handle(self._hooks)
        pointers = {
            "stop_tokens": ffi.new("int32_t[]", list(stop_tokens)),
            "bias_tokens": ffi.new("int32_t[]", list(bias)),
            "bias_values": ffi.new("float[]", list(bias.values())),
            "guide": _masker if masker else ffi.NULL,
            "propose": _propose,
            "context": self._context,
        }
        drafters = (
            head * lib.STRATA_FROM_HEAD
            + lookup * lib.STRATA_FROM_LOOKUP
            + bool(propose) * lib.STRATA_FROM_CALLER
        )
        counts = {"stop_count": len(stop_tokens), "bias_count": len(bias), "drafters": drafters}
        options = new(
            "strata_sampling",
            **pointers,
            **counts,
            **{"top_p": 1, "repetition_penalty": 1, "logprobs": -1, **fields},
        )
        handle = ffi.new("strata_sampler**")
        call(lib.strata_sampler_create, engine, options, handle)
        self.handle = ffi.gc(handle[0], partial(_free, os.getpid()))
        self._alternatives = options.logprobs
        self._tokens = ffi.new("strata_token[]", lib.STRATA_RUN_AHEAD + lib.STRATA_WINDOW_ROWS)

    @property
    def ready(self) -> bool:
        """Whether it wants another token now."""
        return bool(lib.strata_sampler_state(self.handle) == lib.STRATA_SAMPLING)

    @property
    def ended(self) -> bool:
        return bool(lib.strata_sampler_state(self.handle) > lib.STRATA_PAUSED)

    @property
    def last(self) -> int:
        return int(lib.strata_sampler_last(self.handle))

    @property
    def failure(self) -> BaseException | None:
        return self._hooks.failure

    def read(self, timeout: float) -> tuple[list[Token], bool]:
        """The tokens picked since the last call, after waiting for one; and whether they are the last."""
        count = ffi.new("uint32_t*", len(self._tokens))
        state = lib.strata_sampler_read(self.handle, self._tokens, count, round(1000 * timeout))
        return [self._token(token) for token in self._tokens[0 : count[0]]], state != lib.STRATA_SAMPLING

    def _token(self, token: Any) -> Token:
        top = {token.top_ids[i]: token.top_logprobs[i] for i in range(self._alternatives)}
        return Token(token.id, token.logprob, top, token.drafted, bool(token.accepted))

    def cancel(self) -> None:
        lib.strata_sampler_cancel(self.handle)
