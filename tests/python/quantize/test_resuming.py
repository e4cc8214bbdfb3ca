"""Conversions that are stopped, and folders that must be left alone."""

import errno
import os
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
import trelliq
from converting import QUICK, SMALLEST, build_faults, contents, divergence
from support import assert_one_error, copy_model, edit_json, run_cli

SETTINGS = {"bits": 6.3, "head_bits": 16, **QUICK}
FLAGS = ["--bits", 6.3, "--head-bits", 16, "--rows", QUICK["rows"], "--row-tokens", QUICK["row_tokens"]]
# TRELLIQ_TEST_FAULTS=1000 tries every call.
FAULTS = int(os.environ.get("TRELLIQ_TEST_FAULTS", "6"))


class StopError(Exception):
    pass


def start(source, output, until="Quantizing", **settings):
    def stop(stage, done, total):
        if stage == until:
            raise StopError

    with pytest.raises(StopError):
        trelliq.convert(source, output, **SETTINGS | settings | {"progress": stop})


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, smallest, device):
    """Gives a function that runs the command with a fault, the count of places for one, and the right result."""
    folder = tmp_path_factory.mktemp("faults")
    environment = os.environ | {"LD_PRELOAD": str(build_faults(folder)), "PYTHONDONTWRITEBYTECODE": "1"}

    def run(output, **fault):
        settings = {f"FAULT_{name.upper()}": str(value) for name, value in (fault | {"folder": output}).items()}
        return run_cli("convert", smallest, "-o", output, *FLAGS, "--device", device, env=environment | settings)

    done = run(folder / "whole")
    assert done.returncode == 0, done.stderr
    return run, int(done.stdout), contents(folder / "whole")


