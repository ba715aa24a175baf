"""State that requests leave behind, for later prompts that begin the same way."""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from strata._engine import Sequence, Tokens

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


class PrefixCache:
    """Entries share their pages, so each costs its recurrent state and the pages that only it has.

    Eviction is GreedyDual: an entry's priority is the tokens that it saves, twice that once it has been of
    use, on top of a clock that rises as tokens are evicted. So short side requests go before a long
    conversation, and an abandoned one still ages out.
    """

    def __init__(self, archive: Archive | None = None) -> None:
        self._archive = archive
        self._entries: list[Entry] = []
        self._keys = itertools.count()
        self._pins: weakref.WeakSet[Pin] = weakref.WeakSet()
        self._clock = 0

    def __len__(self) -> int:
        return len(self._entries)

    def _search(self, prompt: Tokens, live: Iterable[Sequence]) -> tuple[Entry | None, int, int]:
        best, length, longest = None, 0, 0
        for entry in (*self._entries, *(Entry(-1, each, each.tokens(), each.floor) for each in live)):
            shared = shared_length(entry.tokens, prompt)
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
            old for old in self._entries if old not in entries and np.array_equal(old.tokens, start)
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
        self._entries = [entry for entry in self._entries if entry.key not in unwanted]

    def distrust(self, tokens: Tokens) -> None:
        """Drop all that may share state with this prefix, pinned or not."""
        self._entries = [entry for entry in self._entries if not shared_length(entry.tokens[:1], tokens)]
        if self._archive and len(tokens):
            self._archive.distrust(tokens)

    def retire(self, prefix: Tokens, common: int) -> None:
        """Move `prefix` to the archive. Drop what continues it, and its snapshots past `common` tokens."""
        if self._archive and self.held(prefix) == len(prefix) and (sequence := self.find(prefix)[0]):
            self._archive.put(sequence)
        related = (
            entry.key
            for entry in self._entries
            if common < shared_length(entry.tokens, prefix) == min(len(entry.tokens), len(prefix))
        )
        self.forget(frozenset(related))

    def _insert(self, sequence: Sequence) -> Entry:
        new = Entry(next(self._keys), sequence, sequence.tokens(), sequence.floor)
        for i, old in enumerate(self._entries):
            shared = shared_length(old.tokens, new.tokens)
            if shared == len(new.tokens) and old.floor <= new.floor:
                return old
            if shared == len(old.tokens) and new.floor <= old.floor:
                new.key, new.priority = old.key, old.priority  # it serves all that the old one did
                self._entries[i] = new
                return new
        self._entries.append(new)
        return new

    def evict(self, *, pinned_too: bool, spare: int = 0) -> bool:
        """Drop the least valuable entry, but none of the best `spare`. False if there is none to drop."""
        pinned = self._pinned()
        entries = [entry for entry in self._entries if pinned_too or entry.key not in pinned]
        if len(entries) <= spare:
            return False
        entry = min(entries, key=lambda entry: (entry.key in pinned, entry.priority, -len(entry.tokens)))
        self._entries.remove(entry)
        # One of a conversation's many snapshots is a small loss, and must not age the others to its priority.
        kept = max((shared_length(entry.tokens, other.tokens) for other in self._entries), default=0)
        self._clock = max(self._clock, min(entry.priority, self._clock + 2 * (len(entry.tokens) - kept)))
        if self._archive:
            self._archive.put(entry.sequence)
        return True

    def close(self) -> None:
        pinned = self._pinned()
        if self._archive:  # the best go last, so they are the archive's newest
            for entry in sorted(self._entries, key=lambda entry: (entry.key in pinned, entry.priority)):
                self._archive.put(entry.sequence)
        self._entries.clear()

    def _pinned(self) -> frozenset[int]:
        return frozenset[int]().union(*(pin.keys for pin in self._pins))
