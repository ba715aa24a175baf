"""Image files and scanned pages, for a model that can see. A record's text has a reference for each."""

import hashlib
import io
from typing import TYPE_CHECKING

from strata._text.pictures import MOST_BYTES, data_url, mark
from strata._vision.decoding import decode
from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError

if TYPE_CHECKING:
    from PIL.Image import Image

_JPEG_QUALITY = 90  # small print stays sharp, and a page takes a tenth of a PNG's bytes


def add_picture(record: Record, data: bytes, tower: str) -> str:
    """Its reference. That changes with the picture and the tower, so that stored answers go stale with them.

    It is as long as the mark that takes its place, so positions in the text hold for both.
    """
    digest = hashlib.sha256(tower.encode() + data).hexdigest()
    reference = f"[Picture {digest}"[: len(mark(0)) - 1] + "]"
    record.pictures[reference] = data_url(data)
    return reference


def add_page(record: Record, page: "Image", tower: str) -> str:
    file = io.BytesIO()
    page.save(file, "JPEG", quality=_JPEG_QUALITY)
    return add_picture(record, file.getvalue(), tower)


def read_picture(file: io.BufferedReader, tower: str) -> Record:
    from PIL import Image

    data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise FormatError(f"it is a picture of more than {MOST_BYTES:,} bytes")
    record = Record()
    try:
        decode(data)  # here, where damage costs only a row
        image = Image.open(io.BytesIO(data))
        frames = getattr(image, "n_frames", 1)
        if image.format == "TIFF" and frames > 1:  # as scanners and fax machines write
            record.text = "\n\n".join(_tiff_page(record, data, number, tower) for number in range(frames))
            return record
    except ValueError as error:
        raise FormatError(str(error)) from None
    record.left_out["frames"] += (frames - 1) * (image.format != "MPO")  # a photo's further ones are previews
    record.text = add_picture(record, data, tower)
    return record


def _tiff_page(record: Record, data: bytes, number: int, tower: str) -> str:
    return f"[Page {number + 1}]\n{add_page(record, decode(data, number), tower)}"
