"""The `trelliq` command, run as a process with pipes."""

import json
import os
import signal
import subprocess

import pytest

import trelliq
from support import COMMAND, TIMEOUT, assert_one_error, edit_json, run_cli, run_python, user

SHORT = ["--max-tokens", 12, "--temperature", 0, "--context", 512]


@pytest.fixture(scope="module")
def expected(plain_model, device):
    with trelliq.load(plain_model, device, context=512) as llm:
        yield (
            lambda messages, **options: llm.chat(messages, **{"max_tokens": 12, "temperature": 0} | options).text + "\n"
        )


@pytest.mark.parametrize(
    ("arguments", "piped", "prompt"),
    [
        (["-p", "héllo"], b"", "héllo"),
        ([], "héllo\n".encode(), "héllo"),
        (["-p", "Sum up:"], b"the\ntext\n", "Sum up:\n\nthe\ntext"),
    ],
)
def test_one_shot_chat(plain_model, device, expected, arguments, piped, prompt):
    done = run_cli("chat", plain_model, "--device", device, *SHORT, *arguments, stdin=piped)
    assert (done.returncode, done.stdout) == (0, expected(user(prompt)))
    [timings] = done.stderr.splitlines()
    assert "prompt tokens" in timings


def test_system_prompt_and_sampling_options(plain_model, device, expected):
    options = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 7, "max_tokens": 20, "stop": "the"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = run_cli("chat", plain_model, "--device", device, "--context", 512, "-q", "-s", "Be so.", "-p", "a", *flags)
    messages = [{"role": "system", "content": "Be so."}, *user("a")]
    assert (done.stdout, done.stderr) == (expected(messages, **options), "")


def test_thinking_switch_reaches_the_template(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="{{ raise_exception(enable_thinking) }}")
    assert_one_error(run_cli("chat", folder, "-p", "a", "--no-thinking", *SHORT), "False")


def test_hub_model_answers(hub_folder, device):
    done = run_cli("chat", hub_folder, "--device", device, "-p", "What is the capital of France?", *SHORT)
    assert "Paris" in done.stdout


def test_reply_survives_an_ascii_locale(plain_model):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = run_cli("chat", plain_model, "-p", "a", *SHORT, "--temperature", 5, "--seed", 1, env=environment)
    assert done.returncode == 0
    assert "?" in done.stdout


def test_local_chat_imports_nothing_slow(plain_model):
    script = """
import sys
from trelliq._cli import main
sys.stdin = None
status = main(["chat", sys.argv[1], "-p", "a", "--max-tokens", "0", "--context", "256"])
print(status, sys.modules.keys() & {"huggingface_hub", "numpy", "prompt_toolkit", "rich", "torch"})
"""
    assert run_python(script, plain_model).stdout.strip() == "0 set()"


@pytest.fixture
def endless(folder):
    """A process whose reply has begun and has no end."""
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", drop=["eos_token"])
    command = [*COMMAND, "chat", folder, "-p", "a", "--temperature", "5", "--context", str(2**20)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(1)
            yield process
        finally:
            process.kill()


def test_closed_pipe_is_quiet(endless):
    endless.stdout.close()
    assert endless.wait(TIMEOUT) == 128 + signal.SIGPIPE
    assert endless.stderr.read() == b""


def test_ctrl_c_ends_a_one_shot_chat_quietly(endless):
    endless.send_signal(signal.SIGINT)
    _, errors = endless.communicate(timeout=TIMEOUT)
    assert (endless.returncode, errors) == (128 + signal.SIGINT, b"")


def test_info(fixtures):
    text = run_cli("info", fixtures / "llama").stdout
    for fact in ("LlamaForCausalLM", "4-bit mul1", "6-bit mul1", "4,096 tokens", "MiB"):
        assert fact in text
    report = json.loads(run_cli("info", fixtures / "qwen2", "--json", "--context", 100).stdout)
    assert report["architecture"] == "Qwen2ForCausalLM"
    assert len(report["layer_formats"]) > 1
    assert 2 < report["bits_per_weight"] < 3
    assert report["memory_bytes"] == report["weight_bytes"] + 100 * report["cache_bytes_per_token"]


def test_bench_json(plain_model, device):
    done = run_cli("bench", plain_model, "--device", device, "--context", 1024, "--cases", "all", "--json")
    report = json.loads(done.stdout)
    cases = {case["name"]: case for case in report["cases"]}
    assert len(cases) == 10
    ran = {name for name, case in cases.items() if "skipped" not in case}
    assert ran == {"decode-1", "decode-4", "verify-3", "prefill-128", "prefill-512"}
    assert all(cases[name]["tokens_per_second"] > 0 for name in ran)
    decode = cases["decode-1"]
    assert decode["bandwidth_share"] == pytest.approx(decode["bytes_per_second"] / report["copy_bytes_per_second"])


def test_bench_makes_a_shape(device):
    shape = ["llama-1b", "--layers", 1, "--bits", 3, "--codebook", "mcg", "--device", device]
    lines = run_cli("bench", *shape, "--context", 256, "--cases", "decode-1,decode-32k").stdout.splitlines()
    assert "3-bit mcg" in lines[0]
    name, tokens, gigabytes, share = lines[-2].replace(",", "").split()
    assert name == "decode-1"
    assert float(tokens) > 0
    assert float(gigabytes) >= 0
    assert share.endswith("%")
    assert "skipped" in lines[-1]


@pytest.mark.parametrize(
    ("arguments", "words", "status"),
    [
        ([], ["COMMAND"], 2),
        (["chat"], ["MODEL", "--help"], 2),
        (["chat", "{model}", "--temperature", "warm"], ["--temperature"], 2),
        (["bench", "{model}", "--cases", "all-but"], ["decode-1"], 2),
        (["chat", "{model}"], ["prompt is empty", "-p"], 1),
        (["chat", "{model}", "-p", "a", "--temperature", "nan"], ["temperature"], 1),
        (["chat", "{model}", "-p", "\udcff"], ["Unicode"], 1),
        (["chat", "{model}", "-p", "a", "--image", "a.png"], ["a.png"], 1),
        (["chat", "{model}", "-p", "a", "--device", "tpu"], ["tpu", "cpu"], 1),
        (["bench", "{model}", "--bits", "3"], ["--bits", "llama-8b"], 1),
        (["bench", "llama-1b", "--codebook", "best"], ["mul1"], 1),
        (["info", "./no/such/folder"], ["./no/such/folder", "doesn't exist"], 1),
    ],
)
def test_bad_arguments(plain_model, arguments, words, status):
    assert_one_error(run_cli(*(word.format(model=plain_model) for word in arguments)), *words, status=status)


def test_absent_gpu(plain_model):
    done = run_cli("chat", plain_model, "-p", "a", "--device", "cuda:99")
    assert_one_error(done)
    assert "cuda" in done.stderr.lower()


def test_piped_bytes_that_are_not_text(plain_model):
    assert_one_error(run_cli("chat", plain_model, stdin=b"a\xff"), "UTF-8", "byte 1")


def test_version_is_the_distributions():
    from importlib.metadata import version

    assert run_cli("--version").stdout == f"trelliq {version('trelliq')}\n"
