"""The server, over loopback."""

import http.client
import itertools
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from helpers.scripted import wait_until
from helpers.serving import CHAT, serving
from helpers.systems import WINDOWS, link_or_copy

import strata
from strata._cli import main
from strata.testing import scripted_model

openai = pytest.importorskip("openai")
starlette = pytest.importorskip("starlette.applications")
uvicorn = pytest.importorskip("uvicorn")

HI = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30))


def ask(port, method, path, body=None, **headers):
    with connect(port) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def client_for(url, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)


def test_a_stream_on_the_wire():
    with scripted_model(["ok", "ok"]) as model, serving(strata.openai.app(model)) as port:
        status, body = ask(port, "POST", CHAT, json.dumps(HI | {"stream": True}))
        _, named = ask(port, "POST", "/v1/responses", json.dumps({"input": "Hi", "stream": True}))
    *events, done, rest = body.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    assert deltas == [{"role": "assistant", "content": ""}, {"content": "o"}, {"content": "k"}, {}]
    assert named.startswith("event: response.created\ndata: {")


def test_the_key_guards_all_but_health():
    with scripted_model(["Hello"]) as model, serving(strata.openai.app(model, api_key="sesame")) as port:
        assert ask(port, "GET", "/health") == (200, '{"status": "ok"}')
        assert ask(port, "GET", "/v1/status")[0] == 401
        for wrong in ("Bearer sesam", "Bearer sésame", "Basic sesame", "sesame"):
            assert ask(port, "POST", CHAT, json.dumps(HI), Authorization=wrong)[0] == 401
        with client_for(f"http://127.0.0.1:{port}/v1", "sesame") as client:
            assert client.chat.completions.create(**HI).choices[0].message.content == "Hello"
        status, text = ask(port, "POST", "/v1/messages", json.dumps(HI), **{"x-api-key": "sesam"})
        assert (status, json.loads(text)["error"]["type"]) == (401, "authentication_error")
        assert ask(port, "GET", "/metrics")[0] == 401
        assert ask(port, "GET", "/metrics", **{"x-api-key": "sesame"})[0] == 200
        with pytest.raises(ValueError, match="empty"):
            strata.openai.app(model, api_key="")


def test_bad_http_requests_get_errors_in_the_protocols_shape():
    with scripted_model([]) as model, serving(strata.openai.app(model, max_body=5000)) as port:
        for method, path, body, expected in [
            ("POST", CHAT, b" " * 5001, 413),
            ("POST", CHAT, iter([b" " * 3000] * 2), 413),
            ("POST", CHAT, b"{", 400),
            ("POST", CHAT, b"\xff\xfe\xfd", 400),
            ("POST", CHAT, b"[]", 400),
            ("POST", CHAT, b"[" * 5000, 400),
            ("GET", CHAT, None, 404),
            ("DELETE", "/v1/models/scripted", None, 404),
            ("GET", "/", None, 404),
        ]:
            status, text = ask(port, method, path, body)
            assert status == expected
            assert json.loads(text)["error"].keys() == {"message", "type", "param", "code"}
        model.close()
        assert ask(port, "GET", "/health")[0] == 503


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_cancels_its_request(stream, caplog):
    with scripted_model(["la" * 400_000]) as model, serving(strata.openai.app(model)) as port:
        with connect(port) as connection:
            connection.request("POST", CHAT, json.dumps(HI | {"stream": stream}))
            wait_until(lambda: model.requests and model.stats.running)
        wait_until(lambda: not model.stats.running)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        (CHAT, HI, b": working\n"),
        ("/v1/messages", HI, b"event: ping\n"),
        ("/v1/responses", {"input": "Hi"}, b"event: response.in_progress\n"),
    ],
)
@pytest.mark.parametrize("silence", [0.01, 0], ids=["in time", "overdue"])
def test_a_stream_that_waits_is_not_silent(path, body, sign, silence, monkeypatch):
    monkeypatch.setattr("strata._serving.server._LONGEST_SILENCE", silence)
    release = threading.Event()

    def stalling():
        release.wait(30)
        yield "Hello"

    with (
        scripted_model(stalling()) as model,
        serving(strata.openai.app(model)) as port,
        connect(port) as link,
    ):
        link.request("POST", path, json.dumps(body | {"stream": True}))
        response = link.getresponse()
        assert len(list(itertools.islice(filter(sign.__eq__, response), 3))) == 3
        release.set()
        assert b'"H"' in response.read()


