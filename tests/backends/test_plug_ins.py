"""Finding plug-ins by name, living with broken ones, and the two example packages."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import ROOT, kl
from helpers.native import build_backend, run, tool
from helpers.systems import WINDOWS

import strata
from strata._cli import main
from strata.backends import Backend, NativeBackend, register

EXAMPLES = ROOT / "examples"
TEXT = kl.texts("mini")["small"]


class Norms(Backend):
    def __init__(self, *arguments):
        self.arguments = arguments

    def prepare(self, op):
        return (lambda step: step.run_on_cpu()) if op.kind == "norm" else None


@pytest.fixture
def named():
    yield lambda backend: register("theirs", backend)
    register("theirs", None)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package with one backend on the path, of this process and of its children."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))

    def install(name, code, module=None):
        module = module or f"plug_{name}"
        (tmp_path / f"{module}.py").write_text(code)
        (info := tmp_path / f"{module}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[strata.backends]\n{name} = {module}:make\n")
        return info

    yield install
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


SOUND = "from strata.backends import NumpyBackend as make"
BROKEN = {
    "absent": ("import a_vendors_driver", "No module named 'a_vendors_driver'"),
    "exits": ("raise SystemExit('no licence')", "no licence"),
    "empty": ("", "has no attribute 'make'"),
    "number": ("make = lambda: 7", "is of the type int"),
    "lost": ("import strata\nmake = strata.backends.NativeBackend('/no/such.so')", "such.so: no such file"),
}


@pytest.mark.parametrize("backend", [Norms, Norms(), lambda: Norms()], ids=["class", "instance", "function"])
def test_a_registered_backend_is_a_device(named, mini_path, backend):
    named(backend)
    with strata.Model(mini_path, device="theirs") as model:
        assert set(model.plan.ops["theirs"]) == {"norm"}
    named(None)
    with pytest.raises(strata.BackendError, match="no backend for the device 'theirs'"):
        strata.plan(mini_path, device="theirs")


def test_the_text_after_the_name_goes_to_the_backend(named, mini_path):
    made = []
    named(lambda *arguments: made.append(Norms(*arguments)) or made[-1])
    strata.plan(mini_path, device="theirs:GPU:1")
    assert [backend.arguments for backend in made] == [("GPU:1",)]
    named(Norms())
    with pytest.raises(strata.BackendError, match="takes nothing after its name"):
        strata.plan(mini_path, device="theirs:1")


@pytest.mark.parametrize(
    ("name", "backend", "error"),
    [("cuda", Norms, ValueError), ("a:b", Norms, ValueError), ("", Norms, ValueError), ("a", "b", TypeError)],
)
def test_a_wrong_registration_is_refused(name, backend, error):
    with pytest.raises(error):
        register(name, backend)


def test_an_installed_backend_is_a_device_unless_one_is_registered(install, named, mini_path):
    install("theirs", SOUND)
    (install("damaged", SOUND) / "entry_points.txt").write_text("[strata.backends]\nno sign of equality")
    with strata.Model(mini_path, device="theirs") as model:
        assert model.plan.ops["cpu"] == {}
    with pytest.raises(strata.BackendError, match=r"there are .*theirs"):
        strata.plan(mini_path, device="thiers")
    install("theirs", SOUND, "rival")
    with pytest.raises(strata.BackendError, match=r"both .* are installed"):
        strata.plan(mini_path, device="theirs")
    named(Norms)
    strata.plan(mini_path, device="theirs")


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plug_in_fails_only_its_users(install, mini_path, name):
    code, cause = BROKEN[name]
    install(name, code)
    strata.Model(mini_path, device="auto").close()
    assert f"plug_{name}" not in sys.modules
    with pytest.raises(strata.BackendError, match=cause):
        strata.Model(mini_path, device=name)


def test_a_library_without_the_function_is_refused(mini_path, tmp_path):
    (source := tmp_path / "other.c").write_text("int other;")
    with pytest.raises(strata.BackendError, match="does not export strata_backend_open"):
        strata.Model(mini_path, device=NativeBackend(build_backend(source, tmp_path, tmp_path / "other.so")))


NO_CORE_DUMP = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"


def test_doctor_says_why_each_plug_in_fails(install, monkeypatch, capsys):
    install("absent", BROKEN["absent"][0])
    install("crashes", f"import os\n{'' if WINDOWS else NO_CORE_DUMP}\nos.abort()")
    install("cuda", SOUND)
    install(
        "wrong",
        "import strata\nclass make(strata.backends.Backend):\n"
        "    def prepare(self, op): return (lambda step: step.out.fill(1)) if op.kind == 'silu' else None",
    )
    run(sys.executable, "-c", "import strata")
    monkeypatch.setattr("strata._cli.doctor.CHECKS", "op/silu")
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "plug_absent 1.0 installs the backend absent" in out
    assert "absent: FAILED: the backend 'absent' failed to load: ModuleNotFoundError" in out
    assert 'plug_absent.py", line 1' in out
    assert (
        "crashes: FAILED: it ended the process: " + ("exception 0xC0000409" if WINDOWS else "Aborted") in out
    )
    assert "cuda: FAILED: a plug-in cannot have the name" in out
    assert "\n    op/silu: FAILED, error" in out


def test_doctor_checks_each_gpu_and_says_why_a_vendor_has_none(monkeypatch, capsys, tmp_path):
    library = build_backend(EXAMPLES / "c-backend" / "toy.c", strata.get_include(), tmp_path / "toy.so")
    (gpu,), _ = strata._devices.discovery.find_devices(NativeBackend(library))
    survey, toy = strata._devices.discovery.survey, ([gpu._replace(label="cuda:0")], [])
    monkeypatch.setattr(
        "strata._cli.doctor.survey", lambda vendor: toy if vendor == "cuda" else survey(vendor)
    )
    monkeypatch.setattr("strata._devices.discovery.is_built", lambda vendor: False)
    monkeypatch.setattr("strata._cli.doctor.CHECKS", "op/project Q4_K*")
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert "cuda:0 (a toy, 1.0 GiB free): all 2 checks agree with NumPy" in out
    assert "hip: no GPU is used: this build has no hip backend" in out


@pytest.fixture
def with_example(tmp_path):
    """Installs one into a new environment, which borrows only what this one has, and runs Python there."""
    if WINDOWS:
        pytest.skip("the examples' packages are built for Linux")
    venv.create(root := tmp_path / "venv")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": root}))
    ours = {str(Path(package.__file__).parents[1]) for package in (strata, sys.modules["_strata_native"])}
    (packages / "borrowed.pth").write_text("\n".join([*ours, *filter(None, sys.path)]))

    def python(*arguments):
        done = subprocess.run(
            [root / "bin" / "python", "-I", *arguments],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def with_example(name):
        source = shutil.copytree(EXAMPLES / name, tmp_path / name)
        python("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", source)
        return python

    return with_example


USE = """
import json, sys, strata
from helpers import kl
name, path, vram = sys.argv[1:]
checks = ["op/project*", "op/experts*", "model/*"]
report = strata.testing.check_backend(name, precision="full", checks=checks)
with strata.Model(path, device=name, kv="f16", context=256, vram=vram or None) as model:
    distance = kl.prompt_kl(model, [kl.texts("mini")["small"]])
    tokens = model.generate("def", max_tokens=8, temperature=0).tokens
declined = [result.name for result in report.results if result.status == "declined"]
print(json.dumps([distance, len(tokens), list(model.plan.ops[name]), declined, str(model.plan)]))
"""


def test_the_pytorch_example(with_example, mini_path):
    if not find_spec("torch"):
        pytest.skip("needs torch")
    distance, tokens, kinds, declined, _ = json.loads(
        with_example("torch-backend")("-c", USE, "torch", mini_path, "")
    )
    assert distance < kl.CPU_LIMITS["mini"]
    assert (tokens, set(kinds)) == (8, {"project", "experts"})
    newer = [f"op/experts, {kind}" for kind in ("scaled and shared", "biased and clamped", "gelu")]
    assert declined == [
        "op/project, grouped",
        "op/project, grouped floats",
        *newer,
        "model/offloaded experts",
    ]


def test_the_c_example(with_example, mini_path):
    tool("cc")
    python = with_example("c-backend")
    distance, tokens, kinds, declined, plan = json.loads(python("-c", USE, "toy:0", mini_path, "64MiB"))
    assert distance < kl.CPU_LIMITS["mini"]
    assert (tokens, set(kinds)) == (8, {"project", "experts"})
    assert "model/offloaded experts" not in declined
    assert "toy:0 is a toy" in plan
