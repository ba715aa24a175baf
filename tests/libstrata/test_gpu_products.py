"""The GPU backend chooses kernels by format and by the number of rows, and fuses ops. Each path is tried."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from helpers.shim import AS_AMD, AS_HOPPER
from numpy.testing import assert_array_equal

from strata._binding.engine import Device, Engine, Work
from strata._binding.program import Program, Weight
from strata._devices.conformance.cases import TOKENS, Case, Rows, cases
from strata._devices.footprint import MemoryEstimator
from strata._gguf import FORMATS
from strata.quant import quantize

SHORT = ((Rows(0, 40),), (Rows(0, 1, True),), (Rows(0, 7, True), Rows(1, 4, True), Rows(2, 3)))
QUANTIZED = [name for name, format in FORMATS.items() if format.block_weights > 1]


@pytest.fixture(params=["shim as AMD", "shim as NVIDIA", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, build_shim):
    if request.param == "gpu":
        return request.getfixturevalue("gpu").device
    return Device(str(build_shim("RDNA3")), AS_AMD if "AMD" in request.param else AS_HOPPER)


def error_on(device, case):
    return case.error(case.run(devices=[device]), case.expected())


def hyper_connections(m, name="BF16", reads_normed=False, size=1.0):
    """The second also writes what the first has mixed."""
    p, width, rank = m.p, 256, 160
    streams = p.embed(m.floats(TOKENS, 4 * width, spread=size))
    results = []
    for _ in range(2):
        normed = p.norm(streams, m.floats(4 * width, mean=1, spread=0.2), groups=4)
        down = (m.matrix(FORMATS[name], rows, 4 * width) for rows in (rank, 4))
        low, shares = p.project(normed, *down, scale=0.25).split(rank, 4)
        gates = p.project(p.silu(low), m.matrix(FORMATS[name], 4 * width, rank))
        results.append(p.hyper_mix(normed, gates, count=4))
        p.hyper_write(results[-1], shares, into=streams)
    return p.join(results[-1], normed, count=1) if reads_normed else results[-1]


@pytest.mark.parametrize(
    "options",
    [{}, {"name": "IQ4_NL"}, {"reads_normed": True}, {"size": 1e6}],
    ids=["floats", "quantized", "normed streams are read later", "streams beyond a half's range"],
)
def test_hyper_connections_agree_with_numpy(device, options):
    assert error_on(device, Case(partial(hyper_connections, **options), script=SHORT)) < 2e-3


@pytest.mark.parametrize("name", ["Q8_0", "Q4_1", "Q6_K", "Q2_K", "NVFP4"])
def test_every_kind_of_scale_gives_the_same_bits_for_one_row_and_for_many(device, name):
    case = replace(cases()[f"project {name}"], script=[(Rows(0, 1, True),)] * 30)
    together = replace(case, script=[(Rows(0, count, True),) for count in (2, 3, 7, 18)])
    assert_array_equal(together.run(devices=[device]), case.run(devices=[device]))
    assert error_on(device, together) < 1e-3


@pytest.mark.parametrize(("name", "width"), [("Q6_K", 6144), ("Q6_K", 2560), ("Q8_0", 2336)])
def test_long_rows_give_the_same_bits_for_one_row_and_for_many(device, name, width):
    """Their units are dealt to the threads out of order, and added up in more than eight parts."""

    def project(m):
        weights = m.matrix(FORMATS[name], 35, width), m.matrix(FORMATS["BF16"], 3, width)
        return m.p.project(m.input(width), *weights)

    case = Case(project, script=[(Rows(0, 1, True),)] * 26)
    together = replace(case, script=[(Rows(0, count, True),) for count in (2, 5, 19)])
    assert_array_equal(together.run(devices=[device]), case.run(devices=[device]))
    assert error_on(device, together) < 1e-3


@pytest.mark.parametrize("name", QUANTIZED)
def test_rows_that_start_anywhere_in_a_cache_line_give_the_same_bits_for_one_row_and_for_six(device, name):
    width = 2560 + FORMATS[name].block_weights

    def project(m):
        return m.p.project(m.input(width), m.matrix(FORMATS[name], 67, width))

    case = Case(project, script=[(Rows(0, 1, True),)] * 6)
    together = replace(case, script=[(Rows(0, 6, True),)])
    assert_array_equal(together.run(devices=[device]), case.run(devices=[device]))
    assert error_on(device, together) < 1e-3


@pytest.mark.parametrize("name", QUANTIZED)
def test_two_to_four_rows_give_the_bits_of_one_in_every_format(request, device, name):
    """On tensor cores, with spare lanes, a short last block, and where the format allows a short unit."""
    format = FORMATS[name]
    rows = 4307 if request.node.get_closest_marker("gpu") else 67  # at least 16 for every processor
    for width in (format.block_weights, 1280 + format.block_weights, 3584 + format.block_weights):

        def project(m, width=width):
            return m.p.project(m.input(width), m.matrix(format, rows, width))

        case = Case(project, script=[(Rows(0, 1, True),)] * 9)
        together = replace(case, script=[(Rows(0, count, True),) for count in (2, 3, 4)])
        assert_array_equal(together.run(devices=[device]), case.run(devices=[device]), err_msg=str(width))


@pytest.mark.parametrize("name", QUANTIZED)
def test_decode_rows_multiply_routed_matrices_of_every_format(device, name):
    """The widths give a row from 4 to 32 slices, of which some are longer than others."""
    format = FORMATS[name]
    for width in (format.block_weights, 768, 2560 + format.block_weights, 6400):

        def project(m, width=width):
            return m.p.project_heads(m.input(2 * width), m.matrix(format, 21, width, 2))

        assert error_on(device, Case(project, script=[(Rows(0, 2, True),)])) < 1e-3, width


@pytest.mark.parametrize("names", [("IQ3_XXS", "IQ2_S", "IQ4_NL"), ("IQ4_XS", "IQ3_S", "Q2_0")], ids=str)
def test_experts_beside_a_wider_shared_one_give_the_same_bits_for_one_row_and_for_many(device, names):
    width, hidden = 1280, 192

    def experts(m):
        def block(names, count):
            shapes = (hidden, width), (hidden, width), (300, hidden)
            return tuple(m.matrix(FORMATS[n], *shape, count) for n, shape in zip(names, shapes, strict=True))

        x, routes = m.input(width), m.p.route(m.p.embed(m.floats(TOKENS, 5)), used=2)
        shared = m.p.experts(x, block(("Q6_K", "Q4_K", "Q8_0"), 1))
        return m.p.experts(x, block(names, 5), routes=routes, into=shared)

    case = Case(experts, script=[(Rows(0, 1, True),)] * 11)
    together = replace(case, script=[(Rows(0, count, True),) for count in (2, 9)])
    assert_array_equal(together.run(devices=[device]), case.run(devices=[device]))
    assert error_on(device, together) < 0.03


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (600, {"used": 3}),
        (40, {"used": 32, "scale": 2.5}),
        (40, {"used": 33}),
        (12, {"used": 4, "sigmoid": True}),
        (12, {"used": 4, "sigmoid": True, "groups": 4, "groups_used": 2}),
    ],
    ids=str,
)
def test_a_row_that_is_alone_goes_to_the_same_experts_with_the_same_weights(device, count, options):
    """Its first product routes it, where that can. The routes are read again afterwards."""

    def experts(m):
        bias = m.floats(count, spread=0.1) if "sigmoid" in options else None
        x, routes = m.input(96), m.p.route(m.input(count), bias=bias, **options)
        shapes = (32, 96), (32, 96), (routes.width, 32)
        weights = tuple(m.matrix(FORMATS["Q8_0"], *shape, count) for shape in shapes)
        return m.p.join(m.p.experts(x, weights, routes=routes), routes, count=1)

    case = Case(experts, script=[(Rows(0, 1, True),)] * 4)
    together = replace(case, script=[(Rows(0, 4, True),)])
    assert_array_equal(together.run(devices=[device]), case.run(devices=[device]))
    assert error_on(device, case) < 0.03


@pytest.mark.parametrize(
    "case", [cases()["experts, quantized"], Case(hyper_connections)], ids=["experts", "hyper"]
)
def test_a_decode_row_has_the_same_bits_among_very_many(device, case):
    """With 420 routes, those to one expert are not all within sight of each other."""
    few = replace(case, script=[(Rows(0, 7, True),)] * 19 + [(Rows(0, 1, True),)] * 7)
    many = replace(case, script=[(Rows(0, 140, True),)])
    assert_array_equal(many.run(devices=[device]), few.run(devices=[device]))


@pytest.mark.parametrize("name", ["project, mixed formats", "experts, quantized"])
def test_with_whole_sums_a_prompt_row_has_the_same_bits_in_any_step(device, name):
    device = replace(device, options="whole-sums")
    pieces = replace(cases()[name], script=[(Rows(0, count),) for count in (3, 20, 127)])
    whole = replace(cases()[name], script=[(Rows(0, 150),)])
    assert_array_equal(whole.run(devices=[device]), pieces.run(devices=[device]))


@pytest.mark.parametrize("width", [512, 2304])
@pytest.mark.parametrize(("name", "limit"), [("IQ3_S", 1e-6), ("IQ2_S", 2e-4)])
def test_a_decode_row_s_experts_come_near_the_cpu_s_bits(device, name, limit, width):
    """Both round to the same bytes. With two scales to a group, the GPU also rounds their sum (units.h)."""

    def experts(m):
        gate, up = (m.matrix(FORMATS[name], 128, width, 6) for _ in range(2))
        routes = m.p.route(m.p.embed(m.floats(TOKENS, 6)), used=2)
        weights = gate, up, m.matrix(FORMATS["IQ4_NL"], 64, 128, 6)
        return m.p.experts(m.p.embed(m.floats(TOKENS, width)), weights, routes=routes)

    case = Case(experts, script=[(Rows(0, 100, True),)])
    on_cpu, found = case.run(), case.run(devices=[device])
    errors = np.linalg.norm(found - on_cpu, axis=1) / np.linalg.norm(on_cpu, axis=1)
    print(f"median {np.median(errors):.1e}, worst {errors.max():.1e}, {np.mean(found == on_cpu):.0%} equal")
    assert np.median(errors) < limit
    assert errors.max() < case.error(on_cpu, case.expected())


@pytest.mark.parametrize(("name", "width"), [("Q4_1", 160), ("Q6_K", 256)])
def test_a_matrix_that_is_unpacked_beforehand_gives_the_same_bits(device, name, width):
    """A decode row comes before the prompt's."""

    def project(m):
        weights = m.matrix(FORMATS[name], 35, width), m.matrix(FORMATS["Q8_0"], 6, width)
        return m.p.project(m.input(width), *weights)

    device = replace(device, options="whole-sums")
    whole = Case(project, script=[(Rows(1, 1, True), Rows(0, 1030))])
    pieces = replace(whole, script=[(Rows(1, 1, True), Rows(0, 515)), (Rows(0, 515),)])
    assert_array_equal(whole.run(devices=[device]), pieces.run(devices=[device]))