def test_a_stream_is_not_silent_while_its_prompt_is_scored(mini_path, monkeypatch):
    monkeypatch.setattr("strata._serving.server._LONGEST_SILENCE", 0.01)
    body = {"prompt": list(range(300, 500)), "echo": True, "logprobs": 1, "max_tokens": 1, "stream": True}
    release = threading.Event()
    with strata.Model(mini_path) as model, serving(strata.openai.app(model)) as port, connect(port) as link:
        model._runtime.scheduler.call(lambda _: release.wait(30))
        assert ask(port, "POST", "/v1/completions", json.dumps(body | {"prompt": [1, 10**6]}))[0] == 400
        link.request("POST", "/v1/completions", json.dumps(body))
        response = link.getresponse()
        assert list(itertools.islice(response, 4)) == [b": working\n", b"\n"] * 2
        release.set()
        first = next(line for line in response if line.startswith(b"data:"))
        assert len(json.loads(first[5:])["choices"][0]["logprobs"]["tokens"]) == 200
        assert b"[DONE]" in response.read()
        assert model.stats.prompt_tokens - model.stats.cached_tokens <= 201


def test_requests_are_logged_and_counted_without_their_text(caplog):
    from prometheus_client.parser import text_string_to_metric_families

    caplog.set_level("INFO", "strata.server")
    with scripted_model(["Hello"]) as model, serving(strata.openai.app(model)) as port:
        ask(port, "POST", CHAT + "?key=private", json.dumps(HI | {"stream": True}))
        ask(port, "POST", CHAT, json.dumps(HI | {"temperature": "private"}))
        ask(port, "GET", "/a%0Dforged")
        wait_until(lambda: len(caplog.messages) == 3)
        families = text_string_to_metric_families(ask(port, "GET", "/metrics")[1])
    values = {
        (each.name, *each.labels.values()): each.value for family in families for each in family.samples
    }
    assert values["strata_generated_tokens_total",] == 6
    assert values["strata_running",] == 0
    assert values["strata_first_token_seconds_count",] == 1
    for labels in [(CHAT, "200"), (CHAT, "400"), ("other", "404")]:
        assert values["strata_http_requests_total", *labels] == 1
    assert re.fullmatch(
        rf"127.0.0.1 POST {CHAT} 200 \S+ s, prompt \d+ tokens \(0 cached\), reply 6", caplog.messages[0]
    )
    assert not re.search("private|\r", " ".join(caplog.messages))


def test_an_idle_model_is_unloaded_and_comes_back(mini_path, tmp_path):
    def is_loaded():
        return json.loads(ask(port, "GET", "/v1/status")[1])["loaded"]

    path = tmp_path / "model.gguf"
    link_or_copy(path, mini_path)
    body = json.dumps(HI | {"max_tokens": 2})
    options = ["--port", "0", "--threads", "1", "--context", "1k", "--idle-unload", "0.1s", "--no-access-log"]
    with subprocess.Popen(
        [sys.executable, "-m", "strata", "serve", path, *options], stderr=subprocess.PIPE
    ) as process:
        try:
            port = int(re.search(rb":(\d+)/v1", process.stderr.readline())[1])
            wait_until(lambda: not is_loaded())
            assert [ask(port, "GET", each)[0] for each in ("/health", "/v1/models", "/metrics")] == [200] * 3
            assert ask(port, "POST", "/absent", body)[0] == 404
            assert not is_loaded()
            path.unlink()
            assert ask(port, "POST", CHAT, body)[0] == 503
            link_or_copy(path, mini_path)
            with ThreadPoolExecutor() as pool:
                assert list(pool.map(lambda _: ask(port, "POST", CHAT, body)[0], range(3))) == [200] * 3
            wait_until(lambda: not is_loaded())
            status = json.loads(ask(port, "GET", "/v1/status")[1])
            assert (status["max_context"], status["state_bytes"]) == (1024, 0)
        finally:
            process.kill()


PAGE = "https://page.example"


