"""What may be asked about a model without loading it."""

from typing import NamedTuple, Self

from strata import Model, Stats


class Status(NamedTuple):
    name: str
    context: int
    stats: Stats
    loaded: bool = True

    @classmethod
    def of(cls, model: Model) -> Self:
        model._opened.check_open()
        return cls(model.name, model.context, model.stats)
