"""Show where a model's weights, KV and buffers would go, without loading it."""

from argparse import ArgumentParser, Namespace

import strata
from strata._cli import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_arguments(parser, running=False)


def main(arguments: Namespace) -> None:
    with common.progress_bars() as progress:
        plan = strata.plan(arguments.model, progress=progress, **common.model_options(arguments))
    print(plan)
