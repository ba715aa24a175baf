from pathlib import Path

import pytest

import strata
from strata._source import resolve

DATA = Path(__file__).parent / "data"


def from_hub(name):
    try:
        return resolve(name)
    except strata.ModelFileError as error:
        pytest.skip(f"needs {name} from the hub: {error}")


@pytest.fixture(scope="session")
def mini_path():
    return DATA / "flash-next-mini" / "flash-next-mini-Q8_0.gguf"


@pytest.fixture(scope="session")
def smollm_path():
    return from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite_path():
    return from_hub("ibm-granite/granite-3.1-1b-a400m-instruct")
