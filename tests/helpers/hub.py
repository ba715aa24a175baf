"""Published models, for the tests that can do without them where the hub cannot be reached."""

import pytest

import strata
from strata._loading.lookup import resolve


def from_hub(name):
    try:
        return resolve(name)
    except strata.ModelFileError as error:
        pytest.skip(f"needs {name} from the hub: {error}")
