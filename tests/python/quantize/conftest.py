import pytest

import tiny
from converting import SMALLEST


@pytest.fixture(scope="session")
def smallest(tmp_path_factory):
    """A source that converts in a moment."""
    folder = tmp_path_factory.mktemp("smallest")
    tiny.save_model(folder, "Llama", **SMALLEST)
    tiny.save_byte_level_tokenizer(folder)
    return folder
