"""Generated contracts and insurance reports, with questions whose answers are known by construction."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from strata.batch import Question

MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
DENIAL = r"\b(not|no|doesn't|isn't|wasn't|cannot)\b"

LAWS = {
    "Texas": "Texas",
    "New York": "the law of the State of New York, United States",
    "Ontario": "the law of the Province of Ontario in Canada",
    "Scotland": "Scotland",
}
GOODS = ["furniture", "software", "vehicles", "medicines"]
# Some hold numbers, which a part without the fact may take for it.
CONTRACT_FILLER = [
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
CONTRACT_QUESTIONS = {
    "price": Question("What is the total price in euros?", schema={"type": "number"}),
    "date": Question("On what date does the agreement start?", schema={"type": "string", "format": "date"}),
    "deposit": Question("How large is the deposit in euros?", schema={"type": ["number", "null"]}),
    "renews": Question("Does the agreement renew automatically?", choices=["yes", "no"]),
    "law": Question("Which law governs the agreement?", choices=list(LAWS.values())),
    "goods": Question("What does the supplier deliver?", choices=GOODS),
}

CAUSES = {
    "fire": "fire",
    "pipe": "water that escaped from a burst pipe inside the building",
    "storm": "a storm with high winds, heavy rain or hail",
    "burglary": "burglary",
}
ROOMS = ["kitchen", "garage", "cellar", "bedroom"]
REPORT_FILLER = [
    "The house was built in 1974 and has two floors.",
    "The owner was present throughout the visit.",
    "The yearly premium is $840.",
    "Photographs were taken and are kept on file.",
    "The visit lasted about 90 minutes.",
    "The policy has been in force without a break.",
    "The owner has made 2 claims in the past, both of them small.",
    "The street is quiet and has little traffic.",
    "The owner prefers to be contacted by telephone.",
    "Receipts for the larger items were shown to the assessor.",
    "The assessor's own fee is $275.",
    "The garden and the fence are in good order.",
    "A copy of this report goes to the broker.",
    "The owner may object to this report within 30 days.",
    "The building is used only as a private home.",
    "The mortgage lender has been told of the claim.",
    "The family can go on living in the house.",
    "The meter readings were noted on arrival.",
    "A local builder is free to begin the work soon.",
    "The owner was advised to keep all further invoices.",
    "The plot measures 620 square metres.",
    "The neighbours were not at home during the visit.",
    "The details on the proposal form were found to be correct.",
    "Payment will be made by bank transfer.",
]
REPORT_QUESTIONS = {
    "cost": Question("How many dollars will the repairs cost?", schema=int),
    "date": Question("When did the damage happen?", schema={"type": "string", "format": "date"}),
    "deductible": Question("What is the deductible in dollars?", schema=int | None),
    "injured": Question("Was anyone injured?", choices=["yes", "no"]),
    "cause": Question("What caused the damage?", choices=list(CAUSES.values())),
    "room": Question("Which room was damaged?", choices=ROOMS),
}


class Fact(NamedTuple):
    """`pattern` matches a right answer in free text. A fact that is absent has no `sentence`."""

    sentence: str | None
    answer: Any
    pattern: str

    def is_given_by(self, answer: Any, *, plain: bool) -> bool:
        if plain:
            return bool(re.search(self.pattern, answer or "", re.IGNORECASE | re.DOTALL))
        return str(answer).casefold().removesuffix(".0") == str(self.answer).casefold()


class Sample(NamedTuple):
    text: str
    facts: dict[str, Fact]


@dataclass(frozen=True)
class Kind:
    """`facts(draw, number)` has one for each question."""

    questions: dict[str, Question]
    filler: list[str]
    facts: Callable[[random.Random, int], dict[str, Fact]]

    def sample(self, number: int) -> Sample:
        """Three paragraphs of filler, and each fact somewhere in one of them."""
        draw = random.Random(number)
        facts = self.facts(draw, number)
        filler = draw.sample(self.filler, len(self.filler))
        paragraphs = [filler[at::3] for at in range(3)]
        for fact in facts.values():
            if fact.sentence:
                paragraph = draw.choice(paragraphs)
                paragraph.insert(draw.randrange(len(paragraph) + 1), fact.sentence)
        return Sample("\n\n".join(map(" ".join, paragraphs)), facts)


def _amount(wording: str, value: int, *, stated: bool = True) -> Fact:
    if not stated:
        return Fact(None, None, DENIAL)
    return Fact(wording.format(value), value, rf"\b{value:,}\b".replace(",", ",?"))


def _date(wording: str, draw: random.Random) -> Fact:
    year = draw.randrange(2021, 2029)
    month = draw.randrange(1, 13)
    day = draw.randrange(1, 29)
    name = MONTHS[month - 1]
    pattern = rf"\b({day} {name}|{name} {day}(st|nd|rd|th)?),? {year}"
    return Fact(wording.format(day=day, month=name, year=year), f"{year}-{month:02}-{day:02}", pattern)


def _yes_or_no(is_so: bool, affirmed: str, denied: str, stem: str) -> Fact:
    if is_so:
        return Fact(affirmed, "yes", rf"^yes|^(?!.*{DENIAL}).*{stem}")
    return Fact(denied, "no", rf"^(?!yes).*({DENIAL}|without|nobody)")


def _one_of(wording: str, choices: dict[str, str], draw: random.Random) -> Fact:
    word = draw.choice(list(choices))
    return Fact(wording.format(word), choices[word], word)


def _contract(draw: random.Random, number: int) -> dict[str, Fact]:
    price = draw.choice(["The total price is {:,} euros.", "In total the customer pays EUR {:,}."])
    deposit = "A deposit of {} euros is due on signing."
    renewal = "The agreement renews automatically each year.", "The agreement ends without renewal."
    return {
        "price": _amount(price, draw.randrange(12, 990) * 50),
        "date": _date("The agreement starts on {day} {month} {year}.", draw),
        "deposit": _amount(deposit, draw.randrange(11, 59) * 10, stated=number % 2 == 1),
        "renews": _yes_or_no(number % 4 < 2, *renewal, "renew"),
        "law": _one_of("The agreement is governed by the law of {}.", LAWS, draw),
        "goods": _one_of("The supplier delivers {} to the customer.", {each: each for each in GOODS}, draw),
    }


def _report(draw: random.Random, number: int) -> dict[str, Fact]:
    cost = draw.choice(["The repairs are estimated at ${:,}.", "Repairing it all will cost {:,} dollars."])
    deductible = "The owner bears a deductible of ${}."
    injury = "The owner's son was injured and saw a doctor.", "Nobody was hurt."
    cause = draw.choice(list(CAUSES))
    return {
        "cost": _amount(cost, draw.randrange(1100, 48000)),
        "date": _date("The damage occurred on {month} {day}, {year}.", draw),
        "deductible": _amount(deductible, draw.randrange(6, 19) * 50, stated=number % 2 == 0),
        "injured": _yes_or_no(number % 4 in (0, 3), *injury, "injured"),
        "cause": Fact(f"The loss was due to a {cause.replace('pipe', 'burst pipe')}.", CAUSES[cause], cause),
        "room": _one_of("Only the {} was damaged.", {each: each for each in ROOMS}, draw),
    }


KINDS = {
    "contracts": Kind(CONTRACT_QUESTIONS, CONTRACT_FILLER, _contract),
    "reports": Kind(REPORT_QUESTIONS, REPORT_FILLER, _report),
}
