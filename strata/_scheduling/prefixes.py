"""State that requests leave behind, for later prompts that begin the same way."""

import itertools
import weakref
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from strata._binding.engine import Sequence, Tokens
from strata._scheduling.entries import Entries, shared_length


class Pin:
    """A Session's wish that the state of its last turn be the last to go."""

    keys: frozenset[int] = frozenset()


class Archive(Protocol):
    """A slower tier, which takes what the cache lets go of."""

    def put(self, sequence: Sequence) -> None: ...
    def get(self, prompt: Tokens, longer_than: int) -> Sequence | None: ...
    def distrust(self, tokens: Tokens) -> None: ...
    def clear(self) -> None: ...


class _Match(NamedTuple):
    sequence: Sequence | None
    key: int | None  # None for the state of a running request
    length: int  # of the prompt, that `sequence` can serve
    longest: int  # that anything shares with the prompt, whether or not it can serve that length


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
        self._latest: list[int] = []  # the keys of what the last request left

    def __len__(self) -> int:
        return len(self._entries)

    def _search(self, prompt: Tokens, live: Iterable[Sequence]) -> _Match:
        table = self._entries.table
        shared = self._entries.sharing(prompt)
        usable = shared * (shared >= table["floor"])
        match = _Match(None, None, 0, int(shared.max(initial=0)))
        if usable.any():
            best = int(usable.argmax())
            sequence = self._entries.sequences[best]
            match = _Match(sequence, int(table["key"][best]), int(usable[best]), match.longest)
        for sequence in live:
            length = shared_length(sequence.tokens(), prompt)
            match = match._replace(longest=max(match.longest, length))
            if length >= sequence.floor and length > match.length:
                match = _Match(sequence, None, length, match.longest)
        return match

    def held(self, prompt: Tokens, live: Iterable[Sequence] = ()) -> int:
        """How many tokens `find` would give from memory."""
        return self._search(prompt, live).length

    def find(self, prompt: Tokens, live: Iterable[Sequence] = ()) -> tuple[Sequence | None, int]:
        """A fork of the longest prefix of `prompt` that is held, and the longest that any entry shares.

        `live` is the state of running requests, which serves as entries do.
        """
        match = self._search(prompt, live)
        if self._archive and (restored := self._archive.get(prompt, match.length)):
            length = shared_length(restored.tokens(), prompt)
            match = _Match(restored, self._insert(restored), length, match.longest)
        if match.sequence is None:
            return None, match.longest
        if match.key is not None:
            self._raise([match.key], self._clock + 2 * match.length)
        fork = match.sequence.fork()
        fork.keep(match.length)
        return fork, match.longest

    def add(self, sequences: list[Sequence], pin: Pin | None = None, *, reused: int = 0) -> None:
        """Keep what one request leaves behind. It began from `reused` tokens of an earlier one's state."""
        sequences = [sequence for sequence in sequences if len(sequence)]
        if not sequences:
            return
        keys = []
        for sequence in sequences:
            keys.append(self._insert(sequence))
            priority = self._clock + len(sequence) + min(reused, len(sequence))
            self._raise(keys[-1:], priority)
        # A retry, an edit or another question starts from the same snapshot again, and the last snapshot
        # serves the next turn even if the template rewrites the reply. Neither may go before the reply does.
        start = sequences[-1].tokens()[:reused]
        table = self._entries.table
        is_start = (table["length"] == len(start)) & (self._entries.sharing(start) == len(start))
        starts = table["key"][is_start].tolist()
        self._raise(starts + keys[-2:], priority)
        self._latest = starts + keys
        if pin:
            pin.keys = frozenset(self._latest)
            self._pins.add(pin)

    def share(self, original: Pin, pin: Pin) -> None:
        """Make `pin` hold what `original` holds."""
        pin.keys = original.keys
        self._pins.add(pin)

    def forget(self, keys: frozenset[int]) -> None:
        """Drop these entries, except those that are pinned."""
        self._entries.remove(np.flatnonzero(self._having(keys) & ~self._pinned()))

    def distrust(self, tokens: Tokens) -> None:
        """Drop all that may share state with this prefix, pinned or not."""
        self._entries.remove(np.flatnonzero(self._entries.sharing(tokens)))
        if self._archive and len(tokens):
            self._archive.distrust(tokens)

    def clear(self) -> None:
        """Drop everything, pinned or not, from the archive too."""
        self._entries = Entries()
        if self._archive:
            self._archive.clear()

    def retire(self, prefix: Tokens, common: int) -> None:
        """Move `prefix` to the archive. Drop what continues it, and its snapshots past `common` tokens."""
        if self._archive and self.held(prefix) == len(prefix) and (sequence := self.find(prefix)[0]):
            self._archive.put(sequence)
        shared = self._entries.sharing(prefix)
        related = (shared > common) & (shared == np.minimum(self._entries.table["length"], len(prefix)))
        self._entries.remove(np.flatnonzero(related & ~self._pinned()))

    def evict(self, *, pinned_too: bool, spare: int = 0) -> bool:
        """Drop the least valuable entry. False if there is none to drop.

        With `spare`, the best so many stay, as does what the last request left, which has had no chance to
        prove its worth.
        """
        table = self._entries.table
        pinned = self._pinned() | self._having(self._latest if spare else ())
        if np.count_nonzero(~pinned | pinned_too) <= spare:
            return False
        choices = np.flatnonzero(pinned if pinned.all() else ~pinned)
        priority = int(table["priority"][choices].min())
        choices = choices[table["priority"][choices] == priority]
        index = int(choices[table["length"][choices].argmax()])
        sequence = self._entries.sequences[index]
        tokens = self._entries.tokens(index)
        self._entries.remove([index])
        # One of a conversation's many snapshots is a small loss, and must not age the others to its priority.
        lost = len(tokens) - int(self._entries.sharing(tokens).max(initial=0))
        self._clock = max(self._clock, min(priority, self._clock + 2 * lost))
        if self._archive:
            self._archive.put(sequence)
        return True

    def close(self) -> None:
        if self._archive:  # the best go last, so they are the archive's newest
            for index in np.lexsort([self._entries.table["priority"], self._pinned()]):
                self._archive.put(self._entries.sequences[index])
        self._entries = Entries()

    def _insert(self, sequence: Sequence) -> int:
        """Returns the key of the entry that now serves this state."""
        table = self._entries.table
        tokens = sequence.tokens()
        shared = self._entries.sharing(tokens)
        covering = np.flatnonzero((shared == len(tokens)) & (table["floor"] <= sequence.floor))
        if len(covering):
            return int(table["key"][covering[0]])
        key = next(self._keys)
        priority = 0
        covered = np.flatnonzero((shared == table["length"]) & (table["floor"] >= sequence.floor))
        if len(covered):  # the new entry serves all that this one did, and takes its place
            key = int(table["key"][covered[-1]])
            priority = int(table["priority"][covered[-1]])
            self._entries.remove(covered[-1:])
        self._entries.add(sequence, tokens, key, priority)
        return key

    def _raise(self, keys: list[int], priority: int) -> None:
        priorities = self._entries.table["priority"]
        np.maximum(priorities, priority, out=priorities, where=self._having(keys))

    def _having(self, keys: Iterable[int]) -> NDArray[np.bool_]:
        return np.isin(self._entries.table["key"], np.fromiter(keys, np.int64))

    def _pinned(self) -> NDArray[np.bool_]:
        return self._having(itertools.chain.from_iterable(pin.keys for pin in self._pins))
