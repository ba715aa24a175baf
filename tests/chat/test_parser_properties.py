"""For every syntax, on seeded random replies: the parser loses nothing, and makes nothing up."""

import json
import random
import re
from functools import cache
from itertools import pairwise

from helpers.chats import check_deltas, using

from strata._chat import as_tools
from strata._chat.syntaxes import Call

ROUNDS = 40
every_syntax = using(
    "xml",
    "glm",
    "glm-lines",
    "hermes",
    "granite-form",
    "llama3",
    "mistral",
    "mistral-list",
    "gemma",
    "minimax",
    "kimi",
    "deepseek",
)


def write(content: str = "", mode: str = "w", times: int = 1): ...


def clock(): ...


TOOLS = as_tools([write, clock])
TAGS = [
    *(
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        "<|im_start|>",
        "<|tool_call|>",
        "<|python_tag|>",
    ),
    *("<function=write>", "</function>", "<parameter=content>", "<parameter=mode>", "</parameter>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "[TOOL_CALLS]", "[ARGS]"),
]
OTHER = ["a", "mode", " ", "\n", '"', "`", "\\", "{", "}", "]", "<", "🦩", '{"name": "clock"}']
LEADS = ["", "Let me see. ", "Let me see.\n\n"]
ANY_TAG = re.compile(r"<[|｜]?/?[\w=▁:\" ]+[|｜]?>|\[[A-Z_]+\]")


def written(chat, *calls):
    if chat.dialect.syntax.leading:
        calls = calls[:1]
    return "".join(chat.dialect.syntax.write([Call(*call) for call in calls])), list(calls)


def markup(rng, *more):
    return "".join(rng.choices([*TAGS, *OTHER, *more], k=rng.randrange(7)))


@cache
def encode(chat, text):
    return chat.encode(text)


def parse(chat, rng, reply, **options):
    """Checks that the result is the same with tags as tokens, cut at random, and cut at every character."""
    results = []
    for share in (0, 0.2, 1):
        edges = [0, *(at for at in range(1, len(reply)) if rng.random() < share), len(reply)]
        tokens = [token for a, b in pairwise(edges) for token in encode(chat, reply[a:b])]
        parsed = chat.parse(tokens, tools=TOOLS, **options)
        results.append((parsed.text, [(call.name, call.arguments, call.error) for call in parsed.calls]))
    assert results[0] == results[1] == results[2], reply
    return parsed


def meant(parsed):
    return [(call.name, call.arguments) for call in parsed.calls]


@every_syntax
def test_values_that_hold_any_markup_come_back_whole(chat):
    example, _ = written(chat, ("write", {"content": "x", "mode": "y"}))
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        arguments = {"content": f"a {markup(rng, example)} b", "mode": "w", "times": 2}
        reply, calls = written(chat, ("write", arguments), ("clock", {}))
        parsed = parse(chat, rng, reply)
        assert (meant(parsed), parsed.text) == (calls, ""), reply
        assert [call.error for call in parsed.calls] == [None] * len(calls), reply
        assert {delta.id for delta in parsed.deltas} == {call.id for call in parsed.calls}, reply


def edit(path: str, line: int, edits: list[dict[str, str | float]], note: str | None, text: str): ...


@every_syntax
def test_arguments_come_while_they_are_written(chat):
    arguments = {
        "path": "007",
        "line": 3,
        "edits": [{"old": 'a "b"\n\\ 🦩', "at": 1.5}] * 3,
        "note": None,
        "text": "<p>One line\n\tand another</p> " * 20,
    }
    reply, calls = written(chat, ("edit", arguments))
    parsed = chat.parse(reply, tools=as_tools([edit]))
    assert meant(parsed) == calls
    assert {delta.id for delta in parsed.deltas} == {parsed.calls[0].id}
    assert max(len(delta.arguments) for delta in parsed.deltas) < 40


@every_syntax
def test_a_value_that_could_be_a_slip_is_right_or_flagged(chat):
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        reply, calls = written(chat, ("write", {"content": markup(rng)}))
        parsed = parse(chat, rng, reply)
        assert parsed.calls, reply
        assert all(call.error or (call.name, call.arguments) == calls[0] for call in parsed.calls), reply


@every_syntax
def test_a_call_with_one_tag_dropped_or_doubled_is_right_or_flagged(chat):
    rng = random.Random(0)
    full = ("write", {"content": "one\ntwo", "mode": "a", "times": 2})
    for wanted in ([full], [full, ("write", {"mode": "x"})], [("clock", {}), full], [("clock", {})]):
        reply, calls = written(chat, *wanted)
        for tag in ANY_TAG.finditer(reply):
            before = ("" if chat.dialect.syntax.leading else rng.choice(LEADS)) + reply[: tag.start()]
            after = reply[tag.end() :]
            slips = ["", tag[0] * 2, f"{tag[0]}\n{tag[0]}"]
            for damaged in [*(before + slip + after for slip in slips), before + after.removeprefix("\n")]:
                parsed = parse(chat, rng, damaged)
                sound = [(call.name, call.arguments) for call in parsed.calls if not call.error]
                assert all(call in calls for call in sound), damaged
                assert sound == calls or len(sound) < len(parsed.calls), damaged


@every_syntax
def test_a_call_that_is_cut_off_is_right_or_flagged(chat):
    endings = "\n</parameter>\n</function>\n</tool_call>\nd </arg_value></tool_call> e"
    content = f"a </parameter></function> </arg_value> c </tool_call> b{endings}"
    arguments = {"content": content, "mode": "a"}
    reply, calls = written(chat, ("write", arguments))
    for length in range(len(reply)):
        parsed = chat.parse(reply[:length], tools=TOOLS, cut_off=True)
        assert all(call.error or (call.name, call.arguments) in calls for call in parsed.calls), reply[
            :length
        ]


@every_syntax
def test_a_quoted_call_is_text_in_a_reply_that_is_cut_off(chat):
    example, _ = written(chat, ("write", {"content": "x"}))
    reply = f'Write "{example}" and then'
    assert chat.parse(reply, tools=TOOLS, cut_off=True).text == reply


@every_syntax
def test_a_stop_string_in_a_value_shortens_no_call(chat):
    content = "a\n</parameter>\n</function>\n</tool_call>\nb STOP </arg_value></tool_call> c STOP d"
    reply, calls = written(chat, ("write", {"content": content}))
    assert meant(chat.parse(reply, tools=TOOLS, stop=["STOP"])) == calls


@every_syntax
def test_tags_in_prose_are_text(chat):
    example, _ = written(chat, ("write", {"content": "x"}))
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        forms = ["`{}`", '"{}"', "the tag {} here", "({})"]
        mentions = [rng.choice(forms).format(rng.choice(TAGS)) for _ in range(rng.randrange(1, 4))]
        mentions += rng.sample([f"`{example}`", f"\n```xml\n{example}\n```\n", "it's"], rng.randrange(3))
        prose = f"See {' and '.join(rng.sample(mentions, len(mentions)))}. The answer is 42."
        parsed = parse(chat, rng, prose)
        assert (parsed.text, parsed.calls, parsed.deltas) == (prose, [], [])
        if not chat.dialect.syntax.leading:
            parsed = parse(chat, rng, f"{prose}\n{example}")
            assert (parsed.text, meant(parsed)) == (prose, [("write", {"content": "x"})])


@every_syntax
def test_every_word_of_any_reply_ends_up_somewhere_in_order(chat):
    example, _ = written(chat, ("write", {"content": "§"}))
    parts = [*TAGS, *OTHER, *["§"] * 8, example, example[: len(example) // 2], json.dumps({"name": "§"})]
    for seed in range(3 * ROUNDS):
        rng = random.Random(seed)
        first, *others = "".join(rng.choices(parts, k=rng.randrange(16))).split("§")
        reply = first + "".join(f"w{number}w{text}" for number, text in enumerate(others))
        parser = chat.parser(tools=TOOLS, think=rng.random() < 0.5)
        events = [event for token in chat.encode(reply) for event in parser.push(token)]
        events += parser.finish(cut_off=rng.random() < 0.3)
        kept = "".join(getattr(event, "raw", "") + getattr(event, "text", "") for event in events)
        check_deltas(events)
        assert re.findall(r"w\d+w", kept) == re.findall(r"w\d+w", reply), reply
