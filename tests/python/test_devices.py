"""Models on several devices, from Python and the command line. tests/cpp/placement_test.cpp has the choice of them."""

import dataclasses
import json
import sys

import numpy as np
import pytest

import catalog
import published_exl3
import trelliq
from support import assert_one_error, run_cli
from trelliq import _core
from trelliq._cli import main
from trelliq._server.served import Recipe, Served

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
SMALL = {"context": 512, "max_sequences": 2, "vision": "off"}


def test_a_list_of_devices_shares_the_layers(fixtures):
    with trelliq.load(fixtures / "qwen3_5", "cpu,cpu", **SMALL) as llm:
        assert llm.device == "cpu,cpu"
        first, second = llm.plan.devices
        reply = llm.generate("It is a truth", **GREEDY)
    assert (first.role, second.role) == ("the embedding and layers 0 to 1", "layers 2 to 3, the head and the MTP layer")
    assert (second.first_layer, second.layers) == (2, 2)
    assert first.total_bytes == first.weight_bytes + first.cache_bytes + first.working_bytes
    with trelliq.load(fixtures / "qwen3_5", "cpu", **SMALL) as llm:
        assert llm.generate("It is a truth", **GREEDY).text == reply.text
        assert llm.plan.devices[0].cache_bytes == first.cache_bytes + second.cache_bytes
        assert llm.plan.devices[0].step_bytes == first.step_bytes + second.step_bytes


def test_budgets_decide_the_shares_and_the_context(fixtures):
    mebibytes = np.array([5, 9])
    with trelliq.load(fixtures / "llama", "cpu,cpu", gpu_split=mebibytes / 1024, threads=1) as llm:
        first, second = llm.plan.devices
    assert first.total_bytes <= 5 << 20 < second.total_bytes <= 9 << 20
    assert first.layers < second.layers


def test_what_the_gpu_has_no_room_for_runs_on_the_cpu_with_a_warning(fixtures, device):
    if device == "cpu":
        pytest.skip("It needs a GPU to run short of memory.")
    folder, options = fixtures / "qwen3_5_moe", SMALL | {"draft": "off", "deterministic": True}
    with trelliq.load(folder, device, **options) as llm:
        [whole] = llm.plan.devices
        expected = llm.generate("It is a truth", **GREEDY).text
    budget = (whole.total_bytes - whole.weight_bytes / 2) / 2**30
    with pytest.raises(trelliq.OutOfMemoryError, match="budget"):
        trelliq.load(folder, device, gpu_split=budget, offload=False, **options)
    with pytest.warns(trelliq.OffloadWarning, match="the CPU runs the embedding") as caught:
        llm = trelliq.load(folder, device, gpu_split=budget, **options)
    with llm:
        assert llm.device == "cpu,cuda:0"
        assert llm.generate("It is a truth", **GREEDY).text == expected
    assert caught[0].filename == __file__


def test_long_prompts_borrow_the_cpus_experts(tmp_path, device):
    if device == "cpu":
        pytest.skip("Only a GPU borrows experts.")
    case = catalog.CASES["Qwen3MoeForCausalLM"].with_config(num_hidden_layers=9, max_position_embeddings=1024)
    published_exl3.quantize(tmp_path, catalog.save(tmp_path, "Qwen3MoeForCausalLM", case))
    prompt = np.random.default_rng(0).integers(2, 100, 520).tolist()
    one_token = GREEDY | {"max_tokens": 1, "top_logprobs": 5}
    options = {"context": 1024, "layer_split": [0, 9], "progress": False}
    with trelliq.load(tmp_path, "cpu,cuda", **options) as llm:
        expected = llm.generate(prompt, **one_token)
    with trelliq.load(tmp_path, "cpu,cuda", cpu_experts=9, **options) as llm:
        assert llm.plan.devices[-1].role.endswith("the CPU's experts in long prompts")
        assert llm.generate(prompt, **one_token).top_logprobs == expected.top_logprobs


def test_the_plans_warning_reaches_the_caller_and_the_terminal(plain_model, monkeypatch, capsys):
    monkeypatch.setattr(_core.MemoryPlan, "warning", "The CPU runs some.")
    with pytest.warns(trelliq.OffloadWarning, match="The CPU runs some") as caught:
        trelliq.load(plain_model, "cpu", context=64, progress=False).close()
    assert caught[0].filename == __file__
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["chat", str(plain_model), "--device", "cpu", "-q", "-p", "Hi", "--max-tokens", "1"]) == 0
    assert capsys.readouterr().err == "warning: The CPU runs some.\n"


