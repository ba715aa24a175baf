"""Convert Hugging Face safetensors to a GGUF file."""

from argparse import ArgumentParser, Namespace

from strata._cli import common
from strata.quant import convert


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help='a folder or "org/repo"')
    parser.add_argument("out", help="the GGUF file to write")
    parser.add_argument(
        "--format", default="Q8_0", help="Q8_0 (default), Q6_K, Q4_K, IQ4_NL, Q2_0, F16, BF16 or F32"
    )


def main(arguments: Namespace) -> None:
    with common.progress_bars() as progress:
        path = convert(arguments.source, arguments.out, format=arguments.format, progress=progress)
    print(path)
