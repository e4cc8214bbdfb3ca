"""A bad model gets one message from the command, which names what is wrong and says what to do."""

import json
import re
import resource

import pytest

import tiny
from support import assert_one_error, edit_json, run_cli

WEIGHTS = "model.safetensors"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1933232\n"


def chat(folder, *arguments, prompt="hello"):
    return run_cli("chat", folder, "-p", prompt, "--max-tokens", 4, "--temperature", 0, "--context", 256, *arguments)


def edit_header(folder, change):
    data = (folder / WEIGHTS).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    (folder / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@pytest.mark.parametrize("kept", [0, 100, -1000])
def test_truncated_download(folder, kept):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:kept])
    assert_one_error(chat(folder), WEIGHTS, "truncated", "Download")


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json"])
def test_git_lfs_pointer(folder, name):
    (folder / name).write_text(POINTER)
    assert_one_error(chat(folder), name, "git lfs pull")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_truncated_json(folder, name):
    (folder / name).write_text((folder / name).read_text()[:40])
    assert_one_error(chat(folder), name, "again")


def test_offsets_outside_the_file(folder):
    edit_header(folder, lambda header: header["model.norm.weight"].update(data_offsets=[10**9, 10**9 + 512]))
    assert_one_error(chat(folder), WEIGHTS, "model.norm.weight", "outside", "Download")


def test_huge_header(folder):
    (folder / WEIGHTS).write_bytes((2**60).to_bytes(8, "little") + (folder / WEIGHTS).read_bytes()[8:])
    assert_one_error(chat(folder), WEIGHTS, "header", "Download")


def test_shapes_that_contradict_the_config(folder):
    edit_json(folder / "config.json", intermediate_size=640)
    assert_one_error(chat(folder), "model.layers.0.mlp", "192", "640", "Use the config.json")


def test_missing_shard(tmp_path):
    tiny.save_model(tmp_path, "Llama", shard_size="400KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    assert_one_error(chat(tmp_path), shard.name, "missing", "Download")


@pytest.mark.parametrize("given", [".", "model.gguf"])
def test_gguf(tmp_path, given):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(60))
    assert_one_error(chat(tmp_path / given), "GGUF", "model.gguf", "EXL3")


@pytest.mark.parametrize("method", ["gptq", "exl2"])
def test_other_quantization(folder, method):
    edit_json(folder / "config.json", quantization_config={"quant_method": method})
    assert_one_error(chat(folder), method.upper(), "config.json", "EXL3")


def test_unknown_family(folder):
    edit_json(folder / "config.json", architectures=["MambaForCausalLM"], model_type="mamba")
    assert_one_error(chat(folder), "config.json", "MambaForCausalLM", "LlamaForCausalLM")


def test_experts_that_contradict_the_config(folder):
    tiny.save_model(folder, "Mixtral", stacked=True)
    edit_json(folder / "config.json", intermediate_size=96)
    assert_one_error(chat(folder), "experts.gate_up_proj", "[8, 384, 128]", "[8, 192, 128]", "Use the config.json")


def test_token_id_out_of_range(folder):
    tiny.save_model(folder, "Llama", vocab_size=100)
    assert_one_error(chat(folder), "tokenizer.json", "100", "Use")


def test_prompt_longer_than_the_context(folder):
    assert_one_error(chat(folder, prompt="z" * 1000), "256", "context")


def test_too_little_memory(folder, device):
    tiny.save_model(folder, "Llama", num_hidden_layers=8, num_attention_heads=16, num_key_value_heads=16, head_dim=256)
    assert_one_error(chat(folder, "--device", device, "--context", 2**24), str(2**24), "2.00 TiB", "free")


def test_message_cannot_carry_escape_sequences(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="{{ raise_exception('\x1b[2Jgone') }}")
    assert_one_error(chat(folder), ": [2Jgone")


def test_files_with_a_bom_and_crlf_load(folder):
    expected = chat(folder)
    (folder / "chat_template.jinja").write_text(tiny.CHATML)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        text = json.dumps(json.loads(path.read_text()), indent=1) if path.suffix == ".json" else path.read_text()
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    done = chat(folder)
    assert (done.returncode, done.stdout) == (0, expected.stdout)


def test_huge_prompt_is_refused_before_it_is_encoded(folder):
    done = run_cli("chat", folder, "--context", 256, stdin=b"word " * 2_000_000)
    assert_one_error(done, "characters", "256")


def test_info_checks_the_tokenizer(folder):
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_one_error(run_cli("info", folder), "tokenizer.json", "git lfs pull")


def test_advised_context_loads_under_the_same_limit(folder):
    def limited(context):
        def limit():
            resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

        options = ["-q", "--device", "cpu", "--threads", 2, "--max-tokens", 2, "--context", context]
        return run_cli("chat", folder, "-p", "Hi", *options, preexec_fn=limit)

    refused = limited(2**24)
    assert_one_error(refused, "is free")
    done = limited(re.search(r"context of (\d+) or less", refused.stderr)[1])
    assert done.returncode == 0, done.stderr
