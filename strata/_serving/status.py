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
        model.session().close()  # raises if the model is closed
        return cls(model.name, model.context, model.stats)
