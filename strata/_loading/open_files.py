"""The identity of a loaded model's files, as they were when it was opened."""

from strata._gguf import Pack
from strata._gguf.fingerprint import fingerprint
from strata._support.watched_file import WatchedFile


class OpenFiles:
    """Make it before the engine maps the files."""

    def __init__(self, pack: Pack) -> None:
        paths = {tensor.path for tensor in (*pack.tensors.values(), *pack.head.values())}
        self._files = [WatchedFile(path) for path in paths]
        self.fingerprint = fingerprint(pack.tensors)
        # State includes the head's, so it serves only a Model with the same head, or with none.
        self.head_fingerprint = fingerprint(pack.head)

    def check_names(self) -> None:
        for file in self._files:
            file.check_name()

    def check_content(self) -> None:
        for file in self._files:
            file.check_content()

    def close(self) -> None:
        for file in self._files:
            file.close()
