"""What `import strata` offers, and what it costs."""

import subprocess
import sys

import strata


def test_all_lists_every_public_name():
    imported_on_demand = {"anthropic", "architectures", "batch", "mcp", "openai", "testing"}
    assert {name for name in vars(strata) if not name.startswith("_")} - imported_on_demand == set(
        strata.__all__
    )


def test_every_error_is_a_strata_error():
    errors = [getattr(strata, name) for name in strata.__all__ if name.endswith("Error")]
    assert set(errors) == {strata.StrataError, *strata.StrataError.__subclasses__()}


def test_importing_is_silent_and_loads_nothing_heavy():
    code = "import sys, threading, strata; assert threading.active_count() == 1; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    heavy = "anyio gguf huggingface_hub jinja2 llguidance mcp openai pydantic starlette torch tqdm"
    heavy += " filelock transformers PIL"
    assert set(result.stdout.split()) & set(heavy.split()) == set()
    assert (result.stdout.count("\n"), result.stderr) == (1, "")
