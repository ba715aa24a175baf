"""State that requests leave behind, for later prompts that begin the same way."""

import itertools
import weakref
from bisect import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from strata._binding.engine import Sequence, Tokens

MOST_ENTRIES = 512


def shared_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(np.argmax(differs)) if differs.any() else length


class Pin:
    """A Session's wish that the state of its last turn be the last to go."""

    keys: frozenset[int] = frozenset()


class Archive(Protocol):
    """A slower tier, which takes what the cache lets go of."""

    def put(self, sequence: Sequence) -> None: ...
    def get(self, prompt: Tokens, longer_than: int) -> Sequence | None: ...
    def distrust(self, tokens: Tokens) -> None: ...


@dataclass(eq=False, slots=True)
class Entry:
    key: int
    sequence: Sequence
    tokens: Tokens
    floor: int  # it serves any length from here up; recurrent state cannot go further back
    priority: int = 0
    overlap: int = 0  # tokens that it shares with the entry before it


class Entries:
    """In the order of their bytes, in which two comparisons tell how much a prompt shares with each."""

    def __init__(self) -> None:
        self._sorted: list[Entry] = []

    def __len__(self) -> int:
        return len(self._sorted)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._sorted)

    def _place(self, tokens: Tokens) -> int:
        return bisect(self._sorted, _as_bytes(tokens), key=lambda entry: _as_bytes(entry.tokens))

    def sharing(self, tokens: Tokens) -> list[tuple[Entry, int]]:
        """Each entry, with the length of the prefix that it has in common with `tokens`."""
        at = self._place(tokens)
        found: list[tuple[Entry, int]] = []
        before, after = self._sorted[:at][::-1], self._sorted[at:]
        for side, between in ((before, before[:-1]), (after, after[1:])):
            if side:
                steps = [shared_length(side[0].tokens, tokens), *(entry.overlap for entry in between)]
                found += zip(side, itertools.accumulate(steps, min), strict=True)
        return found

    def add(self, entry: Entry) -> None:
        self._sorted.insert(at := self._place(entry.tokens), entry)
        for before, after in itertools.pairwise(self._sorted[max(0, at - 1) : at + 2]):
            after.overlap = shared_length(before.tokens, after.tokens)

    def remove(self, *entries: Entry) -> None:
        for entry in entries:
            del self._sorted[at := self._sorted.index(entry)]
            if at < len(self._sorted):
                self._sorted[at].overlap = min(self._sorted[at].overlap, entry.overlap)


def _as_bytes(tokens: Tokens) -> bytes:
    return np.asarray(tokens, np.int32).tobytes()


