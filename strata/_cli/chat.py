"""Talk with a model. /help lists the commands."""

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from strata import ContextOverflowError, Model, Reply, Session
from strata._cli import common
from strata._support.host import terminal

_HELP = """\
/clear       forget the conversation, and keep the system message
/save FILE   write the conversation to a file, which --resume opens
/help        show this
/exit        leave, as Ctrl-D does
Ctrl-C takes back the turn in progress. A line that ends with \\ goes on in the next."""
# A path, such as /etc/hosts, is no command.
_COMMAND = re.compile(r"/(?P<name>[a-z]+)(?:\s+(?P<argument>.+))?")


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_arguments(parser)
    common.add_sampling_arguments(parser)
    parser.add_argument("--resume", metavar="FILE", help="go on with a conversation that /save wrote")


def main(arguments: Namespace) -> None:
    if arguments.resume and arguments.system is not None:
        raise ValueError("--system cannot go with --resume: the conversation has its own")
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - importing it gives `input` line editing

    with common.open_model(arguments) as model, suppress(EOFError):
        session = open_session(model, arguments)
        terminal.prepare_input()
        while True:
            text = common.read_input(read_message)
            if command := _COMMAND.fullmatch(text):
                obey(session, command["name"], command["argument"])
            elif text:
                answer(session, text)


def open_session(model: Model, arguments: Namespace) -> Session:
    options = common.sampling_options(arguments)
    if arguments.resume:
        return model.load_session(arguments.resume, **options)
    return model.session(system=arguments.system, **options)


def read_message() -> str:
    is_typed = sys.stdin.isatty()
    lines = [input("> " if is_typed else "")]
    while is_typed and lines[-1].endswith("\\"):
        lines[-1] = lines[-1].removesuffix("\\")
        lines.append(input("  "))
    return "\n".join(lines).strip()


def obey(session: Session, name: str, argument: str | None) -> None:
    match name, argument:
        case "help", None:
            say(_HELP)
        case "exit", None:
            raise EOFError
        case "clear", None:
            while any(message["role"] == "user" for message in session.messages):
                session.rewind(1)
            say("The conversation is cleared.")
        case "save", str(path):
            try:
                session.save(os.path.expanduser(path))
                say(f"Saved to {path}.")
            except OSError as error:
                say(f"strata: {error}")
        case _:
            say(f"strata: that is no command. These are:\n{_HELP}")


def answer(session: Session, text: str) -> None:
    stream = session.stream(text)
    try:
        common.print_stream(stream)
        say(rates(stream.reply))
    except KeyboardInterrupt:
        say("")
    except ContextOverflowError as error:
        say(f"strata: {error}; /clear starts afresh")


def rates(reply: Reply) -> str:
    usage = reply.usage
    read = (
        f"read {usage.prompt_tokens - usage.cached_tokens} tokens at {reply.timings.prompt_rate:.0f} tokens/s"
    )
    return f"[{read}, wrote {usage.completion_tokens} at {reply.timings.decode_rate:.1f} tokens/s]"


def say(text: str) -> None:
    """Standard output holds only the answers."""
    print(text, file=sys.stderr)