def test_a_keyless_server_answers_programs_and_not_pages():
    with scripted_model([]) as model, serving(strata.openai.app(model)) as port:
        for host in (f"localhost:{port}", f"127.0.0.1:{port}", f"[::1]:{port}", "LOCALHOST."):
            assert ask(port, "GET", "/v1/models", Host=host)[0] == 200
        for headers in [
            {"Origin": PAGE},
            {"Origin": "null"},
            {"Origin": "http://localhost:3000"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Host": "page.example"},
            {"Host": "localhost.page.example"},
            {"Host": "127.0.0.1.page.example"},
            {"Host": "page.example", "Origin": "http://page.example"},
        ]:
            status, text = ask(port, "POST", CHAT, json.dumps(HI), **headers)
            assert status == 403
            assert "--allow-" in json.loads(text)["error"]["message"]
            for path in ("/v1/status", "/metrics"):
                assert ask(port, "GET", path, **headers)[0] == 403
            for path in ("/v1/messages", "/v1/messages/count_tokens", "/tokenize"):
                assert ask(port, "POST", path, json.dumps(HI), **headers)[0] == 403
        assert not model.requests


@pytest.mark.parametrize("key", [None, "sesame"])
def test_an_allowed_origin_gets_cors(key):
    def cors(method, origin, body=None, **headers):
        with connect(port) as connection:
            connection.request(method, CHAT, body, {"Origin": origin, "Host": "llm.example:80"} | headers)
            response = connection.getresponse()
            return response.status, response.getheader("Access-Control-Allow-Origin")

    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    options = {"api_key": key, "allow_origins": [PAGE.upper() + ":443/"], "allow_hosts": ["LLM.example"]}
    with scripted_model(["Hello"]) as model, serving(strata.openai.app(model, **options)) as port:
        assert cors("OPTIONS", PAGE, **preflight) == (200, PAGE)
        assert cors("POST", PAGE, json.dumps(HI | {"stream": True}), Authorization="Bearer sesame") == (
            200,
            PAGE,
        )
        assert cors("POST", PAGE, "{", Authorization="Bearer sesame") == (400, PAGE)
        assert cors("OPTIONS", PAGE + ".other.example", **preflight) == (400, None)
        assert cors("POST", PAGE + ".other.example", json.dumps(HI)) == (401 if key else 403, None)


def test_requests_past_the_limit_get_a_429():
    with (
        scripted_model(["la" * 400_000, "Hello"]) as model,
        serving(strata.openai.app(model, max_requests=1)) as port,
    ):
        with connect(port) as connection:
            connection.request("POST", CHAT, json.dumps(HI))
            wait_until(lambda: model.requests)
            assert ask(port, "POST", CHAT, json.dumps(HI))[0] == 429
            assert ask(port, "GET", "/health")[0] == 200
        wait_until(lambda: ask(port, "POST", CHAT, json.dumps(HI))[0] == 200)


@pytest.mark.parametrize("prefix", ["/llm", ""])
def test_a_mounted_app_works_behind_its_owners_name(prefix):
    with scripted_model([]) as model:
        host = starlette.Starlette()
        host.mount(prefix, strata.openai.app(model))
        with serving(host) as port:
            status = partial(ask, port, "GET", f"{prefix}/v1/status", Host="llm.example")
            assert json.loads(status()[1])["model"] == "scripted"
            assert status(Origin="https://llm.example")[0] == 200
            assert status(Origin=PAGE)[0] == 403


# A shell's background job ignores SIGINT, and so would its children. On Windows, Ctrl-C comes only from a
# console, on a thread of its own: here that raises it when standard input ends.
INTERRUPTIBLE = """
import runpy, signal, sys, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
import strata._cli, uvicorn
if sys.platform == "win32":
    threading.Thread(target=lambda: (sys.stdin.read(), signal.raise_signal(signal.SIGINT))).start()
runpy.run_module("strata", run_name="__main__")
"""


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions
def test_the_command_serves_on_loopback_and_ends_live_requests_when_interrupted(mini_path, tmp_path):
    (tmp_path / "key").write_text("sesame\n")
    options = ["--port", "0", "--threads", "1", "--context", "65536", "--api-key-file", tmp_path / "key"]
    command = [sys.executable, "-c", INTERRUPTIBLE, "serve", mini_path, *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if "serving" in line).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with client_for(url) as stranger, pytest.raises(openai.AuthenticationError):
                stranger.models.list()
            with client_for(url, "sesame") as client:
                stream = client.completions.create(
                    model="any", prompt="x", logit_bias={"90": 100}, stream=True
                )
                assert next(stream).choices[0].text
                process.stdin.close() if WINDOWS else process.send_signal(signal.SIGINT)
                with pytest.raises(openai.APIError, match="closed during the request"):
                    list(stream)
            assert process.wait(30) == 130
            refused, failed = process.stderr.read().splitlines()
            assert refused.startswith("strata: 127.0.0.1 GET /v1/models 401")
            assert failed.startswith("strata: 127.0.0.1 POST /v1/completions 503")
        finally:
            process.kill()


def test_the_command_fails_before_loading_the_model(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "absent.gguf", "--port", str(taken.getsockname()[1])]) == 1
    assert ("10048" if WINDOWS else "already in use") in capsys.readouterr().err
    assert main(["serve", "absent.gguf", "--port", "0", "--allow-origin", "page.example"]) == 1
    assert "http://localhost:3000" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "absent.gguf"]) == 1
    assert "pip install 'strata-llm[serve]'" in capsys.readouterr().err
