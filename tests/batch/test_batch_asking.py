"""How questions are put: schemas, choices, parts, quotations and columns."""

import json

import pytest
from helpers.batch_kit import read_rows, replying, text_in

import strata
from strata.batch import Document, Files, Question, run

FILLER = "Notices must be in writing. A reminder costs 60 euros. Each party bears its own costs.\n\n"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "rows.jsonl"


def answers(out):
    return [row["answer"] for row in read_rows(out)]


def test_a_bare_value_is_first_given_in_words_and_then_in_an_object(out):
    def reply(material, question):
        return '{"answer": 4200}' if "Answer: 4.200" in question else "4.200"

    with replying(reply) as model:
        run(model, Document("a", "Preis: 4.200 Euro"), Question("Price?", schema=float), out=out, think=False)
    assert answers(out) == [4200]


def test_the_merge_sees_which_parts_do_not_know_and_the_evidence_of_the_others(out):
    def reply(material, question):
        if "<answers>" in material:
            merged.append(material)
        return json.dumps({"answer": "yes" if "renews" in material else None})

    merged = []
    text = FILLER * 8 + "The lease renews each year.\n\n" + FILLER * 8
    with replying(reply, context=1400) as model:
        run(
            model,
            Document("a", text),
            Question("Renewal?", schema={"enum": ["yes", "no"]}),
            out=out,
            overflow="split",
        )
    (row,) = read_rows(out)
    assert row["answer"] == "yes"
    assert [part["answer"] for part in row["parts"] if part["answer"]] == ["yes"]
    assert len(row["parts"]) > 1
    assert "The lease renews each year." in text_in(merged[0])
    assert merged[0].count("Part ") == 1


@pytest.mark.parametrize(
    ("claimed", "found"),
    [
        ('It says: "the fee is 900 euros a month"', "The fee is 900\neuros a month"),
        ("The fee is 900 euros per month.", "The fee is 900\neuros a month."),
        ("The fee is 800 euros a month.", None),
        ("Pets are welcome.", None),
    ],
)
def test_a_quotation_is_the_documents_own_text_or_none(out, claimed, found):
    text = "[Page 1]\nA lease.\n\n[Page 2]\nIt ends in May. The fee is 900\neuros a month."
    with replying(lambda _, question: claimed if "Copy" in question else "900") as model:
        run(model, Document("a", text), Question("Fee?", quote=True), out=out)
    (row,) = read_rows(out)
    start = text.index("The fee")
    assert row["answer"] == "900"
    assert row["quote"] == (found and {"text": found, "start": start, "end": start + len(found), "page": 2})


def test_columns_fill_a_question_and_other_braces_stay(tmp_path, out):
    (table := tmp_path / "a.csv").write_text("text,product,stars\nGood.,tea,5\nGood.,{stars},4\n")
    with replying(lambda material, question: question) as model:
        run(model, table, {"q": 'On {product}? {{product}} {other} {"a": 1}'}, out=out)
        rest = '? {{product}} {other} {"a": 1}'
        assert answers(out) == ["On tea" + rest, "On {stars}" + rest]
        assert read_rows(out)[0]["columns"] == {"product": "tea", "stars": "5"}

        table.write_text("word\ntea\njam\n")
        run(model, Files(table), "Translate {word}", out=tmp_path / "words.jsonl")
    assert answers(tmp_path / "words.jsonl") == ["Translate tea", "Translate jam"]


def test_neither_the_order_nor_the_case_of_choices_matters(mini_path):
    options = ["yes", "no", "no idea", "it is hard to say, really"]
    with strata.Model(mini_path, threads=1) as model:
        odds = model.session().choose("Is it code?", options)
        other = model.session().choose("Is it code?", [option.title() for option in reversed(options)])
        many = model.session().choose("Which?", [f"option {number}" for number in range(30)])
    assert list(other.values())[::-1] == pytest.approx(list(odds.values()), abs=0.02)
    assert sum(many.values()) == pytest.approx(1)


def test_a_small_real_model_keeps_its_right_answers(slow, request, out):
    if not slow:
        pytest.skip("runs with --slow")
    law = "the law of the State of New York, United States"
    questions = {
        "price": Question("What is the total price?", schema={"type": "number"}),
        "law": Question("Which law governs the lease?", choices=["Texas", law]),
        "renews": Question("Does the lease renew automatically?", choices=["yes", "no"], quote=True),
    }
    deposit = Question("How large is the deposit?", schema=float | None)
    start = Question("When does it start?", schema={"type": "string", "format": "date"})
    facts = ["The total price is 4,200 euros.", "The lease is governed by the law of New York."]
    facts.append("The lease renews automatically each year.")
    some = [Document("short", " ".join(facts)), Document("long", f"\n\n{FILLER * 7}".join(facts))]
    with strata.Model(request.getfixturevalue("granite_path"), context=512, threads=1) as model:
        run(model, some, questions, out=out, overflow="split")
        assert model.session().choose(f"{facts[1]} Which law governs it?", ["Texas", law])[law] > 0.5
        run(model, Document("no deposit", some[0].text), {"deposit": deposit}, out=out)
        run(model, Document("dated", "It starts on 19 November 2026."), {"start": start}, out=out)
        laws = Question("Which law governs it?", choices=["Scotland", law, "the law of Ontario in Canada"])
        run(
            model,
            Document("scottish", f"{FILLER}It is governed by the law of Scotland."),
            {"laws": laws},
            out=out,
        )
    assert answers(out) == [4200, law, "yes"] * 2 + [None, "2026-11-19", "Scotland"]
    assert read_rows(out)[2]["quote"]["text"] in facts[2]
