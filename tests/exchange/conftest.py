import pytest

import brainformer_pax
from tests.exchange import llamas


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    """The run folder of a tiny Llama that expects a start token, and its tensors."""
    folder = tmp_path_factory.mktemp("llama")
    weights = llamas.write(folder / "source", "spaces")
    return brainformer_pax.import_model(folder / "source", folder / "run").path, weights
