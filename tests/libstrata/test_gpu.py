"""A real GPU against transformers and against the CPU backend."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ROOT, kl
from helpers.fake_device import holding
from helpers.kl import mean_kl
from helpers.native import run
from numpy.testing import assert_array_equal

import strata
from strata._binding.engine import Work
from strata.testing import check_backend

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def four_layers(tmp_path_factory):
    """Of Flash-Next's shapes and formats, with its whole vocabulary."""
    stem = tmp_path_factory.mktemp("synthetic") / "four"
    run(sys.executable, ROOT / "benchmarks/synthetic_flash_next.py", stem, "--layers=4", "--ple-rows=1000")
    return stem.with_name("four-00001-of-00002.gguf")


@pytest.mark.parametrize("group", ["op", "state", "model", "invariance", "flash-next"])
def test_the_gpu_conforms(gpu, group):
    report = check_backend(gpu.label, checks=f"{group}/*")
    assert all("ngram" in each.name for each in report.results if each.status == "declined")


@pytest.mark.parametrize(("kv", "allowance"), [("f16", 1), ("int8", 2)])
def test_the_kl_limits_hold_on_the_gpu(mini_path, gpu, kv, allowance):
    texts = list(kl.texts("mini").values())
    with strata.Model(mini_path, device=gpu.label, kv=kv, context=2048) as model:
        prompt = kl.prompt_kl(model, texts)
    with kl.open_engine(mini_path, kv, max_outputs=8, devices=[gpu.device]) as engine:
        decode = kl.decode_kl(engine, texts)
    print(f"{kv} KV: mean KL {prompt:.2e} for prompt rows, {decode:.2e} for decode rows")
    assert max(prompt, decode) < allowance * kl.CPU_LIMITS["mini"]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 3, "top_k": 40}, {"seed": 3, "top_k": 0}])
def test_runs_on_the_gpu_repeat_with_drafts_or_without(mini_path, gpu, sampling):
    def run(decoder):
        with strata.Model(mini_path, device=gpu.label) as model:
            prompt = kl.texts("mini")["medium"].ids[:300]
            return model.generate(prompt, max_tokens=80, logprobs=2, decoder=decoder, **sampling).logprobs

    expected = run(None)
    for drafts in (None, 1, 3, 7):
        assert run(drafts and strata.SpeculativeDecoder("mtp", drafts=drafts)) == expected


def test_a_repeatable_run_on_the_gpu_does_not_depend_on_where_its_prompt_is_cut(mini_path, gpu):
    def run(cut):
        with strata.Model(mini_path, device=gpu.label, repeatable=True) as model:
            prompt = kl.texts("mini")["medium"].ids[:300]
            model.generate(prompt[:cut], max_tokens=1)
            reply = model.generate(prompt, max_tokens=8, temperature=0, logprobs=2)
            assert reply.usage.cached_tokens >= cut - 1
            return reply.logprobs

    assert run(77) == run(150) == run(203)


@pytest.mark.parametrize("file", ["mini_path", "four_layers"])
def test_the_shortlist_changes_no_token_on_the_gpu(request, file, gpu):
    """A bias above zero, however small, makes the sampler read every logit."""
    with strata.Model(request.getfixturevalue(file), device=gpu.label, context=256) as model:
        options = {"max_tokens": 100, "seed": 5, "top_k": 20, "presence_penalty": 1.5, "decoder": None}
        unlisted = model.generate([9], logit_bias={0: 1e-30}, **options)
        assert model.generate([9], **options).tokens == unlisted.tokens


def test_four_synthetic_layers_on_the_gpu_agree_with_the_cpu(gpu, four_layers):
    """Past the 2,051 tokens at which blocks begin to be dropped."""
    ids = np.random.default_rng(0).integers(200_000, size=2600, dtype=np.int32)

    def logits(*devices):
        sizes = {"context": 4096, "max_rows": 4096, "max_outputs": 64}
        with kl.open_engine(four_layers, "int8", devices=devices, **sizes) as e:
            e.step([Work(sequence := e.sequence(), ids[:2300])])
            e.step([Work(sequence, ids[2300:2552], logits=(prompt := np.empty((64, e.vocabulary), "f4")))])
            return prompt, np.vstack(
                [kl.feed(e, sequence, x, decode=True) for x in ids[2552:].reshape(-1, 4)]
            )

    found = logits(gpu.device)
    assert_array_equal(np.vstack(found), np.vstack(logits(gpu.device)))
    distances = [mean_kl(*pair) for pair in zip(logits(), found, strict=True)]
    print(f"mean KL from the CPU: {distances[0]:.2e} for prompt rows, {distances[1]:.2e} for decode rows")
    assert max(distances) < 2 * kl.CPU_LIMITS["mini"]


def test_two_models_and_pytorch_share_the_gpu(mini_path, gpu):
    """PyTorch's calls wait for the whole device, while the Models' kernels wait for their misses."""
    torch = pytest.importorskip("torch")

    def reply():
        with strata.Model(mini_path, device=holding(gpu.device, 0.35), context=512) as model:
            tokens = model.generate([9, 10], max_tokens=200, logit_bias={9: 100}).tokens
            return tokens, model.stats.cpu_routes > 0

    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(reply) for _ in range(4)]
        while not all(each.done() for each in replies):
            torch.ones(512, 512, device="cuda").sum()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            time.sleep(0.001)
    assert [each.result() for each in replies] == [([9] * 200, True)] * 4


def test_too_little_vram_on_the_gpu_is_refused(mini_path, gpu):
    with pytest.raises(strata.OutOfMemoryError, match="Raise `vram`"):
        strata.Model(mini_path, device=gpu.label, vram="1MiB")