def twice_the_same(vocabulary, width):
    """A head that predicts what the trunk does. As in real models, the output's rows have much in common."""
    rng, p = np.random.default_rng(0), Program(epsilon=1e-6, kv="f16")
    table = Weight.constant(rng.normal(size=(vocabulary, width)))
    rows = rng.normal(size=(vocabulary, width)) * rng.lognormal(size=width) + rng.normal(0, 20, width)
    rows[:, ::32] = 90  # the largest of each block, so rounding leaves these columns constant
    data = quantize(rows.astype(np.float32), "Q8_0").tobytes()
    output = Weight(FORMATS["Q8_0"], 1, vocabulary, width, len(data), data)
    p.project(p.gather(p.embed(table)), output, scale=0.5)
    p.begin_draft_head()
    p.project(p.gather(p.embed(table)), output, scale=0.5)
    return p


def test_drafts_from_a_sketch_of_the_output_matrix_miss_hardly_any_token(device):
    vocabulary, width = 4111, 128
    program = twice_the_same(vocabulary, width)
    sketch = MemoryEstimator(program, device).measure().dense - MemoryEstimator(program).measure().dense
    assert 2 < 8 * sketch / (vocabulary * width) < 2.5  # bits for each weight, and the plan counts them
    with closing(Engine(program, context=64, devices=[device])) as engine:
        sequence = engine.sequence()
        sampler = engine.sampler(max_tokens=25, head=True, draft_count=3, presence_penalty=20)
        engine.step([Work(sequence, np.array([5], np.int32), sampler)])
        engine.decode([sequence], [sampler])
        tokens = sampler.read(0)[0]
        assert sum(token.accepted for token in tokens) >= 0.85 * sum(token.drafted for token in tokens) > 0
        assert max(token.id for token in tokens) > vocabulary / 2

        # A caller that asks for the head's logits gets all of them.
        logits = np.empty((2, 1, vocabulary), np.float32)
        engine.step([Work(sequence, np.array([7], np.int32), logits=logits[0], draft=True)])
        engine.step([Work(sequence, np.array([7], np.int32), logits=logits[1], decode=True)])
        assert_array_equal(*logits)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Q6_K", "IQ4_NL", "BF16"])
def test_a_long_prompt_s_product_agrees_with_numpy_on_the_gpu(gpu, name):
    """Long enough for Hopper to widen the matrix beforehand, and to take tall blocks."""

    def project(m):
        return m.p.project(
            m.input(1280), m.matrix(FORMATS[name], 8300, 1280), m.matrix(FORMATS["F16"], 7, 1280)
        )

    case = Case(project, script=[(Rows(0, 2100),)])
    assert error_on(gpu.device, case) < 2e-3
