"""Finding and downloading models, against a Hub on loopback and the real one."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save

import trelliq
from fake_hub import REPO, FakeHub
from support import HUB_MODEL, assert_one_error, run_cli, user


@pytest.fixture
def files(plain_model):
    return {path.name: path.read_bytes() for path in plain_model.iterdir()}


@pytest.fixture
def hub(files):
    server = FakeHub()
    server.branches = {"main": {"README.md": b"See the branches."}, "3.0bpw": files, "4.0bpw": files}
    yield server
    server.stop()


@pytest.fixture
def info(hub, tmp_path):
    """Runs `trelliq info` with an empty cache and no token, against the fake Hub alone."""
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING")) and "proxy" not in k.lower()
    }
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    return lambda *arguments, **extra: run_cli("info", *arguments, env=inherited | settings | extra, cwd=tmp_path)


def test_downloads_only_what_is_needed_and_only_once(hub, info, files):
    processors = {
        f"{kind}processor_config.json": json.dumps({"kind": kind}).encode() for kind in ("", "pre", "video_pre")
    }
    add_on = {"vision_k6.safetensors": save({"visual.unused": np.zeros(4, np.float16)})}
    needed = files | {"chat_template.jinja": b"template"} | processors | add_on
    others = ["consolidated.safetensors", "original/params.json", "onnx/model.onnx", "model.gguf", "pytorch_model.bin"]
    hub.branches["4.0bpw"] = needed | {name: name.encode() for name in others}

    first = info(f"{REPO}@4.0bpw")
    assert "LlamaForCausalLM" in first.stdout
    assert first.stderr.splitlines() == [
        f"Downloading {REPO}: model.safetensors (1 of 2)",
        f"Downloading {REPO}: vision_k6.safetensors (2 of 2)",
    ]
    again = info(REPO, "--revision", "4.0bpw")
    assert (again.stdout, again.stderr) == (first.stdout, "")
    assert sorted(hub.downloads) == sorted(needed)

    hub.stop()
    assert info(f"{REPO}@4.0bpw").stdout == first.stdout
    assert info(f"{REPO}@4.0bpw", HF_HUB_OFFLINE="1").stdout == first.stdout
    assert_one_error(info(f"{REPO}@3.0bpw"), REPO, "network")
    assert_one_error(info(f"{REPO}@3.0bpw", HF_HUB_OFFLINE="1"), "3.0bpw", "HF_HUB_OFFLINE")


@pytest.mark.parametrize(("model", "problem"), [(REPO, "no model weights"), (f"{REPO}@9bpw", "no revision '9bpw'")])
def test_wrong_revision_lists_the_branches(info, model, problem):
    assert_one_error(info(model), problem, "3.0bpw, 4.0bpw", f"{REPO}@3.0bpw")


@pytest.mark.parametrize(
    ("change", "word"),
    [({"architectures": ["MambaForCausalLM"]}, "Mamba"), ({"quantization_config": {"quant_method": "gptq"}}, "GPTQ")],
)
def test_unsupported_model_is_refused_before_its_weights(hub, info, files, change, word):
    hub.branches["main"] = files | {"config.json": json.dumps(json.loads(files["config.json"]) | change).encode()}
    assert_one_error(info(REPO), REPO, word)
    assert hub.downloads == ["config.json"]


def test_gguf_repository_is_refused_at_once(hub, info):
    hub.branches["main"] = {"config.json": b"{}", "Q4/model.gguf": b"GGUF"}
    assert_one_error(info(REPO), "GGUF", "EXL3")
    assert hub.downloads == []


def test_gated_repository(hub, info):
    hub.gated = True
    assert_one_error(info(f"{REPO}@4.0bpw"), "gated", "HF_TOKEN")


def test_name_that_is_neither_a_folder_nor_a_repository(info):
    assert_one_error(info("models/lama"), "models/lama", "folder", "spelling")


def test_cache_that_cannot_be_written(info, tmp_path):
    (tmp_path / "file").touch()
    # The Hub's client logs a warning of its own about such a cache.
    done = info(f"{REPO}@4.0bpw", HF_HUB_CACHE=str(tmp_path / "file"), HF_HUB_VERBOSITY="error")
    assert_one_error(done, "Can't save", "HF_HOME")


def test_two_revisions(info):
    assert_one_error(info(f"{REPO}@4.0bpw", "--revision", "3.0bpw"), "4.0bpw", "3.0bpw")


@pytest.mark.parametrize("name", ["missing", "./a/b", "/a/b", "a/b/c", "~/no such model"])
def test_path_that_cannot_be_a_hub_id(name):
    with pytest.raises(trelliq.CheckpointError, match="doesn't exist"):
        trelliq.load(name)


@pytest.mark.parametrize("name", [None, 5, "", b"model", "a\0b"])
def test_model_that_is_not_a_name(name):
    with pytest.raises(trelliq.ArgumentError, match="folder or a Hub id"):
        trelliq.load(name)


@pytest.mark.skipif(bool(os.environ.get("TRELLIQ_TEST_HUB_MODEL")), reason="A local folder stands in for the Hub.")
def test_real_hub_id(hub_folder):
    with trelliq.load(f"{HUB_MODEL}@main", context=256) as llm:
        assert "Paris" in llm.chat(user("What is the capital of France?"), max_tokens=12, temperature=0).text
