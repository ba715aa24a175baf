"""The exception tree. A wrong argument is a plain `ValueError` or `TypeError`.

StrataError
├── ModelFileError          a model cannot be found, read or understood
├── ContextOverflowError    a sequence does not fit the context
├── OutOfMemoryError        an allocation failed
├── BackendError            a device or backend failed
├── BusyError               the Model or Session cannot take a request now
├── TemplateError           the chat template is missing, failed or refused the messages
├── SchemaError             a schema, regex or grammar cannot be enforced
├── SessionFileError        a saved session cannot be opened
└── ClosedError             the Model or Session has been closed
"""


class StrataError(Exception):
    """The base of every error that strata raises for a reason other than a wrong argument."""


class ModelFileError(StrataError):
    """A model is missing, damaged, inconsistent or of a kind that strata does not run."""


class ContextOverflowError(StrataError):
    """A sequence needs `needed` tokens and the context holds `limit`.

    With `at_least`, the prompt was so long that counting stopped at `needed`.
    """

    _passage = ""  # names the text, if it was one to embed or to rank

    def __init__(self, needed: int, limit: int, at_least: bool = False) -> None:
        super().__init__(needed, limit, at_least)
        self.needed = needed
        self.limit = limit
        self.at_least = at_least

    def __str__(self) -> str:
        count = f"at least {self.needed}" if self.at_least else self.needed
        if self._passage:
            return (
                f"{self._passage} needs {count} tokens and the context holds {self.limit}: "
                "split it, or have its end cut off with `truncate`"
            )
        return (
            f"the request needs {count} tokens and the context holds {self.limit}: "
            "shorten it, or open the Model with a larger `context`"
        )


class OutOfMemoryError(StrataError):
    """Memory for weights, state or buffers could not be had."""


class BackendError(StrataError):
    """A backend could not be opened, or failed while computing."""


class BusyError(StrataError):
    """The request cannot be taken until an earlier one ends."""


class TemplateError(StrataError):
    """The model's chat template is missing, failed, or refused the messages."""


class SchemaError(StrataError):
    """A schema, regex or grammar cannot be enforced."""


class SessionFileError(StrataError):
    """A saved session is damaged or belongs to another model."""


class ClosedError(StrataError):
    """The Model or Session was closed."""
