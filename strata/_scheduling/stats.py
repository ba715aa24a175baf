"""`Stats`: what a Model holds now, and what it has done since it was opened."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    running: int  # requests
    queued: int
    prompt_tokens: int
    cached_tokens: int  # of those, the ones that were not read again
    state_bytes: int  # KV and recurrent state, of live requests and of the prefix cache

    # These stay 0 unless a GPU runs routed experts. A route is one token's use of one expert.
    experts: int
    resident_experts: int
    routes: int
    missed_routes: int  # to experts that were not resident
    cpu_routes: int  # the misses that the CPU computed; the others crossed the link
    bytes_to_device: int  # of experts copied to a GPU
    cpu_expert_seconds: float
    link_seconds: float  # for which prompts waited for experts to arrive

    prompt_seconds: float  # in steps that read some prompt
    decode_seconds: float  # in the other steps
    draft_seconds: float

    # Of requests for a reply or a score. The Model counts these, since some never reach its scheduler.
    generated_tokens: int = 0
    finished_requests: int = 0  # those that ended without an error, cancelled ones too
    failed_requests: int = 0

    @property
    def hit_rate(self) -> float | None:
        """The share of routes whose expert was resident, or None if there were none."""
        return 1 - self.missed_routes / self.routes if self.routes else None
