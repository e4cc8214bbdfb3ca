import pytest

import scripted
from serving import Server


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("models") / "scripted")


@pytest.fixture(scope="session")
def server(scripted_folder):
    """The scripted model, with no configuration."""
    with Server(scripted_folder) as started:
        yield started


@pytest.fixture(scope="session")
def austen_server(fixtures):
    """The Llama fixture, which writes English."""
    with Server(fixtures / "llama", "--context", 1024, "--cache-tokens", 4096) as started:
        yield started


@pytest.fixture(scope="session")
def seeing_server(fixtures):
    """The Qwen3.5 fixture: a hybrid with a tower, and an MTP layer that drafts."""
    with Server(fixtures / "qwen3_5", "--context", 4096) as started:
        yield started


@pytest.fixture(scope="session")
def hub_server(hub_folder):
    with Server(hub_folder, "--context", 2048, "--threads", 2) as started:
        yield started


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
