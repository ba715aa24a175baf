"""A picture's file to upright RGB, with Pillow. The file is untrusted."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from strata._text.pictures import check_size

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow reads many more, some of them by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION = 0x0112  # EXIF's tag
# What undoes each orientation, as Pillow's Transpose names it.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_SIDEWAYS = (5, 6, 7, 8)


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # decoders raise all manner of things at damaged files
        raise ValueError(f"a picture cannot be read: {error!s:.200}") from error


def _open(data: bytes, frame: int = 0) -> tuple["Image", int]:
    """Reads only the header. Also gives the orientation."""
    try:
        from PIL import Image, UnidentifiedImageError
    except ModuleNotFoundError as error:
        raise ValueError("reading pictures needs Pillow: run `pip install 'strata-llm[vision]'`") from error

    with _refusing_damage():
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            image.seek(frame)
        except UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
    check_size(*image.size)
    with _refusing_damage():
        # Pillow turns a TIFF by itself. A PNG's own getexif would decode it, to look past its pixels.
        orientation = 1 if image.format == "TIFF" else Image.Image.getexif(image).get(_ORIENTATION)
    return image, orientation if isinstance(orientation, int) else 1


def upright_size(data: bytes) -> tuple[int, int]:
    """Width and height."""
    image, orientation = _open(data)
    return (image.height, image.width) if orientation in _SIDEWAYS else image.size


def decode(data: bytes, frame: int = 0) -> "Image":
    """With transparency over white."""
    image, orientation = _open(data, frame)
    from PIL import Image

    with _refusing_damage():
        if image.mode.startswith("I;16"):  # `convert` would clip these to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
    return image.transpose(Image.Transpose[_TURNS[orientation]]) if orientation in _TURNS else image
