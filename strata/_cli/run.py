"""Answer one prompt. Whatever is piped in comes before it."""

import errno
import sys
from argparse import ArgumentParser, Namespace

from strata._cli import common
from strata._support.host import terminal


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument("prompt", help='the question, or "-" for only what is on standard input')
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    common.add_sampling_arguments(parser)


def read_prompt(arguments: Namespace) -> str:
    prompt: str = arguments.prompt
    if prompt == "-":
        return common.read_input(sys.stdin.read)
    piped = read_pipe()
    if arguments.raw:
        return piped + prompt
    return piped.removesuffix("\n") + "\n\n" + prompt if piped.strip() else prompt


def read_pipe() -> str:
    if sys.stdin is None or not sys.stdin.readable() or sys.stdin.isatty():
        return ""
    try:
        return common.read_input(sys.stdin.read)
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves it open for writing only
            return ""
        raise


def main(arguments: Namespace) -> None:
    if arguments.raw and (arguments.system is not None or arguments.think is not None):
        raise ValueError("--system and --think need the chat template, which --raw leaves out")
    terminal.prepare_input()
    prompt = read_prompt(arguments)
    with common.open_model(arguments) as model:
        target = model if arguments.raw else model.session(system=arguments.system)
        common.print_stream(target.stream(prompt, **common.sampling_options(arguments)))
