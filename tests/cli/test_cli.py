"""The `strata` command."""

import io
import json
import logging
import re
import subprocess
import sys

import pytest
from data.convert import tiny
from helpers.systems import WINDOWS

import strata
from strata._cli import main
from strata.testing import scripted_model

BRIEF = ["--threads", 1, "--temperature", 0, "--max-tokens", 8]


@pytest.fixture
def command(capsys, monkeypatch):
    """Gives the exit status, standard output and standard error."""
    monkeypatch.setattr(logging.root, "handlers", [])

    def command(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        return main(list(map(str, arguments))), *capsys.readouterr()

    return command


@pytest.fixture(scope="module")
def model(mini_path):
    with strata.Model(mini_path, threads=1) as model:
        yield model


def test_run_prints_the_answer(command, model, mini_path):
    expected = model.session(system="Be brief.").chat("Hi", temperature=0, max_tokens=8, think=False).text
    arguments = [*BRIEF, "--no-think", "--system", "Be brief."]
    assert command("run", mini_path, "Hi", *arguments) == (0, expected + "\n", "")
    assert command("run", mini_path, "-", *arguments, stdin="Hi") == (0, expected + "\n", "")


def test_run_puts_a_pipe_before_the_prompt(command, mini_path, monkeypatch):
    model = scripted_model(["It prints."])
    monkeypatch.setattr("strata._cli.common.open_model", lambda arguments: model)
    assert command("run", mini_path, "Explain this", stdin="print(1)\n") == (0, "It prints.\n", "")
    assert model.requests[0].messages == [{"role": "user", "content": "print(1)\n\nExplain this"}]


def test_run_keeps_reasoning_off_standard_output(command, model, mini_path):
    reply = model.chat("Hi", temperature=0, max_tokens=8)
    _, out, err = command("run", mini_path, "Hi", *BRIEF)
    assert (out, err.strip()) == (reply.text + "\n", reply.reasoning.strip())


def test_the_module_continues_raw_text(model, mini_path):
    arguments = [sys.executable, "-m", "strata", "run", mini_path, "import", "--raw", *BRIEF]
    result = subprocess.run(list(map(str, arguments)), input="", capture_output=True, text=True, check=True)
    assert result.stdout == model.generate("import", temperature=0, max_tokens=8).text + "\n"


def test_chat_remembers_and_outlives_a_turn_that_is_too_long(command, model, mini_path):
    session = model.session(temperature=0, max_tokens=8, think=False)
    expected = "".join(session.chat(text).text + "\n" for text in ("One", "Two"))
    lines = f"One\n\n{'long ' * 300}\nTwo\n"
    status, out, err = command("chat", mini_path, *BRIEF, "--no-think", "--context", 128, stdin=lines)
    assert (status, out) == (0, expected)
    assert "the context holds 128" in err


def test_chat_saves_clears_and_resumes(command, mini_path, tmp_path):
    file = tmp_path / "talk"
    options = [*BRIEF, "--no-think"]
    lines = (
        f"/help\nOne\n/save {tmp_path}/absent/talk\n/clear\n/claer\n/etc/hosts\n/save {file}\n/exit\nLost\n"
    )
    status, _, err = command("chat", mini_path, *options, "--system", "Be brief.", stdin=lines)
    assert (status, err.count("/save FILE"), err.count("tokens/s]")) == (0, 2, 2)
    assert ("[WinError 3]" if WINDOWS else "No such file") in err
    assert command("chat", mini_path, *options, "--resume", file, stdin=f"Two\n/save {file}\n")[0] == 0
    with strata.Model(mini_path, threads=1) as model:
        said = [each["content"] for each in model.load_session(file).messages if each["role"] != "assistant"]
    assert said == ["Be brief.", "/etc/hosts", "Two"]


def test_the_version_and_a_context_that_is_no_number(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out.startswith("strata")
    with pytest.raises(SystemExit, match="2"):
        command("plan", "model.gguf", "--context", "32kb")
    assert "such as 8192 or 32k" in capsys.readouterr().err


def test_convert_writes_a_model_that_runs(command, tmp_path):
    folder = tiny.save(tmp_path / "llama", *tiny.load("llama"))
    target = tmp_path / "llama.gguf"
    status, out, err = command("convert", folder, target, "--format", "F16")
    assert (status, out) == (0, f"{target}\n")
    assert "convert: 100%" in err
    assert command("run", target, "a", "--raw", *BRIEF)[0] == 0


def test_bench_reports_each_length(command, mini_path):
    arguments = ["--threads", 1, "--prompt", 8, 16, "--decode", 4, "--repeats", 1, "--json"]
    status, out, _ = command("bench", mini_path, *arguments)
    assert (status, list(json.loads(out))) == (0, ["prefill 8", "prefill 16", "decode 4"])
    assert min(json.loads(out).values()) > 0


def test_bench_prints_a_block_that_names_the_machine_and_no_folder(command, mini_path):
    status, out, _ = command("bench", mini_path, "--threads", 1, "--prompt", 8, "--decode", 4, "--repeats", 1)
    lines = out.splitlines()
    assert (status, lines[0], lines[-1]) == (0, "```text", "```")
    assert re.search(rf"Python 3.*of memory.*{mini_path.name}, int8 KV.*budget.*decode 4 ", out, re.DOTALL)
    assert str(mini_path.parent) not in out


def test_bench_draws_long_prompts(command, mini_path, tmp_path):
    arguments = ["--long", 100, 30, "--repeats", 1, "--json", "--plot", tmp_path / "rates.svg"]
    status, out, _ = command("bench", mini_path, *arguments)
    assert (status, list(json.loads(out))) == (
        0,
        ["prefill 100", "decode at 100", "prefill 30", "decode at 30"],
    )
    assert (tmp_path / "rates.svg").read_text().count("tokens/s") == 2


def test_plan_prints_a_table(command, mini_path):
    status, out, _ = command("plan", mini_path, "--device", "cpu", "--ram", "1GiB", "--context", 1000)
    assert (status, out) == (0, f"{strata.plan(mini_path, device='cpu', ram='1GiB', context=1000)}\n")
    assert out.startswith("1,000 tokens of context")
    assert ["budget", "1.0", "GiB", "-"] in [line.split() for line in out.splitlines()]


def test_doctor_checks_every_build(command):
    status, out, _ = command("doctor")
    assert status == 0
    assert out.count("agree with NumPy") == len(re.findall(r"\n(cpu|cuda|hip):\w", out)) > 0


def test_doctor_says_where_a_head_is_or_where_to_get_one(command, mini_path, monkeypatch):
    monkeypatch.setattr("strata._cli.doctor.findings", lambda only: ())
    assert f"its MTP head is in {mini_path}" in command("doctor", mini_path)[1]
    assert 'pass mtp="unsloth/' in command("doctor", mini_path, "--mtp", "none")[1]


def test_mtp_names_a_head(command, mini_path, tmp_path):
    sidecar = mini_path.with_name(f"mtp-{mini_path.name}")
    assert command("run", mini_path, "Hi", "--mtp", sidecar, *BRIEF)[0] == 0
    assert "holds no MTP head" in command("run", mini_path, "Hi", "--mtp", tmp_path)[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "{folder}/absent.gguf", "Hi"], "absent.gguf"),
        (["run", "{model}", "Hi", "--top-p", "2"], "top_p"),
        (["run", "{model}", "Hi", "--raw", "--system", "x"], "--raw"),
        (["run", "{model}", "Hi", "--context", "4"], "context holds 4"),
        (["run", "{model}", "Hi", "--cache-dir", "{model}"], "exists" if WINDOWS else "Not a directory"),
        (["chat", "{model}", "--ram", "lots"], "ram"),
        (["chat", "{model}", "--ram", "8"], '"8GiB"'),
        (["run", "{model}", "Hi", "--top-k", "-1"], "at least 0, not -1: 0 turns it off"),
        (["bench", "{model}", "--repeats", "0"], "at least 1"),
        (["bench", "{model}", "--long", "--context", "512"], "cannot hold 5,600"),
        (["bench", "{model}", "--plot", "{folder}/rates.svg"], "needs --long"),
        (["plan", "{model}", "--device", "cpu", "--ram", "1MiB", "--context", "100000"], "tokens needs"),
        (["convert", "{folder}", "{folder}/out.gguf"], "config.json"),
        (["convert", "{folder}", "{folder}/out.gguf", "--format", "Q9"], "Q9"),
    ],
)
def test_bad_input_gets_one_line_and_status_1(command, mini_path, tmp_path, arguments, cause):
    status, out, err = command(*(part.format(model=mini_path, folder=tmp_path) for part in arguments))
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("strata: ")
    assert cause in err


def test_no_command_shows_the_usage(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command()
    assert "usage: strata" in capsys.readouterr().err
