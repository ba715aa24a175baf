"""An e-mail as a mail program shows it: its main headers, its body, and the names of its attachments."""

import email
import email.policy
import mailbox
from collections.abc import Iterator
from contextlib import closing
from email.message import EmailMessage
from pathlib import Path
from typing import cast

import webencodings

from strata.batch._formats import markup
from strata.batch._formats.html import read_html
from strata.batch._formats.record import Record
from strata.batch._formats.text import FormatError, encoding_of

_HEADERS = ("From", "To", "Cc", "Date", "Subject")


def read_mail(data: bytes, encoding: str | None) -> Record:
    message = email.message_from_bytes(data.removeprefix(b"\xef\xbb\xbf"), policy=email.policy.default)
    record = Record()
    record.text = markup.tidy("\n\n".join(_message(message, record, encoding)))
    return record


def read_mailbox(path: Path, encoding: str | None) -> Iterator[Record]:
    with closing(mailbox.mbox(path, create=False)) as box:
        for key in box.iterkeys():
            try:
                yield read_mail(box.get_bytes(key), encoding)
            except (FormatError, UnicodeError) as error:
                yield Record(error=str(error))


def _message(message: EmailMessage, record: Record, encoding: str | None) -> Iterator[str]:
    headers = "\n".join(f"{name}: {message[name]}" for name in _HEADERS if name in message)
    yield headers.encode(errors="surrogateescape").decode(errors="replace")
    yield from _body(message, record, encoding)


def _declared(part: EmailMessage) -> str | None:
    """As mail programs mean it, such as Windows-1252 by Latin-1. Many claim ASCII for any text."""
    label = part.get_content_charset("us-ascii")
    found = None if label == "us-ascii" else webencodings.lookup(label)
    return None if found is None or found.name == "replacement" else str(found.codec_info.name)


def _body(part: EmailMessage, record: Record, encoding: str | None) -> Iterator[str]:
    kind = part.get_content_type()
    if kind in ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime"):
        raise FormatError("the mail is encrypted, or sealed with S/MIME")
    if kind == "multipart/alternative":
        # Mail programs show the HTML, and the plain version is often only a pointer to it.
        shown = part.get_body(("related", "html", "plain"))
        yield from _body(cast(EmailMessage, shown), record, encoding) if shown is not None else ()
    elif part.is_multipart():
        read = _message if kind == "message/rfc822" else _body
        for inner in cast(list[EmailMessage], part.get_payload()):
            yield from read(inner, record, encoding)
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        if transfer := part["Content-Transfer-Encoding"]:  # with a space after it, it would be ignored
            part.replace_header("Content-Transfer-Encoding", transfer.strip())
        data = cast(bytes, part.get_payload(decode=True))
        record.encoding = encoding_of(data, encoding or _declared(part))
        text = data.decode(record.encoding)
        if kind == "text/html":
            page = read_html(text)
            text = page.text
            for name, count in page.left_out.items():
                record.left_out[name] += count
        yield text
    elif part.get_content_maintype() == "multipart":
        raise FormatError("it is damaged: the mail's parts cannot be told apart")
    else:
        record.left_out["attachments"] += 1
        yield f"[Attachment, not shown: {part.get_filename() or kind}]"
