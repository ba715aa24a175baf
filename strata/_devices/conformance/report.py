"""What `check_backend` found."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckResult:
    """`error` is the worst row's, as a share of its length. `message` says what was raised, if anything.

    `seconds` and `cpu_seconds` are for a step of one decode row and for one of 128 prompt rows, if timed.
    """

    name: str
    status: Literal["passed", "failed", "declined"]
    error: float = 0.0
    limit: float = 0.0
    message: str = ""
    seconds: tuple[float, float] | None = None
    cpu_seconds: tuple[float, float] | None = None

    def __str__(self) -> str:
        if self.status == "declined":
            return f"{self.name}: declined"
        text = self.message or f"error {self.error:.1e}, limit {self.limit:.1e}"
        if self.seconds and self.cpu_seconds:
            for kind, ours, cpu in zip(("decode", "prompt"), self.seconds, self.cpu_seconds, strict=True):
                text += f"; {kind} {1e6 * ours:,.0f} µs ({cpu / ours:.2f}x the CPU's speed)"
        return f"{self.name}: {'FAILED, ' * (self.status == 'failed')}{text}"


@dataclass(frozen=True, slots=True, kw_only=True)
class BackendReport:
    """Print it for a line on each check that ran, and the totals."""

    device: str
    results: Sequence[CheckResult]

    @property
    def failures(self) -> list[CheckResult]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def summary(self) -> str:
        counts = Counter(result.status for result in self.results)
        totals = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "declined"))
        return f"{self.device}: {totals}"

    def __str__(self) -> str:
        return "\n".join([*(str(each) for each in self.results if each.status != "declined"), self.summary])
