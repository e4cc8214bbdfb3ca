import pytest
from talking import Talker, calls_in, markers_of, template


@pytest.fixture
def talker(tmp_path):
    """Makes models. By default one has the format's own template and markers."""
    made = []

    def make(name="hermes", source=None, **options):
        source = template(calls_in(name)) if source is None else source
        made.append(Talker(tmp_path / str(len(made)), source, **{"markers": markers_of(name)} | options))
        return made[-1]

    yield make
    for model in made:
        model.llm.close()
