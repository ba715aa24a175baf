"""Decoding with drafts against plain decoding: where they help, where they fail, and an MTP head's yield."""

import argparse
import difflib
from collections.abc import Callable
from functools import partial

from common import Row, alternate, compare, print_table

import strata

FILE = '''import csv
from dataclasses import dataclass
from pathlib import Path

TAX_RATE = 0.19


@dataclass
class Item:
    name: str
    price: float
    quantity: int = 1

    def total(self) -> float:
        return self.price * self.quantity


def read_items(path: Path) -> list[Item]:
    """Read one item from each line of a CSV file."""
    with path.open(newline="") as file:
        return [Item(row["name"], float(row["price"]), int(row["quantity"])) for row in csv.DictReader(file)]


def discount(amount: float, loyal: bool) -> float:
    """Large orders and returning customers pay less."""
    if amount > 500:
        return amount * 0.1
    if loyal:
        return min(amount * 0.05, 15)
    return 0.0


def shipping(items: list[Item], country: str) -> float:
    pieces = sum(item.quantity for item in items)
    base = 4.5 if country == "DE" else 12.0
    return base + 0.25 * max(0, pieces - 3)


def merge(items: list[Item]) -> list[Item]:
    """Join the lines that name the same product."""
    found: dict[str, Item] = {}
    for item in items:
        found.setdefault(item.name, Item(item.name, item.price, 0)).quantity += item.quantity
    return sorted(found.values(), key=Item.total)


def invoice(items: list[Item], country: str, loyal: bool = False) -> str:
    if not items:
        raise ValueError("an invoice needs at least one item")
    net = sum(item.total() for item in items)
    net -= discount(net, loyal)
    gross = net * (1 + TAX_RATE) + shipping(items, country)
    lines = [f"{item.quantity} x {item.name}: {item.total():.2f}" for item in items]
    lines.append(f"To pay: {gross:.2f}")
    return "\\n".join(lines)
'''
CHANGE = "TAX_RATE = 0.19", "TAX_RATE = 0.21"
REWRITE = (
    f"```python\n{FILE}```\n\nChange TAX_RATE to 0.21. Reply with the whole file, and change nothing else."
)
PROSE = "Write a long story about a lighthouse keeper who finds a map."


def distinct_share(tokens: list[int]) -> float:
    """The share of runs of four tokens that are new. Text that loops has few."""
    runs = [tuple(tokens[i : i + 4]) for i in range(len(tokens) - 3)]
    return len(set(runs)) / len(runs)


def race(
    name: str,
    call: Callable[..., strata.Reply],
    drafter: strata.SpeculativeDecoder,
    rounds: int,
    *limits: float,
) -> tuple[Row, strata.Reply]:
    call(decoder=None, max_tokens=1)  # brings the weights into memory
    drafted, plain = alternate(rounds, partial(call, decoder=drafter), partial(call, decoder=None))
    if any(reply.tokens != plain[0].tokens for reply in drafted + plain):
        raise SystemExit(f"{name}: drafts changed the answer")
    rates, bases = ([reply.timings.decode_rate for reply in side] for side in (drafted, plain))
    row, stats = compare(name, rates, bases, *limits), drafter.stats
    row.note += f"; {len(plain[0].tokens)} tokens; {stats.accepted} of {stats.drafted} drafts accepted"
    return row, plain[0]


def rewrite(model: strata.Model, rounds: int) -> Row:
    call = partial(model.chat, REWRITE, temperature=0, max_tokens=700)
    row, reply = race("lookup, rewriting a file", call, strata.SpeculativeDecoder("lookup"), rounds, 1.6, 2.5)
    likeness = difflib.SequenceMatcher(None, FILE.replace(*CHANGE), reply.text, autojunk=False).ratio()
    if likeness < 0.9 or CHANGE[1] not in reply.text:
        raise SystemExit(f"the model did not rewrite the file:\n{reply.text}")
    row.note += f"; {likeness:.0%} like the right file"
    return row


def prose(model: strata.Model, rounds: int) -> Row:
    call = partial(model.chat, PROSE, temperature=0.7, seed=1, max_tokens=128)
    return race('"auto", open prose', call, strata.SpeculativeDecoder("auto"), rounds, 0.97, 1.0)[0]


def mtp(model: strata.Model, rounds: int) -> Row:
    """Sampled with a penalty, because a small model loops otherwise. Each round has its own prompt."""
    yields, shares = [], []
    for seed in range(rounds):
        prompt = FILE[: len(FILE) * (seed + 1) // (rounds + 1)]
        call = partial(
            model.generate, prompt, temperature=0.8, repetition_penalty=1.2, seed=seed, max_tokens=200
        )
        decoder = strata.SpeculativeDecoder("mtp", drafts=3)
        tokens = call(decoder=decoder).tokens
        if tokens != call(decoder=None).tokens:
            raise SystemExit("MTP drafts changed the answer")
        yields.append(decoder.stats.tokens_per_window)
        shares.append(distinct_share(tokens))
    if min(shares) < 0.8:
        raise SystemExit(f"the text loops: only {min(shares):.0%} of its runs of four tokens are new")
    note = f"{min(shares):.0%} to {max(shares):.0%} of runs of four tokens are new"
    return Row("MTP with three drafts, tokens a window", yields, "", 1.6, 2.2, note=note)


def main() -> None:
    parts = {part.__name__: part for part in (rewrite, prose, mtp)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an instruction-tuned model: a GGUF file or a hub name")
    parser.add_argument("mtp_model", help="a model of Python source with an MTP head")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()

    def measure(name: str) -> Row:
        source = arguments.mtp_model if name == "mtp" else arguments.model
        with strata.Model(source, device="cpu", threads=arguments.threads) as model:
            return parts[name](model, arguments.rounds)

    print_table(map(measure, arguments.only))


if __name__ == "__main__":
    main()
