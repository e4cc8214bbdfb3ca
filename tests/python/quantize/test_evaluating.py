import json
import xml.etree.ElementTree as ET

import numpy as np
import pytest

import tiny
import trelliq
from converting import IDS, QUICK, SMALLEST
from support import assert_one_error, copy_model, log_softmax, run_cli
from trelliq._quantize import stages


@pytest.fixture(scope="module")
def converted(smallest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted") / "5$bits$"
    flags = ["--rows", QUICK["rows"], "--row-tokens", QUICK["row_tokens"], "--head-bits", 16]
    done = run_cli("convert", smallest, "-o", folder, "--bits", 5, *flags)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "Quantizing: done in" in done.stderr
    return folder


def test_figures_match_their_definitions(smallest, converted, device):
    rows = [IDS[0] * 3, IDS[1][:1], IDS[1]]
    with trelliq.load(smallest, device, context=256) as source, trelliq.load(converted, device, context=256) as model:
        p, q = ([log_softmax(llm.logits(row)) for row in rows] for llm in (source, model))
    result = trelliq.evaluate([converted, smallest], smallest, text=rows, device=device, progress=False)
    score, itself = result.models

    def perplexity(logs):
        return np.exp(
            -np.mean([own[i, token] for own, row in zip(logs, rows, strict=True) for i, token in enumerate(row[1:])])
        )

    assert result.tokens == 257
    assert (score.perplexity, result.reference.perplexity) == pytest.approx((perplexity(q), perplexity(p)), rel=1e-3)
    p, q = np.concatenate(p), np.concatenate(q)
    kl = np.sort((np.exp(p) * (p - q)).sum(axis=-1))
    assert (score.kl, score.kl_median, score.kl_99th_percentile) == pytest.approx(
        (kl.mean(), kl[128], kl[254]), rel=0.02
    )
    assert score.top1_agreement == pytest.approx((p.argmax(axis=-1) == q.argmax(axis=-1)).mean(), abs=0.005)
    assert (score.bits_per_weight, score.file_bytes) == (5, (converted / "model.safetensors").stat().st_size)
    assert (itself.kl, itself.top1_agreement, result.reference.kl) == (0, 1, None)


def test_the_command_gives_json_and_a_plot(smallest, converted, tmp_path):
    plot = tmp_path / "kl.svg"
    done = run_cli(
        "eval", converted, smallest, "--against", smallest, "--rows", 2, "--row-tokens", 64, "--json", "--plot", plot
    )
    result = json.loads(done.stdout)
    assert (result["tokens"], result["written_by"]) == (128, str(smallest))
    assert [score["model"] for score in result["models"]] == [str(converted), str(smallest)]
    assert 0 < result["models"][0]["kl"] < 0.05
    assert ET.parse(plot).getroot().tag.endswith("svg")
    assert "5$bits$" in plot.read_text()


def test_the_table_without_a_reference_has_the_perplexity(converted, tmp_path):
    (tmp_path / "text.txt").write_text(tiny.CORPUS[0])
    head, row, _, last = run_cli("eval", converted, "--text", tmp_path / "text.txt").stdout.splitlines()
    score = trelliq.evaluate(converted, text=tiny.CORPUS, progress=False).models[0]
    assert head.split() == ["Model", "Bits", "Size", "Perplexity"]
    assert row.split()[-1] == f"{score.perplexity:.4f}"
    assert last.startswith("On ")


def test_what_cannot_be_compared_is_refused(smallest, converted, tmp_path):
    tiny.save_model(tmp_path / "wider", "Llama", **SMALLEST | {"vocab_size": 400})
    tiny.save_sentencepiece_tokenizer(copy_model(smallest, tmp_path / "stranger"), "first")
    for models, against, text, message in [
        (converted, tmp_path / "wider", IDS, "vocabulary of 331"),
        (converted, tmp_path / "stranger", IDS, "different tokenizers"),
        (converted, None, [[1]], "nothing to predict"),
        ([], None, IDS, "no model"),
    ]:
        with pytest.raises(trelliq.ArgumentError, match=message):
            trelliq.evaluate(models, against, text=text, progress=False)
    assert_one_error(
        run_cli("eval", converted, "--against", smallest, "--plot", tmp_path / "no" / "a.png"), "Can't write"
    )


def test_a_log_gets_the_time_left_now_and_then(monkeypatch, capsys):
    with stages.reporting(True) as report:
        for now, done in [(0, 400), (1, 401), (10, 410), (11, 411), (50, 450), (7300, 1000), (7300, 1000)]:
            monkeypatch.setattr(stages.time, "monotonic", lambda now=now: now)
            report("Quantizing", done, 1000)
    assert capsys.readouterr().err.splitlines() == [
        "Quantizing: 41%, about 10 min left",
        "Quantizing: 45%, about 9 min left",
        "Quantizing: done in 2 h 2 min",
    ]
