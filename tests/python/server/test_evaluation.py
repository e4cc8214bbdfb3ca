"""lm-evaluation-harness scores a served model as the engine itself does."""

import json

import pytest

import trelliq

_ITEMS = [
    {"text": "It is a truth universally", "choices": [" acknowledged", " carriage"], "answer": 0},
    {"text": "My dear Mr.", "choices": [" pudding", " Bennet"], "answer": 1},
    {"text": "She was very much", "choices": [" pleased", " Netherfield"], "answer": 0},
]


def test_a_small_task(austen_server, fixtures, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    import lm_eval.tasks

    (data := tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, _ITEMS)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "doc_to_text": "text",
        "doc_to_target": "answer",
        "doc_to_choice": "choices",
        "target_delimiter": "",
    }
    choosing = {"task": "choose", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    writing = {
        "task": "write",
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "temperature": 0},
        "metric_list": [{"metric": "exact_match"}],
    }
    folder = fixtures / "llama"
    results = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={"base_url": f"{austen_server.url}/v1/completions", "model": str(folder), "max_length": 1024},
        tasks=[shared | choosing, shared | writing],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        batch_size=2,
        bootstrap_iters=0,
    )

    with trelliq.load(folder, "cpu", context=1024) as llm:

        def encode(text):
            return llm.tokenizer.encode(text, add_special_tokens=False)

        for item, chosen, written in zip(
            _ITEMS, results["samples"]["choose"], results["samples"]["write"], strict=True
        ):
            context = encode(item["text"])
            replies = llm.generate(
                [encode(item["text"] + end) for end in item["choices"]], max_tokens=0, prompt_logprobs=True
            )
            expected = [sum(reply.prompt_logprobs[len(context) :]) for reply in replies]
            assert [score for score, _ in chosen["filtered_resps"]] == pytest.approx(expected)
            assert written["filtered_resps"] == [llm.generate(context, max_tokens=8, temperature=0, stop=".").text]