@pytest.mark.parametrize(
    ("device", "options", "error", "words"),
    [
        ("cpu", {"gpu_split": 1e-5}, trelliq.OutOfMemoryError, r"weights need \d.* budget is 10.5 KiB"),
        ("cpu,cpu", {"gpu_split": [1e-12, 1e-12]}, trelliq.OutOfMemoryError, "budget is 1 bytes?"),
        ("cpu", {"reserve_per_device": 2**20}, trelliq.OutOfMemoryError, "beside a reserve of"),
        ("auto", {"gpu_split": [0] * 63 + [8]}, trelliq.DeviceError, r"8.00 GiB for cuda:63, .* has \d+ GPU"),
        ("cpu,cuda:63", {}, trelliq.DeviceError, "cuda:63|CUDA"),
        ("cpu,", {}, trelliq.ArgumentError, "must be auto, cpu"),
        ("cpu,auto", {}, trelliq.ArgumentError, "not auto"),
        ("cpu", {"gpu_split": "8"}, trelliq.ArgumentError, "gpu_split"),
        ("cpu", {"gpu_split": [-1]}, trelliq.ArgumentError, "gpu_split"),
        ("cpu,cpu", {"reserve_per_device": -1}, trelliq.ArgumentError, "reserve_per_device"),
        ("cpu", {"reserve_per_device": float("nan")}, trelliq.ArgumentError, "reserve_per_device"),
        ("cpu,cpu", {"layer_split": [2]}, trelliq.ArgumentError, "names 2 devices, and there is 1 layer count"),
        ("cpu,cpu", {"gpu_split": [0.001, 0.001]}, trelliq.OutOfMemoryError, "All the weights need"),
        ("cpu,cpu", {"gpu_split": [2]}, trelliq.ArgumentError, "names 2 devices, and there is 1 budget"),
        ("cpu,cpu", {"layer_split": [0.5, 0.5]}, trelliq.ArgumentError, "layer_split"),
        ("cpu", {"cpu_experts": -1}, trelliq.ArgumentError, "cpu_experts"),
    ],
)
def test_refusals_come_before_any_weight_is_read(plain_model, monkeypatch, device, options, error, words):
    loads = []
    start = _core.Loading
    monkeypatch.setattr(_core, "Loading", lambda *arguments: loads.append(start(*arguments)) or loads[-1])
    with pytest.raises(error, match=words):
        trelliq.load(plain_model, device, **options)
    assert all(load.progress() == (0, 0) for load in loads)


def test_info_prints_the_plan_that_a_load_follows(fixtures, capsys):
    flags = ["--device", "cpu,cpu", "--layer-split", "1,3", "--cpu-experts", "3", "--context", "512"]
    assert main(["info", str(fixtures / "qwen3_5_moe"), *flags, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)["plan"]
    with trelliq.load(fixtures / "qwen3_5_moe", "cpu,cpu", layer_split=[1, 3], cpu_experts=3, context=512) as llm:
        assert printed == json.loads(json.dumps(dataclasses.asdict(llm.plan)))
    assert main(["info", str(fixtures / "qwen3_5_moe"), *flags]) == 0
    assert "cpu         the embedding, layer 0 and the experts of 2 more layers" in capsys.readouterr().out


def test_info_describes_a_model_that_does_not_fit_unless_devices_were_chosen(plain_model):
    described = run_cli("info", plain_model, "--context", 2_000_000_000)
    assert described.returncode == 0
    assert "Plan        None. The cache does not fit" in described.stdout
    assert_one_error(run_cli("info", plain_model, "--device", "cpu", "--gpu-split", "0.00001"), "budget is 10.5 KiB")
    assert_one_error(run_cli("info", plain_model, "--gpu-split", "8GB"), "numbers with commas", status=2)


def test_a_lone_reserve_is_for_every_device(plain_model):
    flags = ["--device", "cpu,cpu", "--gpu-split", "0,1", "--reserve-per-device"]
    assert_one_error(run_cli("info", plain_model, *flags, "1048576"), "beside a reserve of")
    assert main(["info", str(plain_model), *flags, "1048576,0"]) == 0


def test_the_servers_log_has_the_warning(plain_model, monkeypatch):
    monkeypatch.setattr(_core.MemoryPlan, "warning", "The CPU runs some.")
    with pytest.warns(trelliq.OffloadWarning):
        served = Served(Recipe(name="mine", source=plain_model, options={"context": 64}))
    with served.llm:
        assert served.summary().endswith(". The CPU runs some.")


def test_what_runs_on_one_device_says_so(plain_model):
    with pytest.raises(trelliq.ArgumentError, match="runs on one device"):
        trelliq.evaluate(plain_model, device="cpu,cpu", progress=False)
