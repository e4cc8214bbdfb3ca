import pytest
from talking import Talker, calls_in, markers_of, template


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """Makes each model once. By default one has the format's own template and markers."""
    made = {}

    def make(name="hermes", source=None, special=False, **options):
        source = template(calls_in(name)) if source is None else source
        options = {"source": source, "markers": markers_of(name), "special": special} | options
        if (key := repr(options)) not in made:
            made[key] = Talker(tmp_path_factory.mktemp("talker"), **options)
        return made[key]

    yield make
    for model in made.values():
        model.llm.close()
