"""Windows' limits on memory besides RAM, of which Linux has neither.

It charges private memory and video memory alike against the commit limit, which is RAM plus the page file.
And it grants each GPU only so much pinned memory. Mapped weights count against neither.
"""

from collections.abc import Sequence

from strata._devices.discovery import Found
from strata._support.sizes import show_bytes

REMEDY = "Windows' commit limit, with a larger page file"
# Each is a quarter of what there is, if that is less.
_FOR_THE_PROCESS = 1 << 30  # Python, the tokenizer, and what other programs are yet to take
_FOR_STEPS = 2 << 30  # that GPUs must leave, so that a step's buffers on the host have room


def _less(size: int, part: int) -> int:
    return size - min(part, size // 4)


def share_with_gpus(free_commit: int | None, devices: Sequence[Found]) -> tuple[Sequence[Found], list[str]]:
    """The GPUs, with no more memory than can be committed, and a note for the plan if that is less."""
    if free_commit is None:
        return devices, []
    offered = sum(found.info.available for found in devices)
    allowed = _less(_less(free_commit, _FOR_THE_PROCESS), _FOR_STEPS)
    if offered <= allowed:
        return devices, []
    note = (
        f"Only {show_bytes(free_commit)} is left below Windows' commit limit, so some video memory stays "
        "unused: a larger page file helps."
    )
    return [found.limited_to(found.info.available * allowed // offered) for found in devices], [note]


def private_memory(free_commit: int | None, devices: Sequence[Found], wanted: int) -> int:
    """How much of `wanted` the host may allocate. What it allocates for a GPU is pinned."""
    limits = [found.info.pinnable for found in devices if found.info.pinnable]
    if free_commit is not None:
        limits.append(_less(free_commit, _FOR_THE_PROCESS) - sum(found.info.available for found in devices))
    return max(0, min([wanted, *limits]))
