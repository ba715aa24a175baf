"""The Hugging Face hub, through `huggingface_hub`, which is slow to import and so is imported late."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, Self

from strata._errors import ModelFileError
from strata._events import Progress

_log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30  # so that a network which drops packets gives an error, and not a hang


class Repository:
    """One commit of a model repository. `files` maps its paths to their sizes, where the hub tells them."""

    def __init__(self, name: str) -> None:
        import huggingface_hub

        self.name = name
        with self._calling():
            try:
                info = huggingface_hub.HfApi().model_info(name, files_metadata=True, timeout=_TIMEOUT_SECONDS)
                self.revision = info.sha
                self.files = {file.rfilename: file.size for file in info.siblings or []}
            except Exception as error:
                snapshot = _cached_snapshot(name) if _is_unreachable(error) else None
                if snapshot is None:
                    raise
                present = (path for path in snapshot.rglob("*") if path.is_file())
                self.revision = snapshot.name
                self.files = {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in present}

    def download(self, names: Sequence[str], progress: Callable[[Progress], object] | None = None) -> Path:
        """Brings files into the hub's own cache, and returns the folder that stands for the repository."""
        import huggingface_hub

        for name in names:
            if name not in self.files:
                raise self.error(f"{name} is missing")
        sizes = {name: self._size(name) if progress else 0 for name in names}
        meter = _Meter(sum(sizes.values()), progress or (lambda _: None))
        for name in names:
            try:
                with self._calling():
                    bar: Any = meter.bar_class()
                    path = huggingface_hub.hf_hub_download(
                        self.name, name, revision=self.revision, tqdm_class=bar
                    )
            finally:
                meter.raise_callback_error()
            meter.finish_file(sizes[name])
        return Path(path).parents[len(PurePosixPath(name).parts) - 1]

    def error(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.name}: {cause}")

    def _size(self, name: str) -> int:
        """Mirrors of the hub leave sizes out of the listing."""
        import huggingface_hub

        if (size := self.files[name]) is None:
            with self._calling():
                url = huggingface_hub.hf_hub_url(self.name, name, revision=self.revision)
                size = huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).size
        return size or 0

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
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            return (
                f"no such file or folder, and the hub offers no such repository (if it is private, {log_in})"
            )
        local = "no such file or folder, and " if os.path.isdir(self.name.partition("/")[0]) else ""
        if _is_unreachable(error):
            return f"{local}it is not cached, and the hub is offline or cannot be reached: {error}"
        return f"{local}the download failed: {error}"


def _is_unreachable(error: Exception) -> bool:
    from huggingface_hub import errors

    offline = errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError, ConnectionError
    return isinstance(error, offline) or any(
        base.__name__ == "TransportError" for base in type(error).__mro__
    )


def _cached_snapshot(name: str) -> Path | None:
    """What another program, such as `hf download`, fetched of the main branch."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    main = root / "refs" / "main"
    return root / "snapshots" / main.read_text().strip() if main.exists() else None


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