class PrefixCache:
    """Entries share their pages, so each costs its recurrent state and the pages that only it has.

    Eviction is GreedyDual: an entry's priority is the tokens that it saves, twice that once it has been of
    use, on top of a clock that rises as tokens are evicted. So short side requests go before a long
    conversation, and an abandoned one still ages out.
    """

    def __init__(self, archive: Archive | None = None) -> None:
        self._archive = archive
        self._entries = Entries()
        self._keys = itertools.count()
        self._pins: weakref.WeakSet[Pin] = weakref.WeakSet()
        self._clock = 0

    def __len__(self) -> int:
        return len(self._entries)

    def _search(self, prompt: Tokens, live: Iterable[Sequence]) -> tuple[Entry | None, int, int]:
        best, length, longest = None, 0, 0
        running = (Entry(-1, each, each.tokens(), each.floor) for each in live)
        for entry, shared in self._entries.sharing(prompt) + [
            (each, shared_length(each.tokens, prompt)) for each in running
        ]:
            longest = max(longest, shared)
            if shared >= entry.floor and shared > length:
                best, length = entry, shared
        return best, length, longest

    def held(self, prompt: Tokens, live: Iterable[Sequence] = ()) -> int:
        """How many tokens `find` would give from memory."""
        return self._search(prompt, live)[1]

    def find(self, prompt: Tokens, live: Iterable[Sequence] = ()) -> tuple[Sequence | None, int]:
        """A fork of the longest prefix of `prompt` that is held, and the longest that any entry shares.

        `live` is the state of running requests, which serves as entries do.
        """
        best, length, longest = self._search(prompt, live)
        if self._archive and (restored := self._archive.get(prompt, length)):
            best = self._insert(restored)
            length = shared_length(best.tokens, prompt)
        if best is None:
            return None, longest
        best.priority = max(best.priority, self._clock + 2 * length)
        fork = best.sequence.fork()
        fork.keep(length)
        return fork, longest

    def add(self, sequences: list[Sequence], pin: Pin | None = None, *, reused: int = 0) -> None:
        """Keep what one request leaves behind. It began from `reused` tokens of an earlier one's state."""
        entries = [self._insert(sequence) for sequence in sequences if len(sequence)]
        if not entries:
            return
        # A retry or an edit of this request starts from the same snapshot again.
        start = entries[-1].tokens[:reused]
        entries[:0] = [
            old
            for old, shared in self._entries.sharing(start)
            if len(old.tokens) == shared == len(start) and old not in entries
        ]
        for entry in entries:
            saved = len(entry.tokens) + min(reused, len(entry.tokens))
            entry.priority = max(entry.priority, self._clock + saved)
        if len(entries) > 1:  # the last snapshot serves the next turn even if the template rewrites the reply
            entries[-2].priority = max(entries[-2].priority, entries[-1].priority)
        if pin:
            pin.keys = frozenset(entry.key for entry in entries)
            self._pins.add(pin)
        while len(self._entries) > MOST_ENTRIES:
            self.evict(pinned_too=True)

    def share(self, original: Pin, pin: Pin) -> None:
        """Make `pin` hold what `original` holds."""
        pin.keys = original.keys
        self._pins.add(pin)

    def forget(self, keys: frozenset[int]) -> None:
        """Drop these entries, except those that are pinned."""
        unwanted = keys - self._pinned()
        self._entries.remove(*(entry for entry in self._entries if entry.key in unwanted))

    def distrust(self, tokens: Tokens) -> None:
        """Drop all that may share state with this prefix, pinned or not."""
        self._entries.remove(*(entry for entry, shared in self._entries.sharing(tokens) if shared))
        if self._archive and len(tokens):
            self._archive.distrust(tokens)

    def retire(self, prefix: Tokens, common: int) -> None:
        """Move `prefix` to the archive. Drop what continues it, and its snapshots past `common` tokens."""
        if self._archive and self.held(prefix) == len(prefix) and (sequence := self.find(prefix)[0]):
            self._archive.put(sequence)
        related = (
            entry.key
            for entry, shared in self._entries.sharing(prefix)
            if common < shared == min(len(entry.tokens), len(prefix))
        )
        self.forget(frozenset(related))

    def _insert(self, sequence: Sequence) -> Entry:
        new = Entry(next(self._keys), sequence, sequence.tokens(), sequence.floor)
        for old, shared in self._entries.sharing(new.tokens):
            if shared == len(new.tokens) and old.floor <= new.floor:
                return old
            if shared == len(old.tokens) and new.floor <= old.floor:
                new.key, new.priority = old.key, old.priority  # it serves all that the old one did
                self._entries.remove(old)
                break
        self._entries.add(new)
        return new

    def evict(self, *, pinned_too: bool, spare: int = 0) -> bool:
        """Drop the least valuable entry, but none of the best `spare`. False if there is none to drop."""
        pinned = self._pinned()
        entries = [entry for entry in self._entries if pinned_too or entry.key not in pinned]
        if len(entries) <= spare:
            return False
        entry = min(
            entries, key=lambda entry: (entry.key in pinned, entry.priority, -len(entry.tokens), entry.key)
        )
        self._entries.remove(entry)
        # One of a conversation's many snapshots is a small loss, and must not age the others to its priority.
        kept = max((shared for _, shared in self._entries.sharing(entry.tokens)), default=0)
        self._clock = max(self._clock, min(entry.priority, self._clock + 2 * (len(entry.tokens) - kept)))
        if self._archive:
            self._archive.put(entry.sequence)
        return True

    def close(self) -> None:
        pinned = self._pinned()
        if self._archive:  # the best go last, so they are the archive's newest
            for entry in sorted(self._entries, key=lambda entry: (entry.key in pinned, entry.priority)):
                self._archive.put(entry.sequence)
        self._entries = Entries()

    def _pinned(self) -> frozenset[int]:
        held = {entry.key for entry in self._entries}
        self._pins -= [pin for pin in self._pins if held.isdisjoint(pin.keys)]
        return frozenset[int]().union(*(pin.keys for pin in self._pins))
