"""Which rows run when, and which state is kept. Nothing here touches a tensor or a device."""

from strata._scheduling.entries import shared_length
from strata._scheduling.job import Job
from strata._scheduling.prefixes import Pin, PrefixCache
from strata._scheduling.scheduler import Scheduler
from strata._scheduling.stats import Stats

__all__ = ["Job", "Pin", "PrefixCache", "Scheduler", "Stats", "shared_length"]
