"""Saved sessions. data/sessions/version-1.strata was written by the first release, and must keep opening."""

import dataclasses
import json
import shutil
import struct
import zlib

import pytest
from helpers import DATA
from helpers.scripted import prose

import strata
from strata._support.host import files

BRIEF = {"temperature": 0, "max_tokens": 6, "decoder": None}  # counts of drafts vary from run to run


@pytest.fixture
def model(mini_path):
    with strata.Model(mini_path, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def saved(mini_path, tmp_path_factory):
    """A file, its messages, and the reply that came next."""
    path = tmp_path_factory.mktemp("sessions") / "a.strata"
    with strata.Model(mini_path, threads=1) as model:
        session = model.session(system=prose(model, 300), logit_bias={5: float("-inf")}, **BRIEF)
        session.chat("One 🦩")
        session.save(path)
        return path, session.messages, session.chat("Two")


def file_of(description, state=b"", version=1):
    text = json.dumps(description).encode()
    sums = zlib.crc32(text), len(text), zlib.crc32(state), len(state)
    return struct.pack("<8sIIQIQ", b"STRATAss", version, *sums) + text + state


def description_of(data):
    return json.loads(data[36 : 36 + struct.unpack_from("<Q", data, 16)[0]])


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def test_a_loaded_session_goes_on_without_reading_again(model, saved):
    path, messages, expected = saved
    session = model.load_session(path)
    assert session.messages == messages
    reply = session.chat("Two")
    assert (reply.tokens, reply.usage) == (expected.tokens, expected.usage)
    assert reply.usage.cached_tokens > 300
    assert len(model.load_session(path, max_tokens=2).chat("Two").tokens) == 2


def test_state_of_another_layout_is_rebuilt(mini_path, saved):
    path, _, expected = saved
    with strata.Model(mini_path, threads=1, kv="f16") as model:
        usage = model.load_session(path).chat("Two").usage
    assert (usage.prompt_tokens, usage.cached_tokens) == (expected.usage.prompt_tokens, 0)


def test_a_repeatable_model_takes_only_repeatable_state(mini_path, model, saved, tmp_path):
    def cached(path):
        with strata.Model(mini_path, threads=1, repeatable=True) as repeatable:
            session = repeatable.load_session(path)
            usage = session.chat("Two").usage
            session.save(tmp_path / "repeatable")
        return usage.cached_tokens

    assert cached(saved[0]) == 0
    assert cached(tmp_path / "repeatable") > 0
    assert model.load_session(tmp_path / "repeatable").chat("Two").usage.cached_tokens > 0


def test_a_repeatable_model_takes_only_repeatable_prefixes(mini_path, tmp_path):
    def cached(repeatable):
        with strata.Model(mini_path, threads=1, repeatable=repeatable, cache_dir=tmp_path) as model:
            return model.generate(prose(model, 300), max_tokens=1).usage.cached_tokens

    assert [cached(repeatable) > 0 for repeatable in (False, True, True)] == [False, False, True]


def test_state_that_the_engine_refuses_is_rebuilt(model, saved, tmp_path):
    (tmp_path / "b").write_bytes(file_of(description_of(saved[0].read_bytes()), b"from a later engine"))
    assert model.load_session(tmp_path / "b").chat("Two").usage.cached_tokens == 0


def test_a_version_1_file_opens(model):
    session = model.load_session(DATA / "sessions" / "version-1.strata")
    assert [message["content"] for message in session.messages] == ["Be brief.", "Hi 🦩", "Hello."]
    assert session.chat("Again").tokens == [300] * 3


def test_an_old_file_opens_with_what_is_refused_today(model, tmp_path):
    old = description_of((DATA / "sessions" / "version-1.strata").read_bytes())
    old["messages"][-1]["prefix"] = True
    old["options"]["tools"] = [{"name": "look", "parameters": {"type": "array"}}]
    (tmp_path / "a").write_bytes(file_of(old))
    session = model.load_session(tmp_path / "a", tools=[{"name": "look"}])
    assert session.messages[-1] == {"role": "assistant", "content": "Hello.", "ignored_prefix": True}


def test_tools_and_schemas_are_saved_as_json(model, tmp_path):
    @dataclasses.dataclass
    class Verdict:
        good: bool

    def look(where: str):
        """Look around."""

    session = model.session(tools=[look], schema=Verdict, tool_choice="none", think=False, temperature=0)
    session.save(tmp_path / "a")
    expected = session.chat("So?")
    reply = model.load_session(tmp_path / "a").chat("So?")
    assert reply.usage.prompt_tokens == expected.usage.prompt_tokens
    assert reply.parsed == dataclasses.asdict(expected.parsed)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not a strata session"),
        (lambda data: b"GGUF" + data[4:], "not a strata session"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: flip(data, 60), "checksum"),
        (lambda data: flip(data, len(data) - 1), "checksum"),
        (lambda data: file_of(description_of(data), version=2), "version 2"),
        (lambda data: file_of([]), "lacks a field"),
        (lambda data: file_of(description_of(data) | {"messages": [1]}), "damaged"),
        (lambda data: file_of(description_of(data) | {"options": {"top_p": 7}}), "damaged"),
    ],
)
def test_a_damaged_file_is_refused(model, saved, tmp_path, damage, cause):
    (tmp_path / "bad.strata").write_bytes(damage(saved[0].read_bytes()))
    with pytest.raises(strata.SessionFileError, match=f"bad.strata.*{cause}"):
        model.load_session(tmp_path / "bad.strata")


def test_a_missing_file_is_refused(model, tmp_path):
    with pytest.raises(strata.SessionFileError, match="cannot be read"):
        model.load_session(tmp_path / "absent")


def test_another_models_file_is_refused(smollm_path, saved):
    with (
        strata.Model(smollm_path, threads=1) as model,
        pytest.raises(strata.SessionFileError, match="another model"),
    ):
        model.load_session(saved[0])


@pytest.mark.parametrize("replaced", [False, True])
def test_a_file_belongs_to_the_open_model_whatever_has_its_name(mini_path, tmp_path, saved, replaced):
    path = shutil.copyfile(mini_path, tmp_path / "model.gguf")
    with strata.Model(path, threads=1, mtp=None) as model:
        files.remove(path)
        if replaced:
            path.write_bytes(bytes(mini_path.stat().st_size))
        model.session(system="Hi").save(tmp_path / "a")
    fingerprints = [description_of(file.read_bytes())["fingerprint"] for file in (tmp_path / "a", saved[0])]
    assert fingerprints[0] == fingerprints[1]


def test_saving_replaces_a_file_whole(model, tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    with files.open_shared(path) as reader:
        model.session(system="New").save(path)
        assert reader.read() == b"old"
    assert list(tmp_path.iterdir()) == [path]
    assert model.load_session(path).messages[0]["content"] == "New"
