"""Answer one prompt."""

import sys
from argparse import ArgumentParser, Namespace

from strata._cli import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument("prompt", help='the question, or "-" to read it from standard input')
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    common.add_sampling_arguments(parser)


def main(arguments: Namespace) -> None:
    if arguments.raw and (arguments.system is not None or arguments.think is not None):
        raise ValueError("--system and --think need the chat template, which --raw leaves out")
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    with common.open_model(arguments) as model:
        target = model if arguments.raw else model.session(system=arguments.system)
        common.print_stream(target.stream(prompt, **common.sampling_options(arguments)))
