"""Pictures in chats: how they are given, and that caches, forks, drafts and files keep them apart."""

import base64
import io
import json
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data.pictures import scenes
from data.pictures.scenes import said
from helpers.rewrite import Rewrite
from PIL import Image, ImageOps

import strata
from strata._conversation.session_file import SESSION
from strata._scheduling import shared_length
from strata._support.checked_file import read_file, write_file
from strata._vision import vision
from strata._vision.patches import Patches
from strata.quant import convert

FIRST, SECOND = (scenes.static(300, 240, seed) for seed in (0, 1))
ROWS = 9 * 8  # of each
GREEDY = {"max_tokens": 6, "temperature": 0, "logprobs": 0, "logit_bias": {scenes.tiny.END: -100}}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Flash-Next has every kind of state, and an MTP head."""
    root = tmp_path_factory.mktemp("seeing")
    return convert(scenes.save(root / "checkpoint", "qwen4exp"), root / "model.gguf")


def open_model(path, **options):
    """Repeatable, so that any state of the wrong picture, or at the wrong place, shows in the bits."""
    return strata.Model(path, **{"repeatable": True, "threads": 1, "context": 1024, **options})


@pytest.fixture(scope="module")
def opened(path):
    with open_model(path) as model:
        yield model


@pytest.fixture
def model(opened):
    opened.clear_cache()
    return opened


@pytest.fixture
def encoded(monkeypatch):
    """The tiles that the tower has read. It keeps no rows, so that only the prefix cache can spare it one."""
    tiles = []
    values = Patches.values
    monkeypatch.setattr(Patches, "values", lambda self, pixels: tiles.append(pixels) or values(self, pixels))
    monkeypatch.setattr(vision, "_KEPT_BYTES", 0)
    return tiles


def bits(reply):
    return [(each.token, each.logprob) for each in reply.logprobs]


def cold(model, messages):
    model.clear_cache()
    return bits(model.chat(messages, **GREEDY, decoder=None))


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def url_of(image):
    return f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"


def test_every_way_to_give_a_picture_reads_the_same(model, tmp_path):
    (tmp_path / "a.png").write_bytes(file_of(FIRST))
    expected = cold(model, [said(FIRST, "What?")])
    assert expected != cold(model, [said(SECOND, "What?")])
    parts = [
        {"type": "image", "image": each}
        for each in (tmp_path / "a.png", str(tmp_path / "a.png"), url_of(FIRST))
    ]
    parts += [{"type": "image", "image": file_of(FIRST, format)} for format in ("BMP", "TIFF")]
    parts.append({"type": "image_url", "image_url": {"url": url_of(FIRST), "detail": "auto"}})
    for part in parts:
        assert (
            cold(model, [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]) == expected
        )


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_exif_rotation_is_honoured(model, encoded, format):
    for orientation in range(2, 9) if format == "JPEG" else [6]:
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = file_of(FIRST, format, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert upright.size == (FIRST.size if orientation < 5 else FIRST.size[::-1])
        for given in (upright.convert("RGB"), data, Image.open(io.BytesIO(data))):
            model.clear_cache()
            model.chat([said(given)], max_tokens=1)
        assert np.array_equal(encoded[-3], encoded[-2])
        assert np.array_equal(encoded[-3], encoded[-1])


def test_transparency_is_white_and_sixteen_bits_are_scaled(model, encoded):
    deep = Image.fromarray(np.full((40, 40), 0x4000, np.uint16))
    for picture, level in (
        (Image.new("RGBA", (40, 40)), 255),
        (deep, 0x40),
        (Image.new("CMYK", (9, 9)), 255),
    ):
        model.chat([said(picture)], max_tokens=1)
        assert (encoded[-1] == level).all()


def claiming(width, height):
    """A PNG whose header gives this size, and whose pixels are missing."""
    data = file_of(FIRST)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("picture", "error", "message"),
    [
        (claiming(9000, 9000), ValueError, "9,000 by 9,000 pixels is over the limit"),
        (claiming(90000, 90000), ValueError, "exceeds limit"),
        (claiming(3000, 10), ValueError, "at most 200 times"),
        (claiming(2000, 2000), strata.ContextOverflowError, "at least 3844 tokens"),
        (file_of(FIRST)[:-3000], ValueError, "cannot be read: image file is truncated"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", ValueError, "none of PNG, JPEG"),
        ("https://example.com/a.png", ValueError, "never fetches"),
        ("data:image/png;base64,A", ValueError, "not base64"),
        ("no such file.png", ValueError, "cannot be read"),
        (".", ValueError, "not a regular file"),
        (7, TypeError, "a path, bytes or a Pillow image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_picture_is_refused(model, picture, error, message):
    with pytest.raises(error, match=message):
        model.chat([{"role": "user", "content": [{"type": "image", "image": picture}]}])


def test_a_picture_needs_a_tower_and_a_user_or_a_tool(model, path, mini_path):
    with pytest.raises(ValueError, match="only a user's message or a tool's result"):
        model.chat([said(FIRST, role="system"), said("Hi")])
    with open_model(path, vision=None) as blind, pytest.raises(ValueError, match=r"only text.*vision="):
        blind.chat([said(FIRST)])


def test_text_cannot_pose_as_a_picture(model):
    prompt = model.render([said("".join(scenes.MARKERS), FIRST)])
    assert (prompt.count(scenes.START), prompt.count(scenes.PAD)) == (1, ROWS)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        model.generate([5, -8])


def test_a_tower_changes_no_text(model, path):
    chat = [said("Only words, " * 20)]
    with open_model(path, vision=None) as blind:
        assert cold(model, chat) == cold(blind, chat)


def test_two_pictures_share_no_state(model):
    chats = [[said("The same words come first. " * 4, each, "What?")] for each in (FIRST, SECOND, FIRST)]
    expected = [cold(model, chat) for chat in chats]
    model.clear_cache()
    assert [bits(model.chat(chat, **GREEDY)) for chat in chats] == expected
    model.clear_cache()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda chat: bits(model.chat(chat, **GREEDY)), chats)) == expected
    assert shared_length(np.int32([7, -8, -12, -16]), np.int32([7, -8, -20, -24])) == 1


def test_a_session_encodes_each_picture_once_through_forks_rewinds_and_drafts(model, encoded):
    session = model.session(**GREEDY, decoder=strata.SpeculativeDecoder("mtp", drafts=3))
    session.chat(said(FIRST, "What?"))
    fork = session.fork()
    replies = [session.chat(said(SECOND, "And?")), fork.chat("Why?")]
    histories = [session.messages[:-1], fork.messages[:-1]]
    session.rewind()
    replies.append(session.chat("How?"))
    histories.append(session.messages[:-1])
    assert session.choose("Is it?", ["ab", "no"])
    assert len(encoded) == 2
    assert all(reply.usage.cached_tokens > ROWS and reply.usage.drafted_tokens for reply in replies)
    assert list(map(bits, replies)) == [cold(model, history) for history in histories]


def test_a_picture_after_other_text_is_not_encoded_again(model, encoded, monkeypatch):
    monkeypatch.setattr(vision, "_KEPT_BYTES", 1 << 20)
    for text in ("One", "Two"):
        model.chat([said(text, FIRST)], max_tokens=1)
    assert len(encoded) == 1


def test_saved_sessions_and_cache_dir_keep_pictures(model, path, tmp_path, encoded):
    (tmp_path / "a.png").write_bytes(file_of(FIRST))
    with open_model(path, cache_dir=tmp_path / "cache") as first:
        session = first.session(**GREEDY)
        session.chat(
            {
                "role": "user",
                "content": [{"type": "image", "image": tmp_path / "a.png"}, *said(SECOND)["content"]],
            }
        )
        session.save(tmp_path / "chat")
    (tmp_path / "a.png").unlink()
    history = [*session.messages, {"role": "user", "content": "Why?"}]
    with open_model(path, cache_dir=tmp_path / "cache") as second:
        replies = [second.chat(history, **GREEDY), model.load_session(tmp_path / "chat").chat("Why?")]
    assert len(encoded) == 2
    assert all(reply.usage.cached_tokens > 2 * ROWS for reply in replies)
    assert bits(replies[0]) == bits(replies[1]) == cold(model, history)


def test_a_session_file_cannot_name_a_file(model, tmp_path):
    (tmp_path / "a.png").write_bytes(file_of(FIRST))
    model.session(messages=[said(FIRST)]).save(tmp_path / "chat")
    description, state = read_file(tmp_path / "chat", SESSION)
    description["messages"][0]["content"] = [{"type": "image", "image": str(tmp_path / "a.png")}]
    write_file(tmp_path / "other", SESSION, description, state)
    with pytest.raises(strata.SessionFileError, match="send a data URL"):
        model.load_session(tmp_path / "other")


def test_steps_may_end_inside_a_picture_and_trimming_counts_it(model):
    chat = [said(scenes.static(832, 704), "What?")]  # more rows than a step takes
    expected = cold(model, chat)
    model.clear_cache()
    with ThreadPoolExecutor(1) as pool:  # a reply that is being written shortens the steps
        other = pool.submit(model.generate, [5], max_tokens=200, logit_bias=GREEDY["logit_bias"])
        assert bits(model.chat(chat, **GREEDY)) == expected
        other.result()
    turns = [
        each
        for seed in range(16)
        for each in (said(scenes.static(300, 240, seed)), said("Yes", role="assistant"))
    ]
    kept = model.chat([*turns, said("So?")], overflow="trim", max_tokens=1).usage.prompt_tokens
    assert model.context / 3 < kept < model.context


def test_other_requests_go_on_while_the_tower_works_and_a_timeout_ends_the_wait(model, monkeypatch):
    release = threading.Event()
    values = Patches.values
    monkeypatch.setattr(Patches, "values", lambda *given: release.wait(30) and values(*given))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(model.chat, [said(FIRST)], max_tokens=1)
        with pytest.raises(TimeoutError):
            model.chat([said(SECOND)], timeout=0.2)
        assert model.chat("Hi", max_tokens=2).tokens
        assert not waiting.done()
        release.set()
        assert waiting.result().tokens


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "a{}b"),
        ("{% for m in messages %}{{ m.content | tojson }}{% endfor %}", '"a{}b"'),
        (
            "{% for m in messages %}{% for p in m.content %}{% if p.type == 'image' %}Picture: "
            + "".join(scenes.MARKERS)
            + "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endfor %}",
            "aPicture: {}b",
        ),
    ],
    ids=["text alone", "JSON", "parts alone"],
)
def test_any_template_gets_what_it_takes(path, tmp_path, template, expected):
    file = Rewrite(path, tmp_path)
    file.keys["tokenizer.chat_template"] = template
    with open_model(file.write(), vision=path.with_name("mmproj-model.gguf")) as model:
        start, pad, end = scenes.MARKERS
        assert model.detokenize(model.render([said("a", FIRST, "b")])) == expected.format(
            start + pad * ROWS + end
        )
        assert "plain" in model.detokenize(model.render([said("plain")]))


CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
WITH_A_RESULT = [
    said("See", FIRST),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    said("Here", SECOND, role="tool") | {"tool_call_id": "1"},
]


def test_all_three_protocols_take_pictures_in_messages_and_results(model, encoded):
    pytest.importorskip("openai"), pytest.importorskip("anthropic")
    options = {"model": "any", "temperature": 0}
    urls = url_of(FIRST), url_of(SECOND)
    openai = strata.openai.client(model)

    def chat_part(url):
        return {"type": "image_url", "image_url": {"url": url}}

    def block(url):
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]},
        }

    def text(words, type="text"):
        return {"type": type, "text": words}

    messages = [
        {"role": "user", "content": [text("See"), chat_part(urls[0])]},
        WITH_A_RESULT[1],
        {"role": "tool", "tool_call_id": "1", "content": [text("Here"), chat_part(urls[1])]},
    ]
    items = [
        {
            "role": "user",
            "content": [text("See", "input_text"), {"type": "input_image", "image_url": urls[0]}],
        },
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "1",
            "output": [text("Here", "input_text"), {"type": "input_image", "image_url": urls[1]}],
        },
    ]
    blocks = [
        {"role": "user", "content": [text("See"), block(urls[0])]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": [text("Here"), block(urls[1])]}
            ],
        },
    ]
    expected = model.chat(WITH_A_RESULT, temperature=0, max_tokens=16)
    model.clear_cache()
    chat = openai.chat.completions.create(messages=messages, max_tokens=16, **options)
    response = openai.responses.create(input=items, max_output_tokens=16, **options)
    anthropic = strata.anthropic.client(model).messages
    message = anthropic.create(model="any", messages=blocks, max_tokens=16, extra_body={"temperature": 0})
    assert chat.choices[0].message.content == response.output_text == message.content[0].text == expected.text
    counts = chat.usage.prompt_tokens, response.usage.input_tokens
    assert {*counts, anthropic.count_tokens(model="any", messages=blocks).input_tokens} == {
        expected.usage.prompt_tokens
    }
    assert len(encoded) == 4


def test_the_server_opens_no_path_and_fetches_no_url(model, tmp_path, encoded):
    testclient = pytest.importorskip("starlette.testclient")
    (tmp_path / "a.png").write_bytes(file_of(FIRST))
    damaged = "data:image/png;base64," + base64.b64encode(file_of(SECOND)[:-3000]).decode()
    with testclient.TestClient(strata.openai.app(model), base_url="http://localhost") as client:

        def refusal(route, key, part, **fields):
            response = client.post(route, json={key: [{"role": "user", "content": [part]}], **fields})
            assert response.status_code == 400, response.text
            return json.dumps(response.json())

        for name in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), "http://strata.invalid/a.png"):
            for route in ("/v1/chat/completions", "/tokenize"):
                assert "data URL" in refusal(route, "messages", {"type": "image", "image": name})
                assert "data URL" in refusal(
                    route, "messages", {"type": "image_url", "image_url": {"url": name}}
                )
            assert "data URL" in refusal("/v1/responses", "input", {"type": "input_image", "image_url": name})
            source = {"type": "url", "url": name}
            assert "base64" in refusal(
                "/v1/messages", "messages", {"type": "image", "source": source}, max_tokens=1
            )
        part = {"type": "image_url", "image_url": {"url": damaged}}
        assert "truncated" in refusal("/v1/chat/completions", "messages", part, stream=True)
    assert not encoded
