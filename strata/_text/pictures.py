"""Pictures in messages.

A normalized message holds a picture as a data URL, so a history is JSON and names no file. While a prompt is
rendered, a *mark* stands in the text for each picture, so that all that edits messages sees only strings.
"""

import base64
import io
import os
import re
import secrets
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

MOST_BYTES = 64 << 20  # of a picture's file
MOST_PIXELS = 1 << 26  # 8,192 by 8,192

_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8": "jpeg", b"GIF8": "gif", b"RIFF": "webp", b"BM": "bmp"}
# Only letters and digits, which no template escapes. It never leaves the process, so no text can hold it.
_STEM = f"picture{secrets.token_hex(12)}n"
MARK = re.compile(rf"{_STEM}(\d+)x")


def picture_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def data_url(data: bytes) -> str:
    kind = next((name for start, name in _SIGNATURES.items() if data.startswith(start)), "tiff")
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def bytes_of(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError as error:
        raise ValueError(f"a picture's data URL is not base64: {error}") from None


def check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise ValueError(f"a picture of {width:,} by {height:,} pixels is over the limit of {MOST_PIXELS:,}")


def is_picture(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def read_picture(part: Mapping[str, Any], where: str) -> str:
    """The part's data URL. Only a part of the type "image" may name a file."""
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return _checked_url(url, where)
        case {"type": "image_url"}:
            raise ValueError(
                f"{where} has type 'image_url', and needs an image_url with a data URL as its url"
            )
        case {"image": str(url)} if re.match(r"(data:|https?://)", url, re.IGNORECASE):
            return _checked_url(url, where)
        case {"image": str() | os.PathLike() as path}:
            data = _read_file(path, where)
        case {"image": bytes() | bytearray() as given}:
            data = bytes(given)
        case {"image": image} if hasattr(image, "getexif"):
            return data_url(_as_png(image))
        case _:
            raise TypeError(f"{where}.image should be a path, bytes or a Pillow image")
    _check_bytes(len(data), where)
    return data_url(data)


def refuse_files(messages: Sequence[Any]) -> None:
    """For messages from a client or a file, which may not have this process read its own files."""
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, dict) else None
        for number, part in enumerate(content if isinstance(content, list) else ()):
            if is_picture(part) and part["type"] != "image_url":
                raise ValueError(
                    f"messages[{index}].content[{number}] has type 'image': send a data URL as 'image_url'"
                )


def _checked_url(url: str, where: str) -> str:
    if not _DATA_URL.match(url):
        raise ValueError(f"{where} should be a data URL in base64: strata never fetches a picture")
    if not url.isascii():
        raise ValueError(f"{where} is not base64")
    _check_bytes(len(url.partition(",")[2]) * 3 // 4, where)
    return str.__str__(url)


def _check_bytes(count: int, where: str) -> None:
    if count > MOST_BYTES:
        raise ValueError(f"{where} is a picture of more than {MOST_BYTES:,} bytes")


def _read_file(path: Any, where: str) -> bytes:
    path = os.path.expanduser(path)
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for its writer
            raise ValueError(f"{where}: {path} is not a regular file")
        _check_bytes(status.st_size, where)
        with open(path, "rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{where}: {path!s:.200} cannot be read: {error.strerror}") from error


def _as_png(image: Any) -> bytes:
    from PIL import ImageOps

    check_size(*image.size)
    upright = ImageOps.exif_transpose(image)
    if upright.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
    file = io.BytesIO()
    upright.save(file, "PNG", compress_level=1)
    return file.getvalue()


def urls_in(messages: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Of normalized messages."""
    for message in messages:
        if isinstance(message["content"], list):
            yield from (part["image_url"]["url"] for part in message["content"] if is_picture(part))


def mark(number: int) -> str:
    return f"{_STEM}{number:012}x"


def with_marks(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Normalized messages whose content is all text. Marks count the pictures in the order of `urls_in`."""
    marked = []
    count = 0
    for message in messages:
        if isinstance(message["content"], list):
            texts = []
            for part in message["content"]:
                texts.append(mark(count) if is_picture(part) else part["text"])
                count += is_picture(part)
            message = message | {"content": "".join(texts)}
        marked.append(message)
    return marked


def marks_in(text: str) -> list[int]:
    return list(map(int, MARK.findall(text))) if _STEM in text else []


def between_marks(text: str) -> list[str]:
    return MARK.split(text)[::2]


def as_parts(text: str) -> list[dict[str, str]]:
    """Marked text as chat templates take a message with pictures."""
    parts: list[dict[str, str]] = []
    for number, piece in enumerate(between_marks(text)):
        if number:
            parts.append({"type": "image"})
        if piece:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]
