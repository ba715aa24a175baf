"""Every example in the README and the docs runs, with a small model in place of those that it names."""

import re
import shlex
import tomllib

import pytest
from helpers import ROOT
from helpers.docs import blocks, is_for_a_gpu, run_python

from strata._cli import main, serve

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python(page, docs_folder):
    """test_batch_ray.py, which has a cluster, runs the example that needs one."""
    pytest.importorskip("openai")
    run_python(page)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_shell(page, docs_folder, monkeypatch):
    """strata's commands run. .ci runs pip and pytest, so of the others only what they name is checked."""
    if "strata serve" in page.read_text():
        pytest.importorskip("starlette"), pytest.importorskip("uvicorn")
    monkeypatch.setattr(serve, "run", lambda model, *_: model.chat("Hi", max_tokens=1))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for example in blocks(page, "sh"):
        for command in re.split(r"\n|&&", example.replace("\\\n", "")):
            words = shlex.split(command, comments=True)
            if words[:1] == ["strata"] and not is_for_a_gpu(command):
                # A batch job ends with 3 if an answer was cut off.
                assert main(words[1:]) in ((0, 3) if words[1] == "batch" else (0,)), command
            for named in re.findall(r"\.\[([\w,]+)\]", command):
                assert set(named.split(",")) <= extras.keys(), command
            for script in re.findall(r"(?:benchmarks|tests|examples|\.ci)/[\w./-]+", command):
                assert (ROOT / script).exists(), command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
