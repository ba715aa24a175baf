"""The command line's standard streams."""

PIPE_ENCODING = None  # of what the command line writes to a pipe; here, the locale's


def prepare_output() -> None:
    """Comes before anything is printed."""


def prepare_input() -> None:
    """Comes before anything is read. It may wait for the first bytes."""


def is_closed_pipe(error: OSError) -> bool:
    """Whether printing failed because its reader has gone, as with `| head`."""
    return isinstance(error, BrokenPipeError)
