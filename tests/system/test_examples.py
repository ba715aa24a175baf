import asyncio
import re
import runpy
import socket

import pytest
from data.retrieval import texts
from helpers import ROOT
from helpers.hub import from_hub

import strata

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def granite(granite_path):
    with strata.Model(granite_path, context=2048, threads=1) as model:
        yield model


@pytest.mark.parametrize(
    ("script", "framework"),
    [
        ("pydantic_ai_agent.py", "pydantic_ai"),
        ("langgraph_agent.py", "langgraph"),
        ("openai_agents_agent.py", "agents"),
    ],
)
def test_the_tool_runs_and_the_answer_uses_its_result(script, framework, granite, capsys, monkeypatch):
    pytest.importorskip(framework)
    addresses = []

    def refuse(*arguments, **_):
        addresses.append(arguments)
        raise OSError("an example must not touch the network")

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)

    asyncio.run(runpy.run_path(str(EXAMPLES / script))["main"](granite))

    _, ran, answer = capsys.readouterr().out.partition("[get_temperature: Oslo]\n")
    assert ran
    assert "23" in answer
    assert not addresses


def test_retrieval_finds_the_clause(capsys):
    pytest.importorskip("langchain_core")
    main = runpy.run_path(str(EXAMPLES / "langchain_retrieval.py"))["main"]
    paths = from_hub(texts.EMBEDDERS[0]), from_hub(texts.RERANKER)
    with strata.Model(paths[0], threads=1) as embedder, strata.Model(paths[1], threads=1) as reranker:
        main(embedder, reranker)
    assert "three months' notice" in capsys.readouterr().out


@pytest.mark.usefixtures("granite_path")
def test_the_readme(capsys):
    code = re.search(r"```python\n(.*?)```", (EXAMPLES.parent / "README.md").read_text(), re.DOTALL)[1]
    exec(code, {"__name__": "__main__"})
    *answer, parsed = capsys.readouterr().out.splitlines()
    assert "23" in "".join(answer)
    assert parsed == "Weather(city='Oslo', celsius=23)"
