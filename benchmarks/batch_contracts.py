"""Generated contracts, with questions whose answers are known by construction."""

import random
import re
from dataclasses import dataclass
from typing import Any

from strata.batch import Question

MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
LAWS = {
    "Texas": "Texas",
    "New York": "the law of the State of New York, United States",
    "Ontario": "the law of the Province of Ontario in Canada",
    "Scotland": "Scotland",
}
GOODS = ["furniture", "software", "vehicles", "medicines"]
# Some hold numbers, which a part without the fact may take for it.
FILLER = [
    "Notices must be in writing and sent to the registered office of the other party.",
    "A reminder for a late invoice costs 60 euros.",
    "Each party keeps the other's business information confidential.",
    "Neither party may assign its rights without written consent.",
    "The supplier keeps its records for 7 years.",
    "Headings are for convenience and do not affect the meaning.",
    "A waiver is valid only if the waiving party has signed it.",
    "The customer gives the supplier access to its premises during working hours.",
    "Complaints are answered within 14 days.",
    "If a clause is invalid, the other clauses remain in force.",
    "Each party bears its own costs of preparing this agreement.",
    "The supplier may use subcontractors and answers for their work.",
    "Personal data is processed only on the customer's instructions.",
    "Neither party is liable for delays caused by floods, fires or strikes.",
    "Each party names one contact person for daily matters.",
    "The supplier holds insurance that is usual in its trade.",
    "Changes to this agreement need the signatures of both parties.",
    "Nothing here makes the parties partners or agents of each other.",
    "The parties meet 4 times a year to review the work.",
    "Packaging is taken back and recycled by the supplier.",
    "Staff who visit a site follow its safety rules.",
    "Neither party uses the other's name in advertising.",
    "The customer may inspect the work after giving notice.",
    "This text replaces all earlier talks and letters.",
]
QUESTIONS = {
    "price": Question("What is the total price in euros?", schema={"type": "number"}),
    "date": Question("On what date does the agreement start?", schema={"type": "string", "format": "date"}),
    "deposit": Question("How large is the deposit in euros?", schema={"type": ["number", "null"]}),
    "renews": Question("Does the agreement renew automatically?", choices=["yes", "no"]),
    "law": Question("Which law governs the agreement?", choices=list(LAWS.values())),
    "goods": Question("What does the supplier deliver?", choices=GOODS),
}
_DENIAL = r"\b(not|no|doesn't|isn't|cannot)\b"


@dataclass(frozen=True)
class Contract:
    """`answers` are the right values, and `patterns` match a right answer in free text."""

    text: str
    answers: dict[str, Any]
    patterns: dict[str, str]

    def is_right(self, name: str, answer: Any, *, plain: bool) -> bool:
        if plain:
            return bool(re.search(self.patterns[name], answer or "", re.IGNORECASE | re.DOTALL))
        return str(answer).casefold().removesuffix(".0") == str(self.answers[name]).casefold()


def _amount(value: int) -> str:
    return rf"\b{value:,}\b".replace(",", ",?")


def contract(seed: int, filler: int) -> Contract:
    """Three sections of `filler` sentences each. Every fact is in one of them, and half have no deposit."""
    draw = random.Random(seed)
    price = draw.randrange(12, 990) * 50
    deposit = draw.randrange(11, 59) * 10 if seed % 2 else None
    year = draw.randrange(2021, 2029)
    month = draw.randrange(1, 13)
    day = draw.randrange(1, 29)
    renews = seed // 2 % 2 == 0
    law = draw.choice(list(LAWS))
    goods = draw.choice(GOODS)
    facts = [
        draw.choice(["The total price is {:,} euros.", "In total the customer pays EUR {:,}."]).format(price),
        f"The agreement starts on {day} {MONTHS[month - 1]} {year}.",
        "The agreement renews automatically each year." if renews else "The agreement ends without renewal.",
        f"The agreement is governed by the law of {law}.",
        f"The supplier delivers {goods} to the customer.",
    ]
    if deposit:
        facts.append(f"A deposit of {deposit} euros is due on signing.")
    sentences = draw.sample(FILLER, 3 * filler)
    sections = [sentences[at::3] for at in range(3)]
    for fact in facts:
        section = draw.choice(sections)
        section.insert(draw.randrange(len(section) + 1), fact)
    answers = {
        "price": price,
        "date": f"{year}-{month:02}-{day:02}",
        "deposit": deposit,
        "renews": "yes" if renews else "no",
        "law": LAWS[law],
        "goods": goods,
    }
    patterns = {
        "price": _amount(price),
        "date": rf"({day} {MONTHS[month - 1]}|{MONTHS[month - 1]} {day}(st|nd|rd|th)?),? {year}",
        "deposit": _amount(deposit) if deposit else _DENIAL,
        "renews": rf"^yes|^(?!.*{_DENIAL}).*renew" if renews else rf"^(?!yes).*({_DENIAL}|without)",
        "law": law,
        "goods": goods,
    }
    return Contract("\n\n".join(map(" ".join, sections)), answers, patterns)
