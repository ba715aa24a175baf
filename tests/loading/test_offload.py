"""A Model whose experts do not all fit, on one device and on two: the fake device, and any GPU."""

import re
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import kl
from helpers.fake_device import EXPERT_BYTES, DeviceError, FakeDevice, holding
from helpers.systems import linux_only
from numpy.testing import assert_array_equal

import strata
from strata._binding.engine import Device
from strata._binding.native import ffi
from strata._devices.footprint import MemoryEstimator
from strata._devices.offload_test import try_offload
from strata._gguf import open_pack
from strata.architectures import _describe

TEXT = kl.texts("mini")["medium"].first(330)
IDS = TEXT.ids.tolist()
LIMIT = kl.CPU_LIMITS["mini"]


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Makes a device."""
    made = []

    def make(resident=1, **limits):
        if request.param == "gpu":
            return replace(holding(request.getfixturevalue("gpu").device, resident), **limits)
        made.append(FakeDevice())
        return replace(holding(Device(made[-1]), resident), **limits)

    yield make
    assert [each.violations for each in made] == [[]] * len(made)


@pytest.fixture
def open_model(mini_path):
    return lambda device, **options: strata.Model(
        mini_path, device=device, **{"context": 1024, "kv": "f16", "mtp": None, "threads": 2} | options
    )


def mean_kl(model):
    """Over long chunks (copied in bulk), short ones (split with the CPU), a few rows, and decode rows."""
    engine, ends = model._runtime.engine, [260, 280, 295, 300]

    def feed(_):
        sequence = engine.sequence()
        engine.step([kl.Work(sequence, TEXT.ids[:200])])
        logits = [kl.feed(engine, sequence, TEXT.ids[len(sequence) : end]) for end in ends]
        return logits + [kl.feed(engine, sequence, token, decode=True) for token in TEXT.ids[300:, None]]

    return TEXT.kl(np.vstack(model._runtime.call(feed, None)), 200).mean()


@pytest.mark.parametrize("resident", [0, 0.35, 1])
def test_the_kl_limit_holds_whatever_is_resident(device, open_model, resident):
    with open_model(device(resident)) as model:
        assert mean_kl(model) < LIMIT
        stats = model.stats
    assert stats.resident_experts <= round(resident * 80)
    assert stats.routes == len(IDS) * 4 * 4
    assert (stats.hit_rate > 0, stats.hit_rate < 1) == (resident > 0, resident < 1)
    assert (stats.cpu_routes > 0, stats.cpu_expert_seconds > 0) == (resident < 1,) * 2
    assert min(stats.prompt_seconds, stats.decode_seconds, stats.bytes_to_device) > 0


def test_kv_past_its_limit_lies_in_ram(device, open_model):
    with open_model(device(0.35, page_limit=300_000)) as model:
        assert model._runtime.engine.page_bytes > 100_000
        assert mean_kl(model) < LIMIT


@pytest.fixture
def limit_expert_ram(monkeypatch):
    plan_gpus = strata._loading.loader.plan_gpus

    def limit(expert_ram):
        def cramped(*arguments):
            plan, options = plan_gpus(*arguments)
            return plan, options | {"expert_ram": expert_ram}

        monkeypatch.setattr(strata._loading.loader, "plan_gpus", cramped)

    return limit


@pytest.mark.parametrize("experts", [0.5, 8, 60])
def test_too_little_ram_leaves_experts_in_the_file(device, open_model, limit_expert_ram, experts):
    limit_expert_ram(int(experts * EXPERT_BYTES))
    with open_model(device(0.35)) as model:
        assert mean_kl(model) < LIMIT


def pinning_device():
    """It would pin a file, but these tests leave it too little RAM to be asked."""
    fake = FakeDevice()
    fake._export("pin", lambda *_: ffi.NULL)
    fake._export("unpin", lambda *_: None)
    return fake


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@linux_only("it reads /proc")
@pytest.mark.parametrize(("resident", "room", "unpinned"), [(0.35, 60, 0), (0, 40, 64 - 35)])
def test_pinned_copies_of_some_experts_outlast_prompts_that_use_all(
    open_model, limit_expert_ram, resident, room, unpinned
):
    """A cache that dropped the least recently used would read every expert for every prompt."""
    limit_expert_ram(room * EXPERT_BYTES)
    with open_model(holding(Device(fake := pinning_device()), resident), repeatable=True) as model:
        assert "pinned RAM holds copies" in str(model.plan)
        assert mean_kl(model) < LIMIT
        model.logits(IDS, last=1)
        before = bytes_read()
        model.logits(IDS[1:], last=1)
        assert bytes_read() - before < (unpinned + 1) * EXPERT_BYTES
    assert not fake.violations


@linux_only("it reads /proc")
def test_pinned_copies_follow_the_text(open_model, limit_expert_ram):
    """At first they are those of the first layers."""
    limit_expert_ram(48 * EXPERT_BYTES)
    with open_model(holding(Device(fake := pinning_device()), 0), repeatable=True) as model:
        reads = [bytes_read()]
        for length in (40, 41, 42):
            model.logits([IDS[5]] * length, last=1)
            reads.append(bytes_read())
        assert reads[1] - reads[0] > 4 * EXPERT_BYTES
        assert reads[3] - reads[2] < EXPERT_BYTES
    assert not fake.violations


def test_the_cpu_computes_from_pinned_copies(open_model, limit_expert_ram):
    limit_expert_ram(16 * EXPERT_BYTES)
    with open_model(holding(Device(fake := pinning_device()), 0.35)) as model:
        assert mean_kl(model) < LIMIT
        assert model.stats.cpu_routes
    assert not fake.violations


@linux_only("Windows lets nobody write to a model that is open")
def test_a_pinned_copy_that_could_not_be_read_is_not_used(mini_path, tmp_path):
    copy = tmp_path / mini_path.name
    copy.write_bytes(whole := mini_path.read_bytes())
    devices = [holding(Device(pinning_device()), 0)]
    with kl.open_engine(copy, devices=devices, expert_ram=40 * EXPERT_BYTES) as engine:
        with copy.open("r+b") as file:
            file.truncate(open_pack(copy).tensors["blk.2.ffn_up_exps.weight"].offset)
            with pytest.raises(strata.ModelFileError, match="cannot be read"):
                kl.feed(engine, engine.sequence(), TEXT.ids[:3])
            file.write(whole)
        assert TEXT.kl(kl.feed(engine, engine.sequence(), TEXT.ids[:40])).mean() < LIMIT


@linux_only("it reads /proc")
def test_opening_reads_the_experts_that_the_plan_puts_in_ram(mini_path, tmp_path, limit_expert_ram):
    copy = tmp_path / mini_path.name
    copy.write_bytes(mini_path.read_bytes())
    limit_expert_ram(60 * EXPERT_BYTES)  # of 80, so they are not pinned
    with strata.Model(copy, device=holding(Device(FakeDevice()), 0), mtp=None):
        mappings = Path("/proc/self/smaps").read_text().split(str(copy))[1:]
    resident = sum(1024 * int(re.search(r"Rss: +(\d+)", each)[1]) for each in mappings)
    assert resident >= 60 * EXPERT_BYTES


def test_a_cancelled_prefill_leaves_no_trace(device, open_model):
    with open_model(device(0.35), context=8192) as model:
        with pytest.raises(TimeoutError):
            model.generate(IDS[::-1] * 24, max_tokens=1, timeout=0.01)
        assert mean_kl(model) < LIMIT


def test_repeatable_runs_are_the_same_whatever_is_resident_and_drafted(request, device, open_model):
    def run(resident, decoder):
        with open_model(device(resident), mtp="auto", repeatable=True) as model:
            reply = model.generate(IDS[:90], max_tokens=10, seed=1, logprobs=3, decoder=decoder)
            assert model.stats.cpu_routes == 0
            assert (reply.usage.drafted_tokens > 0) == (decoder is not None)
            # NumPy rounds a row differently in company.
            return reply.logprobs if "gpu" in request.node.name else reply.tokens

    assert run(0.35, None) == run(0.35, strata.SpeculativeDecoder("mtp", drafts=3)) == run(0, None)


def test_the_cache_follows_the_text_and_is_remembered(device, open_model, tmp_path):
    def hit_rate(model):
        before = model.stats
        model.generate(IDS[:1], max_tokens=24, logit_bias={IDS[5]: 100}, temperature=0)
        return 1 - (model.stats.missed_routes - before.missed_routes) / (model.stats.routes - before.routes)

    with open_model(device(0.35), cache_dir=tmp_path) as model:
        cold, warm = hit_rate(model), hit_rate(model)
    with open_model(device(0.35), cache_dir=tmp_path) as model:
        remembered = hit_rate(model)
    assert min(warm, remembered) > cold + 0.1


def test_damaged_expert_scores_are_dropped(open_model, tmp_path, caplog):
    for _ in range(2):
        with open_model(holding(Device(FakeDevice()), 0.35), cache_dir=tmp_path) as model:
            model.generate(IDS[:3], max_tokens=1)
        (saved,) = tmp_path.glob("experts/*")
        saved.write_bytes(saved.read_bytes()[:-1])
    assert caplog.text.count("expert scores are dropped") == 1


def test_state_takes_the_experts_room_and_gives_it_back(mini_path):
    with kl.open_engine(mini_path, devices=[Device(roomy := FakeDevice())], max_outputs=8) as engine:
        enough = roomy.used + 8 * engine.page_bytes + 5 * engine.recurrent_bytes
    with kl.open_engine(mini_path, devices=[Device(FakeDevice(enough))], max_outputs=8) as engine:
        held = [engine.sequence()]
        while engine.describe().resident_experts == 80:
            held.append(engine.sequence())
            engine.step([kl.Work(held[-1], TEXT.ids[:3])])
        del held[1:]
        for token in TEXT.ids[:20, None]:
            kl.feed(engine, held[0], token, decode=True)
        assert engine.describe().resident_experts == 80


def test_misses_are_served_while_the_driver_blocks_the_worker(open_model):
    """As when another library frees memory: the driver then holds every caller until the device is idle."""
    fake = FakeDevice()
    with open_model(holding(Device(fake), 0)) as model:
        expected = model.generate(IDS[:4], max_tokens=3, temperature=0).tokens
        fake.hook = lambda event: event == "wait" and fake.wait_until_idle()
        assert model.generate(IDS[:4], max_tokens=3, temperature=0).tokens == expected


class DeafDevice(FakeDevice):
    """It sees only the answers that were there before it asked. It may be opened again."""

    def _note(self, name):
        if name == "post" and self.mailbox.served != self.mailbox.posted:
            self.mailbox.expired = 1

    def _close(self, _):
        pass


def test_a_step_whose_device_stops_waiting_runs_again(open_model):
    deaf, options = DeafDevice(), {"max_tokens": 4, "temperature": 0}
    with open_model(holding(Device(FakeDevice()), 0), mtp="auto") as model:
        expected = model.generate(IDS[:4], decoder=None, **options).tokens
    with open_model(holding(Device(deaf), 0), mtp="auto") as model:
        reply = model.generate(IDS[:4], decoder=strata.SpeculativeDecoder("mtp", drafts=2), **options)
        assert (reply.tokens, reply.usage.drafted_tokens > 0) == (expected, True)
        assert model._runtime.engine.describe().repeated_steps
    assert not deaf.violations


def test_the_first_use_notices_a_device_that_always_stops_waiting():
    """Its results are right, but each step would take a second."""
    assert "does not see the CPU's results" in try_offload(Device(DeafDevice())).problem


@pytest.mark.parametrize("length", [10, 100, 300])
def test_a_prompt_moves_only_the_experts_that_it_uses(device, open_model, length):
    """One token over and over keeps to a few experts, and with `repeatable` the CPU takes none."""
    with open_model(device(0), repeatable=True) as model:
        model.logits([IDS[5]] * length, last=1)
        used = np.count_nonzero(
            model._runtime.call(lambda _: model._runtime.engine.expert_scores(), None) > 0.01
        )
        assert 0 < used < 60
        assert model.stats.bytes_to_device == used * EXPERT_BYTES


def test_a_stream_decodes_between_a_prompt_s_layers(device, mini_path):
    options = {"devices": [device(0.35)], "max_rows": 512, "max_outputs": 64}
    with kl.open_engine(mini_path, **options) as engine:
        assert engine.interleaves
        stream, sampler = engine.sequence(), engine.sampler(max_tokens=1000)
        engine.step([kl.Work(stream, TEXT.ids[:20], sampler)])
        fake, started = options["devices"][0].source, time.perf_counter()

        def dawdle(event):
            """Until the stream's share of the prompt's time is worth another step."""
            if event == "route" and fake.rows > 8:
                time.sleep(9 * (time.perf_counter() - started))
                fake.hook = lambda event: None

        if is_fake := isinstance(fake, FakeDevice):
            fake.hook = dawdle
        prompt = kl.Work(engine.sequence(), TEXT.ids, logits=np.empty((7, engine.vocabulary), np.float32))
        engine.step([kl.Work(stream, sampler=sampler, decode=True, interleaved=True), prompt])
        picked = [token.id for token in sampler.read(0)[0]]
        assert len(picked) >= 2 + is_fake
        assert TEXT.kl(prompt.logits, len(IDS) - 7).mean() < 3 * LIMIT
        again = kl.feed(engine, engine.sequence(), stream.tokens())[19:]
        assert (again.max(1) - again[range(len(picked)), picked]).max() < 0.2


def test_buffers_share_memory_by_their_lifetimes(mini_path):
    program = _describe(open_pack(mini_path), "f16")[1]
    sharing, plain = FakeDevice(), FakeDevice()
    plain.struct.measure = ffi.NULL
    rows = [MemoryEstimator(program, Device(each)).measure().row for each in (sharing, plain)]
    assert rows[0] < 0.5 * rows[1]
    with kl.open_engine(mini_path, devices=[Device(plain)]) as engine:
        assert TEXT.kl(kl.feed(engine, engine.sequence(), TEXT.ids[:40])).mean() < LIMIT


def test_steps_shrink_when_another_program_takes_the_memory(open_model):
    fake = FakeDevice()
    with open_model(holding(Device(fake), 0), context=2048) as model:
        expected = model.logits(IDS * 3, last=1)
    fake = FakeDevice()
    with open_model(holding(Device(fake), 0), context=2048) as model:
        fake.capacity = fake.used + 700 * model._runtime.engine._step_room.row + 40 * EXPERT_BYTES
        assert kl.mean_kl(expected, model.logits(IDS * 3, last=1)) < LIMIT


@pytest.mark.parametrize("after", [0, 2, 4])
def test_a_failed_copy_of_an_expert_fails_one_request(open_model, after):
    fake_device = FakeDevice()
    with open_model(holding(Device(fake_device), 0.35)) as model:
        copies = iter(range(10**9))

        def fail(event):
            if event == "to device" and next(copies) == after:
                raise DeviceError("the link is down")

        fake_device.hook = fail
        with pytest.raises(strata.BackendError, match="the link is down"):
            model.logits(IDS[:200], last=1)
        assert mean_kl(model) < LIMIT


@linux_only("Windows lets nobody write to a model that is open")
@pytest.mark.parametrize("what", ["blk.2.ffn_up_exps.weight", "per_layer_token_embd.weight"])
def test_a_file_that_can_no_longer_be_read_is_an_error(mini_path, tmp_path, what):
    copy = tmp_path / mini_path.name
    copy.write_bytes(mini_path.read_bytes())
    end = open_pack(copy).tensors[what].offset
    with kl.open_engine(copy, devices=[holding(Device(FakeDevice()), 0)]) as engine:
        with copy.open("r+b") as file:
            file.truncate(end)
        with pytest.raises(strata.ModelFileError, match="cannot be read"):
            kl.feed(engine, engine.sequence(), TEXT.ids[:3])


@pytest.mark.parametrize("resident", [0.2, 1])
def test_two_devices_share_the_layers(device, open_model, resident):
    with open_model([device(resident), device(resident)]) as model:
        first, second = list(model.plan.memory.values())[:2]
        assert 0.5 < first["experts"] / second["experts"] < 2
        assert mean_kl(model) < LIMIT


def test_drafts_forks_and_files_work_on_two_devices(device, open_model, tmp_path):
    options = {"max_tokens": 6, "temperature": 0, "think": False}
    with open_model([device(0.2), device(0.2)], mtp="auto", repeatable=True) as model:
        session = model.session(system="Answer briefly.", **options)
        session.chat("Hello")
        session.save(tmp_path / "saved")
        plain = session.fork().chat("Go on", decoder=None)
        drafted = session.fork().chat("Go on", decoder=strata.SpeculativeDecoder("mtp", drafts=2))
        assert (drafted.tokens, drafted.usage.drafted_tokens > 0) == (plain.tokens, True)
    with open_model(device(), mtp="auto") as model:
        loaded = model.load_session(tmp_path / "saved").chat("Go on")
        assert (loaded.tokens, loaded.usage.cached_tokens > 10) == (plain.tokens, True)


def test_two_devices_work_on_different_slices_at_once(mini_path):
    cut = MemoryEstimator(_describe(open_pack(mini_path), "f16")[1]).cut(0.5)
    pair, met = (FakeDevice(), FakeDevice()), threading.Barrier(2, timeout=30)
    devices = [holding(Device(pair[0]), 0.2), holding(Device(pair[1], first_op=cut), 0.2)]
    with kl.open_engine(mini_path, devices=devices, slice_rows=100) as engine:
        # The first cannot begin its second slice unless the second device is in the first slice.
        pair[0].hook = lambda event: event == "embed" and pair[0].counts[event] == 2 and met.wait()
        pair[1].hook = lambda event: event == "experts" and pair[1].counts[event] == 1 and met.wait()
        sequence = engine.sequence()
        engine.step([work := kl.rows_of(engine, sequence, TEXT.ids, snapshot_rows=[150])])
        assert TEXT.kl(work.logits).mean() < LIMIT
        assert TEXT.kl(kl.feed(engine, work.snapshots[0], TEXT.ids[150:200]), 150).mean() < LIMIT
        assert pair[0].counts["embed"] >= 4
    assert pair[0].violations == pair[1].violations == []


def test_a_step_of_many_slices_needs_few_blocks_of_recurrent_state(mini_path):
    with kl.open_engine(mini_path, max_rows=1 << 17, slice_rows=10, max_outputs=8) as engine:
        limit = engine.bytes_for(120) + 2 * engine.recurrent_bytes
    with kl.open_engine(mini_path, slice_rows=10, state_limit=limit) as engine:
        engine.step([work := kl.rows_of(engine, engine.sequence(), TEXT.ids[:120], snapshot_rows=[30])])
        assert TEXT.kl(work.logits).mean() < LIMIT
        work.sequence = None
        assert TEXT.kl(kl.feed(engine, work.snapshots[0], TEXT.ids[30:40]), 30).mean() < LIMIT


def test_an_idle_model_leaves_its_device_alone(open_model):
    fake_device = FakeDevice()
    with open_model(holding(Device(fake_device), 0.35)) as model:
        model.generate(IDS[:20], max_tokens=8)
        model._runtime.call(lambda _: None, None)
        before = fake_device.counts.copy()
        time.sleep(0.3)
        assert_array_equal(
            [fake_device.counts[call] - before[call] for call in ("launch", "wait", "copy")], 0
        )
