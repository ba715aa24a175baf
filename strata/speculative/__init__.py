"""Speculative decoding: drafts change how fast a reply comes, and never what it says."""

from strata.speculative._decoder import Drafter, DraftStats, SpeculativeDecoder

__all__ = ["DraftStats", "Drafter", "SpeculativeDecoder"]