def places(calls):
    """Evenly through the calls, to the last but one, which is among those that tidy up."""
    return sorted({1 + (calls - 2) * index // (FAULTS - 1) for index in range(FAULTS)})


def assert_resumes(source, output, expected, device):
    if (output / "config.json").exists():
        assert {name: data for name, data in contents(output).items() if "/" not in name} == expected
    else:
        with pytest.raises(trelliq.CheckpointError, match=r"isn't finished|Cannot open the folder"):
            trelliq.load(output)
    trelliq.convert(source, output, device=device, threads=1, **SETTINGS)
    assert contents(output) == expected
    assert not (output / "unfinished-conversion").exists()


def test_killed_anywhere_it_resumes_to_the_same_bytes(faulty, smallest, device, tmp_path):
    run, calls, expected = faulty
    assert calls > 50
    for at in places(calls):
        assert run(tmp_path / str(at), at=at).returncode == -signal.SIGKILL
        assert_resumes(smallest, tmp_path / str(at), expected, device)


def test_a_disk_that_fills_up_says_so_and_loses_nothing(faulty, smallest, device, tmp_path):
    run, calls, expected = faulty
    for at in places(calls)[:: 1 if calls < FAULTS else 3]:
        done = run(tmp_path / str(at), at=at, errno=errno.ENOSPC)
        assert done.returncode == 1
        assert "the disk is full. Free some space" in done.stderr.splitlines()[-1]
        assert_resumes(smallest, tmp_path / str(at), expected, device)


def test_a_conversion_in_format_1_is_finished(tmp_path):
    with tarfile.open(Path(__file__).with_name("unfinished-format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    source, output = tmp_path / "source", tmp_path / "output"
    work = output / "unfinished-conversion"
    finished = (work / "finished.txt").read_text().splitlines()[1:]
    before = {name: value.clone() for name, value in load_file(work / "files" / "model.safetensors").items()}
    trelliq.convert(source, output, 6, calibration=source / "text.txt", rows=2, row_tokens=32, progress=False)
    after = load_file(output / "model.safetensors")
    assert len(finished) == 4
    assert all(torch.equal(before[f"{name}.trellis"], after[f"{name}.trellis"]) for name in finished)
    assert divergence(output, source) < 0.01


def test_an_output_inside_the_calibration_folder_is_no_part_of_the_text(smallest, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    (data / "ids.json").write_text(str([list(range(3, 60))]))
    start(smallest, data / "output", calibration=data)
    with pytest.raises(trelliq.ArgumentError, match="another calibration text"):
        trelliq.convert(smallest, data / "output", **SETTINGS | {"calibration": [[3, 4, 5]]})
    assert trelliq.convert(smallest, data / "output", **SETTINGS | {"calibration": data}).layers > 0


def test_the_command_names_its_flags(smallest, tmp_path):
    result = run_cli("convert", smallest, "-o", tmp_path / "output", "--bits", 4, "--head-bits", 9)
    assert_one_error(result, "--head-bits must be")


def test_other_settings_or_weights_are_refused_and_change_nothing(smallest, tmp_path):
    output = tmp_path / "output"
    start(smallest, output)
    before = contents(output)
    for other, message in [({"bits": 4}, "bits '6.3', not '4'"), ({"calibration": ["Text."]}, "'by the source', not")]:
        with pytest.raises(trelliq.ArgumentError, match=message):
            trelliq.convert(smallest, output, **SETTINGS | other)
    tuned = copy_model(smallest, tmp_path / "tuned")
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][3, 3] += 0.001
    save_file(tensors, tuned / "model.safetensors")
    with pytest.raises(trelliq.ArgumentError, match="other weights"):
        trelliq.convert(tuned, output, **SETTINGS)
    edit_json(copy_model(smallest, tmp_path / "edited") / "config.json", rms_norm_eps=0.01)
    with pytest.raises(trelliq.ArgumentError, match=r"another config\.json"):
        trelliq.convert(tmp_path / "edited", output, **SETTINGS)
    assert contents(output) == before

    edit_json(output / "unfinished-conversion" / "conversion.json", format=2)
    with pytest.raises(trelliq.CheckpointError, match="later Trelliq"):
        trelliq.convert(smallest, output, **SETTINGS)


@pytest.mark.parametrize(
    ("name", "data"),
    [("rates.json", b"{}"), ("rates.json", b"{"), ("survey.safetensors", b""), ("files/model.safetensors", None)],
)
def test_damaged_work_is_named(smallest, tmp_path, name, data):
    start(smallest, tmp_path)
    path = tmp_path / "unfinished-conversion" / name
    path.unlink() if data is None else path.write_bytes(data)
    with pytest.raises(trelliq.CheckpointError, match=f"{name.split('/')[0]}' is damaged. Delete the output"):
        trelliq.convert(smallest, tmp_path, **SETTINGS)


def test_stopping_does_not_wait_for_the_experts_in_hand(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 4096}
    tiny.save_model(source, "Qwen3Moe", **SMALLEST | experts)
    work = output / "unfinished-conversion"

    def stop(stage, done, total):
        if stage == "Quantizing" and "o_proj" in (work / "finished.txt").read_text() and done > total / 40:
            raise StopError

    with pytest.raises(StopError):
        trelliq.convert(source, output, 6, device="cpu", threads=2, **QUICK | {"progress": stop})
    stored = load_file(work / "files" / "model.safetensors")
    assert not any(value.any() for name, value in stored.items() if "down_proj.trellis" in name)


def test_the_source_and_the_output_may_move(smallest, tmp_path):
    start(smallest, tmp_path / "first")
    shutil.move(tmp_path / "first", tmp_path / "second")
    stages = []
    settings = SETTINGS | {"progress": lambda stage, done, total: stages.append(stage)}
    trelliq.convert(copy_model(smallest, tmp_path / "moved"), tmp_path / "second", **settings)
    assert list(dict.fromkeys(stages)) == ["Checking the weights", "Quantizing"]


def test_two_conversions_cannot_share_a_folder(smallest, tmp_path):
    def intrude(stage, done, total):
        with pytest.raises(trelliq.ArgumentError, match="Another process"):
            trelliq.convert(smallest, tmp_path, **SETTINGS)
        raise StopError

    with pytest.raises(StopError):
        trelliq.convert(smallest, tmp_path, **SETTINGS | {"progress": intrude})
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(smallest, tmp_path):
    source = copy_model(smallest, tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / ".notes").write_text("mine")
    before = contents(tmp_path)
    for output, message in [
        ("source", "it has a model"),
        ("link", "it has a model"),
        ("taken", "'.notes'"),
        ("taken/.notes", "not a folder"),
    ]:
        with pytest.raises(trelliq.ArgumentError, match=message):
            trelliq.convert(source, tmp_path / output, **SETTINGS)
    assert contents(tmp_path) == before

    start(source, tmp_path / "output")
    (tmp_path / "output" / "tokenizer.json").write_text("mine")
    with pytest.raises(trelliq.ArgumentError, match="is in the way"):
        trelliq.convert(source, tmp_path / "output", **SETTINGS)
    assert (tmp_path / "output" / "tokenizer.json").read_text() == "mine"
    assert not (tmp_path / "output" / "config.json").exists()


@pytest.mark.parametrize(("value", "word"), [(float("nan"), "NaN"), (float("-inf"), "infinite"), (1e9, "beyond fp16")])
def test_damaged_weights_are_named(smallest, tmp_path, value, word):
    source = copy_model(smallest, tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"][-1, -1] = value
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(trelliq.CheckpointError, match=f"mlp.down_proj.weight.*{word}"):
        trelliq.convert(source, tmp_path / "output", **SETTINGS)
    assert not (tmp_path / "output").exists()


def test_an_adapter_must_be_merged(smallest, tmp_path):
    source = copy_model(smallest, tmp_path / "source")
    (source / "adapter_config.json").write_text("{}")
    lora = {"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(4, 64)}
    save_file(lora, source / "adapter_model.safetensors")
    with pytest.raises(trelliq.CheckpointError, match=r"LoRA adapter.*Merge it"):
        trelliq.convert(source, tmp_path / "output", **SETTINGS)
    (source / "config.json").unlink()
    with pytest.raises(trelliq.CheckpointError, match=r"only an adapter.*Merge it"):
        trelliq.convert(source, tmp_path / "output", **SETTINGS)


def test_a_quantized_source_is_refused(fixtures, tmp_path):
    assert_one_error(
        run_cli("convert", fixtures / "llama", "-o", tmp_path / "output", "--bits", 3), "already quantized"
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": None}, "either bits"),
        ({"fit": "24GiB"}, "either bits"),
        ({"bits": 1.4}, "from 1.5 to 8"),
        ({"bits": float("nan")}, "finite"),
        ({"bits": None, "fit": "24"}, "24GiB"),
        ({"context": 4096}, "with fit"),
        ({"head_bits": 32}, "head_bits must be from 1 to 8, or 16"),
        ({"mtp_bits": 16}, "mtp_bits"),
        ({"tower_bits": 6}, "no vision tower"),
        ({"rows": 10**6}, "at most 16777216"),
        ({"calibration": "missing.txt"}, "Can't read the text"),
        ({"calibration": [[1, 2, 9999]]}, "token id 9999"),
        ({"calibration": ["Text."], "writer": "."}, "not both"),
    ],
)
def test_bad_options_leave_nothing_behind(smallest, tmp_path, options, message):
    with pytest.raises(trelliq.ArgumentError, match=message):
        trelliq.convert(smallest, tmp_path / "output", **SETTINGS | options)
    assert list(tmp_path.iterdir()) == []
