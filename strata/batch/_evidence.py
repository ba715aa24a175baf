"""Matching an answer by its words: to the places in a document that it rests on, or to a choice."""

import bisect
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from strata.batch._rows import Quote

Span = tuple[int, int]

# A sentence ends at its stop or at a blank line. A single line end may be only where a PDF wrapped it.
_SENTENCE_END = re.compile(r"(?<=[^\W\d][.!?])\s+(?=[^a-z])|(?<=\d[.!?])\s+(?=[A-Z])|(?<=[。！？])|\n\s*\n")
_LONGEST_SENTENCE = 400  # characters. More is a table or a list, whose lines are taken one by one
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f]|\d+(?:[.,]\d+)*|[^\W\d]+")
_STEM = 5  # letters, so that "renews" finds "renewal"
_PAGE_MARK = re.compile(r"^\[(?:Page|Slide) (\d+)\b.*\]$", re.MULTILINE)
_IN_QUOTES = re.compile(r'["“«「]([^"“”«»「」]+)["”»」]')
_LEAST_QUOTE = 8  # characters. Something shorter, such as "No", would be found by chance
_CLOSE_ENOUGH = 0.7  # the share of a misquoted sentence's words that the real one must have


def _sentences(text: str) -> Iterator[Span]:
    start = 0
    for end, following in [*(found.span() for found in _SENTENCE_END.finditer(text)), (len(text), 0)]:
        lines = r"\S(?s:.*)" if end - start <= _LONGEST_SENTENCE else rf"\S.{{0,{_LONGEST_SENTENCE}}}(?!\w)"
        for found in re.compile(lines).finditer(text, start, end):
            yield found.start(), found.start() + len(found[0].rstrip())
        start = following


def _words(text: str) -> set[str]:
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return {re.sub("[.,]", "", word) if word[0].isdigit() else word[:_STEM] for word in words}


def choices_named(choices: Sequence[str], answer: str, question: str) -> dict[str, float] | None:
    """Each choice's share of the answer's words that only one choice has. Short words count for less."""
    owners = Counter(word for choice in choices for word in _words(choice))
    telling = {word for word in _words(answer) - _words(question) if owners[word] == 1}
    letters = {choice: sum(map(len, _words(choice) & telling)) for choice in choices}
    total = sum(letters.values())
    return {choice: count / total for choice, count in letters.items()} if total else None


class Passages:
    """The sentences of a text, to be searched by their words. A rare word counts for more."""

    def __init__(self, text: str) -> None:
        self._sentences = {span: _words(text[slice(*span)]) for span in _sentences(text)}
        self._spans = list(self._sentences)
        counts = Counter(word for words in self._sentences.values() for word in words)
        self._weights = {word: math.log(1 + len(self._sentences) / count) for word, count in counts.items()}

    def closest(self, query: str, within: Span, count: int) -> list[Span]:
        """The best first."""
        wanted = _words(query)
        first, last = (bisect.bisect_left(self._spans, (place, 0)) for place in within)
        scores = {
            span: math.fsum(self._weights[word] for word in self._sentences[span] & wanted)
            for span in self._spans[first:last]
        }
        return [span for span in sorted(scores, key=lambda span: -scores[span])[:count] if scores[span]]


def find_quote(text: str, claimed: str, within: Span) -> Quote | None:
    """The document's own words for what the model has quoted, or None if it has no such words."""
    candidates = [claimed.strip(' \n"“”'), *sorted(_IN_QUOTES.findall(claimed), key=len, reverse=True)]
    for candidate in candidates:
        if len(candidate) < _LEAST_QUOTE:
            continue
        pattern = re.compile(r"\s+".join(map(re.escape, candidate.split())), re.IGNORECASE)
        if found := pattern.search(text, *within):
            return _quote(text, found.span())
    wanted = _words(candidates[min(1, len(candidates) - 1)])
    numbers = {word for word in wanted if word.isdigit()}
    piece = text[slice(*within)]
    sentences = {span: _words(piece[slice(*span)]) for span in _sentences(piece)}
    best = max(sentences, key=lambda span: len(sentences[span] & wanted), default=None)
    if best is None or len(candidates[0]) < _LEAST_QUOTE or not numbers <= sentences[best]:
        return None
    if len(sentences[best] & wanted) < _CLOSE_ENOUGH * max(1, len(wanted)):
        return None
    return _quote(text, (within[0] + best[0], within[0] + best[1]))


def _quote(text: str, span: Span) -> Quote:
    start, end = span
    pages = [int(found[1]) for found in _PAGE_MARK.finditer(text, 0, end) if found.start() <= start]
    return Quote(text=text[start:end], start=start, end=end, page=pages[-1] if pages else None)
