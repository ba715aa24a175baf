"""`embed` and `rerank` against sentence-transformers, and over OpenAI's and Cohere's protocols."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from data.retrieval import texts
from data.retrieval.texts import DOCUMENTS, LONG, QUERY
from helpers.hub import from_hub
from helpers.rewrite import Rewrite, Tensor
from numpy.testing import assert_allclose, assert_array_equal

import strata
from strata.quant import convert

with np.load(texts.HERE / "reference.npz") as stored:
    REFERENCE = dict(stored)
MINILM = texts.EMBEDDERS[0]


@pytest.fixture(scope="module")
def opened():
    models = []

    @cache
    def open_model(name):
        models.append(strata.Model(from_hub(name), threads=1))
        return models[-1]

    yield open_model
    for model in models:
        model.close()


@pytest.fixture
def embedder(opened):
    return opened(MINILM)


@pytest.fixture
def reranker(opened):
    return opened(texts.RERANKER)


def odds(scores):
    return np.log(scores) - np.log1p(-scores)


@pytest.mark.parametrize("name", texts.EMBEDDERS)
def test_embeddings_equal_those_of_sentence_transformers(opened, name, slow):
    if name != MINILM and not slow:
        pytest.skip("runs with --slow")
    found = opened(name).embed([*DOCUMENTS, LONG], truncate=True)
    assert found.dtype == np.float32
    assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)
    cosines = (found * REFERENCE[name]).sum(1)
    print(f"{name}: the least cosine is {cosines.min():.5f}")
    assert cosines.min() > 0.999


def test_a_cross_encoder_ranks_as_sentence_transformers_does(reranker):
    found = reranker.rerank(QUERY, [*DOCUMENTS, LONG], truncate=True)
    expected = REFERENCE[texts.RERANKER]
    print(f"the log-odds differ by up to {np.abs(odds(found) - odds(expected)).max():.3f}")
    assert_array_equal(np.argsort(found), np.argsort(expected))
    assert_allclose(odds(found), odds(expected), atol=0.15)
    cut = reranker.rerank(LONG, [LONG, DOCUMENTS[1]], truncate=True)
    assert_allclose(odds(cut), odds(REFERENCE["long query"]), atol=0.15)


@pytest.mark.parametrize("device", ["cpu", "numpy"])
def test_qwen3_embeds_as_sentence_transformers_does(tmp_path, device):
    path = convert(texts.save_qwen3(tmp_path / "e", embeds=True), tmp_path / "e.gguf", format="F32")
    with strata.Model(path, device=device, threads=1) as model:
        count = len(DOCUMENTS) + (device == "cpu")  # the long one takes two steps
        found = model.embed([*DOCUMENTS, LONG][:count], truncate=True)
    assert (found * REFERENCE["qwen3 embedding"][:count]).sum(1).min() > 0.9999


def test_qwen3_ranks_as_its_model_card_does(tmp_path):
    folder = texts.save_qwen3(tmp_path / "Qwen3-Reranker-tiny", embeds=False)
    with strata.Model(convert(folder, tmp_path / "r.gguf", format="F32"), threads=1) as model:
        assert_allclose(odds(model.rerank(QUERY, DOCUMENTS)), odds(REFERENCE["qwen3 reranker"]), atol=0.03)
        assert model.rerank(LONG, [LONG], truncate=True).shape == (1,)


def test_a_model_that_pools_its_first_token_gives_the_row_that_a_pooler_reads(reranker, tmp_path):
    file = Rewrite(from_hub(texts.RERANKER), tmp_path)
    head = {name: file.tensors.pop(name).floats() for name in list(file.tensors) if name.startswith("cls")}
    file.keys |= {"bert.pooling_type": 2, "bert.pooling_normalize": False}
    # An empty document is one [SEP] of the second segment, so a single text can stand for the pair.
    text = reranker.tokenize(QUERY)
    positions, segments = (file.tensors[name].floats() for name in ("position_embd", "token_types"))
    positions[len(text) + 2] += segments[1] - segments[0]
    file.tensors["position_embd"] = Tensor("F32", positions.view(np.uint8))
    table = file.tensors["token_embd"].data
    table[reranker.tokenize("zebra")] = table[102]  # [SEP]
    with strata.Model(file.write(), threads=1) as model:
        (row,) = model.embed([f"{QUERY} zebra"])
    score = head["cls.output"] @ np.tanh(head["cls"] @ row + head["cls.bias"]) + head["cls.output.bias"]
    assert_allclose(score, odds(reranker.rerank(QUERY, [""])), atol=0.05)


def test_a_text_gives_the_same_bits_in_any_company(embedder):
    together = embedder.embed(DOCUMENTS * 8)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda text: embedder.embed([text])[0], DOCUMENTS))
    if set(embedder.plan.ops) == {"cpu"}:
        assert_array_equal(together, np.tile(alone, (8, 1)))
    assert_allclose(together, np.tile(alone, (8, 1)), atol=1e-2)


def test_the_async_twins_give_the_same(embedder, reranker):
    async def both():
        return await asyncio.gather(embedder.async_embed(DOCUMENTS), reranker.async_rerank(QUERY, DOCUMENTS))

    embeddings, scores = asyncio.run(both())
    assert_array_equal(embeddings, embedder.embed(DOCUMENTS))
    assert_array_equal(scores, reranker.rerank(QUERY, DOCUMENTS))


def test_a_text_that_is_too_long_is_named(embedder, reranker):
    assert embedder.context == 256
    embedder.embed(["word " * 254])
    with pytest.raises(strata.ContextOverflowError, match=r"texts\[1\] needs 257 tokens .* 256.*truncate"):
        embedder.embed(["short", "word " * 255])
    with pytest.raises(strata.ContextOverflowError, match=r"the query with documents\[0\] needs"):
        reranker.rerank(QUERY, [LONG])
    with pytest.raises(strata.ContextOverflowError, match="at least") as caught:
        embedder.embed(["word " * 5_000_000])
    assert caught.value.needed < 50_000


def test_the_context_may_grow_up_to_the_table_of_positions():
    with strata.Model(from_hub(MINILM), context=512, threads=1) as model:
        assert model.embed(["word " * 510]).shape == (1, 384)
    with pytest.raises(ValueError, match="at most 512"):
        strata.Model(from_hub(MINILM), context=513)


def test_a_spelled_out_marker_is_text(embedder):
    assert embedder.detokenize(embedder.tokenize("Unaffable [SEP]")) == "unaffable [ sep ]"
    assert_array_equal(embedder.embed(["a [SEP]"]), embedder.embed(["a [ sep ]"]))


def test_each_kind_of_model_says_what_it_is_for(embedder, reranker, mini_path):
    with pytest.raises(ValueError, match="model for embeddings: use embed"):
        embedder.chat("Hi")
    with pytest.raises(ValueError, match="reranker: use rerank"):
        reranker.session()
    with pytest.raises(ValueError, match="gives no embeddings"):
        reranker.embed(["a"])
    with pytest.raises(ValueError, match="not a reranker"):
        embedder.rerank("a", ["b"])
    with (
        strata.Model(mini_path, context=64, threads=1) as model,
        pytest.raises(ValueError, match="writes text"),
    ):
        model.embed(["a"])


def test_wrong_arguments(embedder):
    assert embedder.embed([]).shape == (0, 384)
    with pytest.raises(TypeError, match="list of strings, not one str"):
        embedder.embed("one text")
    with pytest.raises(TypeError, match=r"texts\[1\] should be a str"):
        embedder.embed(["a", None])
    with pytest.raises(ValueError, match="lone surrogate"):
        embedder.embed(["\ud800"])


def test_a_timeout_and_closing_end_a_request():
    many = ["word " * 250] * 400
    with strata.Model(from_hub(MINILM), threads=1) as model, ThreadPoolExecutor(1) as pool:
        with pytest.raises(TimeoutError):
            asyncio.run(model.async_embed(many, timeout=0.01))
        running = pool.submit(model.embed, many)
        while not model.stats.running:
            time.sleep(0.001)
        assert model.embed(["a short request passes a long one"]).shape == (1, 384)
        assert model.stats.failed_requests == 1
        model.close()
        with pytest.raises(strata.ClosedError):
            running.result()
        with pytest.raises(strata.ClosedError):
            model.embed(["a"])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pooling by"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense", "path": "3"}], "module Dense"),
    ],
)
def test_a_checkpoint_that_would_give_other_embeddings_is_refused(tmp_path, name, change, message):
    folder = texts.save_qwen3(tmp_path / "e", embeds=True)
    settings = json.loads((folder / name).read_text())
    (folder / name).write_text(
        json.dumps(settings | change if isinstance(change, dict) else settings + change)
    )
    with pytest.raises(strata.ModelFileError, match=message):
        convert(folder, tmp_path / "e.gguf")


def test_the_openai_client_gets_embeddings(embedder):
    openai = pytest.importorskip("openai")
    client = strata.openai.client(embedder)
    create = client.embeddings.create
    expected = embedder.embed(DOCUMENTS[:3])
    for format in (openai.omit, "float"):
        reply = create(model="any", input=DOCUMENTS[:3], encoding_format=format)
        assert_array_equal(np.float32([each.embedding for each in reply.data]), expected)
    assert reply.usage.prompt_tokens == sum(len(embedder.tokenize(text)) + 2 for text in DOCUMENTS[:3])
    short = np.array(create(model="any", input=DOCUMENTS[0], dimensions=64).data[0].embedding)
    assert_allclose(short, expected[0, :64] / np.linalg.norm(expected[0, :64]), atol=1e-3)
    assert create(model="any", input=LONG, extra_body={"truncate": True}).usage.prompt_tokens == 256
    for wrong, message in (
        (LONG, "needs 816 tokens"),
        ([[1, 2]], "should be text"),
        ([], "1 to 2048"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            create(model="any", input=wrong)
    with pytest.raises(openai.BadRequestError, match="use embed"):
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])


def test_the_server_reranks(reranker):
    testclient = pytest.importorskip("starlette.testclient")
    scores = reranker.rerank(QUERY, DOCUMENTS)
    with testclient.TestClient(strata.openai.app(reranker), base_url="http://localhost") as client:
        request = {"query": QUERY, "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], "top_n": 3}
        results = client.post("/v1/rerank", json=request | {"return_documents": True}).json()["results"]
        assert client.post("/v1/rerank", json=request | {"documents": [1]}).status_code == 400
        assert client.post("/v1/embeddings", json={"input": "a"}).status_code == 400
        assert client.get("/v1/models").json()["data"][0]["id"] == reranker.name
        assert client.get("/metrics").status_code == 200
    assert results == [
        {"index": i, "relevance_score": float(scores[i]), "document": {"text": DOCUMENTS[i]}}
        for i in np.argsort(-scores)[:3]
    ]
