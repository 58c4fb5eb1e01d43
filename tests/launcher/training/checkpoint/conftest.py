import pytest

from support.reference import Meaning
from support.tiny import make_rows, save_model, save_rows


@pytest.fixture(scope="session")
def meaning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    # The embedding is large enough for the 8-bit optimizer to quantise its state.
    model = save_model(folder / "model", vocab_size=160)
    return Meaning(model, save_rows(folder / "rows.jsonl", make_rows(10)), steps=6, global_batch=4)
