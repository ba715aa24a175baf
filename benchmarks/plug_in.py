"""What a Python backend costs: decoding through one that hands every op back to the CPU backend."""

import argparse

from common import alternate, compare, print_table

import strata
from strata.backends import Backend, Kernel, Op


class Forwarding(Backend):
    def prepare(self, op: Op) -> Kernel:
        return lambda step: step.run_on_cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    replies = set()

    def rate(model: strata.Model) -> float:
        banned = dict.fromkeys(model.end_tokens, float("-inf"))
        reply = model.generate(
            "Once upon a time", max_tokens=arguments.tokens, temperature=0, logit_bias=banned, decoder=None
        )
        replies.add(tuple(reply.tokens))
        return reply.timings.decode_rate

    with (
        strata.Model(arguments.model, device=Forwarding(), context=2048) as forwarded,
        strata.Model(arguments.model, device="cpu", context=2048) as direct,
    ):
        rate(forwarded), rate(direct)
        rates, bases = alternate(arguments.rounds, lambda: rate(forwarded), lambda: rate(direct))
        ops = sum(forwarded.plan.ops["Forwarding"].values())
    if len(replies) > 1:
        raise SystemExit("the replies differ")
    print_table([compare(f"decoding with {ops} ops forwarded from Python / direct", rates, bases, 0.7, None)])


if __name__ == "__main__":
    main()
