"""A document's pictures, lent to the Model for as long as the document is in hand."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from strata._model import Model
from strata.batch._answering import Answerer
from strata.batch._rows import Outcome


class Content(NamedTuple):
    text: str
    pictures: Mapping[str, str]  # as in a Record


@contextmanager
def shown(model: Model, content: Content) -> Iterator[str]:
    """The text, with a mark for each reference. Raises `ValueError` for a picture that the tower refuses."""
    text = content.text
    if not content.pictures:
        yield text
        return
    vision = model._runtime.vision
    if vision is None:
        raise ValueError("this worker's model has no vision tower")
    with vision.lending(list(content.pictures.values())) as marks:
        for reference, mark in zip(content.pictures, marks, strict=True):
            text = text.replace(reference, mark)
        yield text


def answer(
    model: Model, answerer: Answerer, content: Content, questions: Mapping[str, str]
) -> dict[str, Outcome]:
    with ExitStack() as stack:
        try:
            text = stack.enter_context(shown(model, content))
        except ValueError as error:
            return dict.fromkeys(questions, Outcome(error=str(error)))
        return answerer.answer(text, questions)
