import os

# Before NumPy is imported. Its BLAS threads spin while they wait, which makes the tests that use the NumPy
# backend several times slower whenever another test shares the cores.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import threading
from functools import partial
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
from data.convert import tiny
from helpers import DATA, shim
from helpers.docs import prepare_folder
from helpers.hub import from_hub
from helpers.mock_hub import Hub
from helpers.systems import WINDOWS
from huggingface_hub import constants

from strata._binding.engine import machine
from strata._devices.discovery import gpus
from strata.quant import convert


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the long variants of tests, as .ci/slow does")
    parser.addoption("--shims", type=Path, help="a folder of SIMT shims that were built elsewhere")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a GPU; where there is one, every test does")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A Model takes a GPU by itself, so with one `-m gpu` is the whole suite."""
    has_gpu = any(gpus())
    for item in items:
        if has_gpu:
            item.add_marker("gpu")
        elif item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))


@pytest.fixture(scope="session", autouse=True)
def commands_get_the_code_page():
    """On Windows the tests need PYTHONUTF8=1 to read their own files. strata must not need it."""
    if WINDOWS:
        os.environ.pop("PYTHONUTF8", None)


@pytest.fixture(scope="session")
def gpu():
    return next(gpus())


@pytest.fixture(scope="session")
def slow(request):
    return request.config.getoption("--slow")


@pytest.fixture(scope="session")
def build_shim(request, tmp_path_factory):
    if "avx2" not in machine().cpu_builds:
        pytest.skip("the shim is written for x86-64 with AVX2")
    if folder := request.config.getoption("--shims"):
        return partial(shim.library_in, folder)
    if WINDOWS:
        pytest.skip("needs --shims: for Windows, .ci/windows builds them on Linux")
    base = tmp_path_factory.getbasetemp()
    return partial(shim.build, (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shim")


@pytest.fixture(scope="session")
def mini_path():
    return DATA / "flash-next-mini" / "flash-next-mini-Q8_0.gguf"


@pytest.fixture(scope="session")
def smollm_path():
    return from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite_path():
    return from_hub("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """The bytes of a very small model."""
    folder = tiny.save(tmp_path_factory.mktemp("tiny") / "tiny", *tiny.load("llama"))
    return convert(folder, folder / "tiny.gguf").read_bytes()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "strata"


@pytest.fixture
def docs_folder(tmp_path, mini_path, monkeypatch):
    prepare_folder(tmp_path, mini_path, monkeypatch)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories = {}
        server.requests = []
        server.sent = 0
        server.failure = None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
