import json
import random

import numpy as np
import pytest
from helpers import DATA

from strata._gguf import read_header
from strata._text import TextStream, Tokenizer


def tokenizer_of(**keys):
    return Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@pytest.fixture(scope="module")
def mini(mini_path):
    return Tokenizer(read_header(mini_path).metadata)


@pytest.fixture(scope="module")
def sentencepiece():
    model = json.loads((DATA / "text/sentencepiece.json").read_text())
    scores, types = np.array(model["scores"]), np.array(model["token_type"])
    return tokenizer_of(
        model="llama", tokens=model["tokens"], scores=scores, token_type=types, eos_token_id=2
    )


def play(tokenizer, ids, stop=(), continuation=False):
    """What each push and then the flush returned, and whether a stop string matched."""
    stream = TextStream(tokenizer, stop, continuation=continuation)
    return [*map(stream.push, ids), stream.flush()], stream.stopped


def play_texts(texts, stop):
    """The same, with a vocabulary in which each of `texts` is one token."""
    tokens = [text.replace(" ", "Ġ") for text in texts]
    types = np.ones(len(tokens), np.int32)
    tokenizer = tokenizer_of(model="gpt2", tokens=tokens, token_type=types, merges=[], eos_token_id=0)
    return play(tokenizer, range(len(tokens)), stop)


@pytest.mark.parametrize("vocabulary", ["mini", "sentencepiece"])
def test_a_character_that_spans_tokens_comes_whole(request, vocabulary):
    tokenizer = request.getfixturevalue(vocabulary)
    ids = tokenizer.encode("🦩鱻", False)
    assert len(ids) > 3
    assert [piece for piece in play(tokenizer, ids)[0] if piece] == ["🦩", "鱻"]


@pytest.mark.parametrize("vocabulary", ["mini", "sentencepiece"])
def test_any_tokens_join_to_their_decoded_text(request, vocabulary):
    tokenizer, generator = request.getfixturevalue(vocabulary), random.Random(0)
    for _ in range(300):
        ids = generator.choices([*range(300), *tokenizer.markers.values(), tokenizer.size - 1], k=12)
        assert "".join(play(tokenizer, ids, ["never said"])[0]) == tokenizer.decode(ids)


def test_no_part_of_a_stop_string_is_shown():
    assert play_texts(["fine", " EN", "D O", "F it", "more"], ["END OF"]) == (
        ["fine", " ", "", "", "", ""],
        True,
    )


def test_held_text_is_released_as_soon_as_it_is_safe():
    assert play_texts(["a EN", "D", "S", " END"], ["END OF"]) == (["a ", "", "ENDS", " ", "END"], False)


def test_stopping_does_not_depend_on_the_cuts_between_tokens(mini):
    generator = random.Random(0)

    def word(shortest, longest):
        return "".join(generator.choices("ab🦩", k=generator.randint(shortest, longest)))

    for _ in range(500):
        parts, stops = [word(1, 4) for _ in range(5)], [word(2, 5), word(2, 5)]
        text = "".join(parts)
        starts = [
            end - len(stop)
            for end in range(len(text) + 1)
            for stop in sorted(stops, key=len, reverse=True)
            if text[:end].endswith(stop)
        ]
        pieces, stopped = play(mini, [token for part in parts for token in mini.encode(part, False)], stops)
        assert ("".join(pieces), stopped) == (text[: starts[0]] if starts else text, bool(starts))


def test_a_marker_is_spelled_out_and_can_stop(mini):
    ids = mini.encode("a<|im_start|>b</think>c", True)
    assert play(mini, ids, ["</think>"]) == (["a", "<|im_start|>", "b", "", "", ""], True)


def test_only_a_new_message_drops_the_sentencepiece_space(mini, sentencepiece):
    ids = sentencepiece.encode("the software", False)
    assert "".join(play(sentencepiece, ids)[0]) == "the software"
    assert "".join(play(sentencepiece, ids, continuation=True)[0]) == " the software"
    assert "".join(play(mini, mini.encode(" the", False))[0]) == " the"


def test_one_string_is_one_stop():
    assert play_texts(["b", "ab"], "ab") == (["b", "", ""], True)


def test_bad_stop_strings_are_refused(mini):
    with pytest.raises(ValueError, match="empty"):
        TextStream(mini, [""], continuation=False)
    with pytest.raises(TypeError, match="stop string"):
        TextStream(mini, [3], continuation=False)
