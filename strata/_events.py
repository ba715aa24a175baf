"""What a stream yields, and what a `progress` callback receives."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Progress:
    """`done` of `total`: bytes for the stages "download" and "convert", tokens for "prompt"."""

    stage: str
    done: int
    total: int
