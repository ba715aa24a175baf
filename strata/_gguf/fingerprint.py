"""A short name for a set of tensors."""

import hashlib
from collections.abc import Mapping

from strata._errors import ModelFileError
from strata._gguf.header import Tensor

_SAMPLE_BYTES = 1024  # of each tensor. Stored files hold fingerprints, so this may not change.


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Tells models apart, and fine-tunes of one model too, without reading all of their weights."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.format.name} {tensor.shape}".encode())
        try:
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset + tensor.nbytes // 2)
                digest.update(file.read(min(tensor.nbytes // 2, _SAMPLE_BYTES)))
        except OSError as error:
            raise ModelFileError(f"{tensor.path}: cannot be read: {error.strerror}") from error
    return digest.hexdigest()
