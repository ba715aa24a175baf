"""A message's content, from the texts and pictures that a protocol gives one by one."""

from collections.abc import Iterable
from itertools import groupby
from typing import TypeAlias

from strata._serving.fields import Fields, Json
from strata._text.pictures import picture_part, read_picture

Piece: TypeAlias = str | Json  # text, or a picture's part


def picture(fields: Fields, name: str, url: str) -> Json:
    """`url` is from the field `name`. Nothing but a data URL passes."""
    try:
        return picture_part(read_picture(picture_part(url), "it"))
    except ValueError as error:
        raise fields.wrong(name, str(error).removeprefix("it ")) from None


def joined(pieces: Iterable[Piece], separator: str) -> str | list[Json]:
    """The separator goes between texts, and not beside a picture. Without pictures the result is text."""
    parts: list[Json] = []
    for is_text, run in groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append({"type": "text", "text": separator.join(map(str, run))})
        else:
            parts += [piece for piece in run if not isinstance(piece, str)]
    if any(part["type"] != "text" for part in parts):
        return parts
    return parts[0]["text"] if parts else ""
