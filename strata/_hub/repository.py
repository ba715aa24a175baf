"""The Hugging Face hub, through `huggingface_hub`, which is slow to import and so is imported late."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from strata._errors import ModelFileError
from strata._events import Progress
from strata._hub import snapshots
from strata._hub.names import MAIN, HubName
from strata._support.folders import lack_of_room

_log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30  # so that a network which drops packets gives an error, and not a hang


class Repository:
    """One commit of a model repository. `files` maps its paths to their sizes, where the hub tells them.

    While the hub is out of reach or out of order, this is as much of it as is cached.
    """

    def __init__(self, name: HubName) -> None:
        import huggingface_hub

        self.name = name.repository
        self._revision = name.revision or MAIN
        self._outage = ""
        self._digests: dict[str, str] = {}
        with self._calling():
            try:
                info = huggingface_hub.HfApi().model_info(
                    self.name, revision=name.revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
                )
            except Exception as error:
                snapshot = snapshots.find_snapshot(self.name, self._revision) if _is_outage(error) else None
                if snapshot is None:
                    raise
                present = (path for path in snapshot.rglob("*") if path.is_file())
                self._outage = str(error)
                self._commit = snapshot.name
                self.files: dict[str, int | None] = {
                    path.relative_to(snapshot).as_posix(): path.stat().st_size for path in present
                }
                return
        self._commit = info.sha or self._revision
        listed = [file for file in info.siblings or [] if _stays_inside(file.rfilename)]
        self.files = {file.rfilename: file.size for file in listed}
        self._digests = {file.rfilename: file.lfs.sha256 for file in listed if file.lfs}

    @property
    def snapshot(self) -> Path:
        """The folder that stands for the repository in the hub's own cache."""
        return snapshots.repository_folder(self.name).absolute() / "snapshots" / self._commit

    def is_cached(self, name: str) -> bool:
        return (self.snapshot / name).is_file()

    def read(self, name: str, start: int, count: int) -> bytes:
        """A part of a file, without downloading the rest."""
        import huggingface_hub.utils

        utils: Any = huggingface_hub.utils  # documented, but not marked as exported

        if self.is_cached(name):
            with (self.snapshot / name).open("rb") as file:
                file.seek(start)
                return file.read(count)
        headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
        data = bytearray()
        request = utils.http_stream_backoff("GET", self._url(name), headers=headers, timeout=_TIMEOUT_SECONDS)
        with self._calling(), request as response:
            utils.hf_raise_for_status(response)
            skipped = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
            for piece in response.iter_bytes():
                data += piece[skipped:]
                skipped = max(0, skipped - len(piece))
                if len(data) >= count:
                    return bytes(data[:count])
        raise self.error(f"the hub sent less of {name} than it lists")

    def download(self, names: Sequence[str], progress: Callable[[Progress], object] | None = None) -> Path:
        """Returns `snapshot`. Without `progress` the files are taken to be small."""
        import huggingface_hub

        for name in names:
            self._check_listed(name)
        if progress:
            self._check_room(names)
        sizes = {name: self.size(name) if progress else 0 for name in names}
        meter = _Meter(sum(sizes.values()), progress or (lambda _: None))
        for name in names:
            try:
                with self._calling():
                    bar: Any = meter.bar_class()
                    huggingface_hub.hf_hub_download(self.name, name, revision=self._commit, tqdm_class=bar)
            finally:
                meter.raise_callback_error()
            meter.finish_file(sizes[name])
        snapshots.add_reference(self.snapshot, self._revision)  # the client writes none for a commit
        return self.snapshot

    def error(self, cause: str) -> ModelFileError:
        outage = f"\nOnly cached files were considered, since the hub does not answer: {self._outage}"
        return ModelFileError(f"{self.name}: {cause}{outage if self._outage else ''}")

    def size(self, name: str) -> int:
        """Mirrors of the hub leave sizes out of the listing."""
        import huggingface_hub

        self._check_listed(name)
        if self.files[name] is None:
            with self._calling():
                found = huggingface_hub.get_hf_file_metadata(self._url(name), timeout=_TIMEOUT_SECONDS)
            self.files[name] = found.size
        return self.files[name] or 0

    def _url(self, name: str) -> str:
        import huggingface_hub

        return huggingface_hub.hf_hub_url(self.name, name, revision=self._commit)

    def _check_listed(self, name: str) -> None:
        if name not in self.files:
            raise self.error(f"{name} is missing")

    def _check_room(self, names: Sequence[str]) -> None:
        """A file may be there under another commit, or in part."""
        blobs = snapshots.repository_folder(self.name) / "blobs"
        needed = 0
        for name in (name for name in names if not self.is_cached(name)):
            parts = blobs.glob(f"{self._digests[name]}*") if name in self._digests else ()
            needed += self.size(name) - max((part.stat().st_size for part in parts), default=0)
        if problem := lack_of_room(blobs.parents[1], needed):
            raise self.error(f"the download {problem}; `strata rm` makes room, and HF_HOME moves the cache")

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Explains the client's failures, and moves this thread's messages from its console to our log."""
        from huggingface_hub.utils.logging import get_logger  # importing it installs the console handler

        thread = threading.get_ident()

        def divert(record: logging.LogRecord) -> bool:
            if record.thread == thread:
                _log.info("%s", record.getMessage())
            return record.thread != thread

        handlers = list(get_logger().handlers)
        for handler in handlers:
            handler.addFilter(divert)
        try:
            yield
        except Exception as error:  # each major version of the client has another HTTP library
            raise self.error(self._explain(error)) from error
        finally:
            for handler in handlers:
                handler.removeFilter(divert)

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return f"the repository is gated: accept its terms on the hub, then {log_in}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"it has no branch, tag or commit {self._revision!r}"
        if _status(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            return (
                f"no such file or folder, and the hub offers no such repository (if it is private, {log_in})"
            )
        local = "no such file or folder, and " if os.path.isdir(self.name.partition("/")[0]) else ""
        if _is_outage(error):
            return f"{local}it is not cached, and the hub is offline or cannot be reached: {error}"
        return f"{local}the download failed: {error}"


def _stays_inside(name: str) -> bool:
    """On either system, so a backslash or a drive counts too."""
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


def _status(error: Exception) -> int:
    from huggingface_hub import errors

    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0


def _is_outage(error: Exception) -> bool:
    from huggingface_hub import errors

    if _status(error) == HTTPStatus.TOO_MANY_REQUESTS or _status(error) >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return True
    offline = errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError, ConnectionError
    return isinstance(error, offline) or any(
        base.__name__ == "TransportError" for base in type(error).__mro__
    )


class _Meter:
    """Adds up the files of a download."""

    def __init__(self, total: int, progress: Callable[[Progress], object]) -> None:
        self.total = total
        self.progress = progress
        self.finished = self.current = 0
        self.callback_error: Exception | None = None

    def advance(self, size: int) -> None:
        self.current += size
        try:
            self.progress(Progress("download", min(self.finished + self.current, self.total), self.total))
        except Exception as error:
            self.callback_error = error
            raise

    def finish_file(self, size: int) -> None:
        self.finished = self.finished + size
        self.current = 0
        self.advance(0)

    def raise_callback_error(self) -> None:
        """A callback may raise to cancel, and must not be taken for a failure of the hub."""
        if self.callback_error is not None:
            raise self.callback_error from None

    def bar_class(self) -> type:
        """As much of `tqdm` as the client uses."""
        advance = self.advance

        class Bar:
            def __init__(self, total: int | None = None, initial: int = 0, **_: object) -> None:
                self.total = total
                self.n = 0
                self.update(initial)

            def update(self, size: int = 1) -> None:
                self.n += size
                advance(size)

            def update_transfer(self, size: int) -> None:
                """Without this, Xet opens a second bar and every byte counts twice."""

            def __enter__(self) -> Self:
                return self

            def __exit__(self, *_: object) -> None:
                return None

            def __getattr__(self, _: str) -> Callable[..., None]:
                return lambda *_, **__: None  # captions and the like

        return Bar
