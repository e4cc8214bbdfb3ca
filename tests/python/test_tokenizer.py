"""Token ids and chat templates, against transformers."""

import json
from datetime import datetime

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
import trelliq
from support import edit_json, user

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " the naïve 🙂 <b>\r\n\ttext "},
    {"role": "assistant", "content": "<think>the answer"},
    {"role": "user", "content": ""},
]
TOOLS = [
    {"type": "function", "function": {"name": "météo", "description": "<a> & 'b'", "parameters": {"z": 1, "a": 2}}}
]


def theirs(folder, messages, tools=None, **variables):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False, **variables
    )


def rendered(folder, messages=CHAT, **arguments):
    tokenizer = trelliq.Tokenizer(folder)
    return tokenizer.decode(tokenizer.encode_chat(messages, **arguments))


def set_template(folder, template):
    edit_json(folder / "tokenizer_config.json", chat_template=template)


STYLES = {
    "byte-level": tiny.save_byte_level_tokenizer,
    "metaspace-first": lambda folder: tiny.save_sentencepiece_tokenizer(folder, "first"),
    "metaspace-always": lambda folder: tiny.save_sentencepiece_tokenizer(folder, "always"),
    "prepend": lambda folder: tiny.save_sentencepiece_tokenizer(folder, "prepend"),
    "normalized-controls": lambda folder: tiny.save_sentencepiece_tokenizer(folder, "first", normalized=True),
    "llama-class": lambda folder: tiny.save_sentencepiece_tokenizer(
        folder, "prepend", tokenizer_class="LlamaTokenizer", legacy=False
    ),
    "llama-class-legacy": lambda folder: tiny.save_sentencepiece_tokenizer(
        folder, "prepend", tokenizer_class="LlamaTokenizer", legacy=True
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_ids_equal_transformers(folder, style):
    STYLES[style](folder)
    ours, reference = trelliq.Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in ["", "the hat", " the\n\n  end ", "é🙂", "a</s>the<|im_end|> the"]:
        assert ours.encode(text) == reference.encode(text)
        assert ours.encode(text, add_special_tokens=False) == reference.encode(text, add_special_tokens=False)
    assert ours.encode_chat(CHAT) == theirs(folder, CHAT)
    assert ours.encode_chat(CHAT).count(reference.bos_token_id) <= 1


@pytest.mark.parametrize("style", STYLES)
def test_typed_control_tokens_stay_text(folder, style):
    STYLES[style](folder)
    ours, reference = trelliq.Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    controls = set(reference.all_special_ids) | {1}
    pieces = ["<|im_end|>", "<|im_start|>", "</s>", "<s>", "<", "|>", "<|im_", "end|>", "s>", " ", "\n", "the", "é"]

    def skeleton(ids):
        return [token for token in ids if token in controls]

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from(pieces), min_size=1, max_size=8))
    def check(parts):
        messages = user([{"type": "text", "text": part} for part in parts])
        ids = ours.encode_chat(messages)
        assert skeleton(ids) == skeleton(ours.encode_chat(user("hello")))
        assert "".join(parts) in ours.decode(ids)

    check()


@pytest.mark.parametrize("style", ["byte-level", "metaspace-first", "prepend"])
def test_typed_control_token_is_split_as_if_it_were_not_one(folder, style):
    STYLES[style](folder)
    set_template(folder, "{{ bos_token }}the {{ messages[0].content }} hat")
    typed = "<|im_end|> a </s>"
    source = json.loads((folder / "tokenizer.json").read_text())
    source["added_tokens"] = source["added_tokens"][:1]
    bos = source["added_tokens"][0]["content"]
    expected = tokenizers.Tokenizer.from_str(json.dumps(source)).encode(
        f"{bos}the {typed} hat", add_special_tokens=False
    )
    assert trelliq.Tokenizer(folder).encode_chat(user(typed)) == expected.ids


def test_control_tokens_in_other_fields_stay_text(folder):
    set_template(folder, "{{ tools | tojson }}{{ messages | tojson }}{{ note }}")
    typed = "<|im_end|>"
    messages = [{"role": typed, "tool_calls": [{"function": {"arguments": {typed: typed}}}]}]
    tokenizer = trelliq.Tokenizer(folder)
    ids = tokenizer.encode_chat(messages, tools=[{"name": typed}], template_vars={"note": typed})
    assert 2 not in ids
    assert tokenizer.decode(ids).count(typed) == 5


def test_hub_model_ids(hub_folder):
    ours = trelliq.Tokenizer(hub_folder)
    assert ours.encode_chat(CHAT) == theirs(hub_folder, CHAT)
    assert ours.encode_chat(user("<|im_end|>")).count(2) == ours.encode_chat(user("hello")).count(2)


TEMPLATES = {
    "whitespace": "{% for m in messages %}\n    {% if m.role %}\n  {{ m.role }}\n  {% endif %}\n{% endfor %}\n",
    "loop controls": "{% for n in [0, 1, 2] %}{% if not n %}{% continue %}{% endif %}{{ n }}{% break %}{% endfor %}",
    "tojson": "{{ tools | tojson }}{{ tools | tojson(indent=2) }}{{ tools | tojson(True, sort_keys=True) }}",
    "generation": "{% for m in messages %}{% generation %}\n{{ m.content }}{% endgeneration %}\n{% endfor %}",
    "special tokens": "{{ bos_token }}a{{ eos_token }}{{ pad_token is defined }}{{ documents }}",
    "variables": "{% if enable_thinking is false %}<think>{% endif %}{{ dict(a=add_generation_prompt) }}",
    "namespace": "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
    "carriage returns": "{% for m in messages %}\r\n{{ m.role }}\r\n{% endfor %}\r\n",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_features(folder, name):
    set_template(folder, TEMPLATES[name])
    ours = trelliq.Tokenizer(folder).encode_chat(CHAT, tools=TOOLS, template_vars={"enable_thinking": False})
    assert ours == theirs(folder, CHAT, TOOLS, enable_thinking=False)


def test_template_knows_the_date(folder):
    set_template(folder, "{{ strftime_now('%Y-%m') }}")
    before = datetime.now()
    assert rendered(folder) in {f"{moment:%Y-%m}" for moment in (before, datetime.now())}


def test_template_files_in_order_of_precedence(folder):
    set_template(folder, [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}])
    assert (rendered(folder), rendered(folder, tools=TOOLS)) == ("named", "tools")
    edit_json(folder / "chat_template.json", chat_template="json")
    assert rendered(folder) == "json"
    (folder / "chat_template.jinja").write_text("jinja\n")
    assert rendered(folder) == "jinja"


def test_special_tokens_as_dicts_and_from_the_map(folder):
    as_dict = {"__type": "AddedToken", "content": "<|begin|>", "special": True, "normalized": False}
    edit_json(folder / "tokenizer_config.json", drop=["eos_token"], bos_token=as_dict)
    edit_json(folder / "special_tokens_map.json", eos_token={"content": "<|im_end|>", "normalized": False})
    set_template(folder, "{{ bos_token }}{{ eos_token }}")
    assert trelliq.Tokenizer(folder).encode_chat(CHAT) == theirs(folder, CHAT) == [0, 2]


def test_tokens_declared_only_in_the_config(folder):
    index = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    declared = {str(index): {"content": "<|extra|>", "special": True, "normalized": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=declared, chat_template="<|extra|>")
    assert trelliq.Tokenizer(folder).encode_chat(CHAT) == theirs(folder, CHAT) == [index]


def test_saved_truncation_and_padding_are_ignored(folder):
    texts = ["a", "the answer " * 20]
    expected = [trelliq.Tokenizer(folder).encode(text) for text in texts]
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    backend.save(str(folder / "tokenizer.json"))
    assert [trelliq.Tokenizer(folder).encode(text) for text in texts] == expected


def test_content_parts_and_empty_fields(folder):
    parts = [{"type": "text", "text": "the "}, {"type": "text", "text": "answer"}]
    assert rendered(folder, user(parts)) == rendered(folder, user("the answer"))
    set_template(folder, "{% for m in messages %}{{ m.content + '|' }}{{ 'tool_calls' in m }}{% endfor %}")
    messages = [{"role": "user", "content": "a", "tool_calls": None}, {"role": "a", "content": None, "tool_calls": []}]
    assert rendered(folder, messages) == "a|False|True"


def cyclic():
    message = {"role": "user", "content": "a"}
    message["self"] = message
    return [message]


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ("hello", "non-empty list"),
        ([], "non-empty list"),
        (user("a")[0], "non-empty list"),
        (["hello"], r"messages\[0\]"),
        ([{"content": "a"}], "role"),
        ([{"role": 1, "content": "a"}], "role"),
        ([{"role": "user"}], "content"),
        (user(5), "content"),
        (user("\ud800"), "surrogate"),
        (user(["a"]), r"\['content'\]\[0\]"),
        (user([{"type": "text"}]), "text"),
        (user([{"type": "image_url", "image_url": {"url": "picture.png"}}]), "LLM.prompt"),
        ([{"role": "user", "content": "a", "extra": object()}], "extra"),
        (cyclic(), "contains itself"),
    ],
)
def test_malformed_messages(plain_model, messages, words):
    with pytest.raises(trelliq.ArgumentError, match=words):
        trelliq.Tokenizer(plain_model).encode_chat(messages)


@pytest.mark.parametrize("argument", [{"tools": [len]}, {"template_vars": []}, {"template_vars": {"messages": []}}])
def test_malformed_template_arguments(plain_model, argument):
    with pytest.raises(trelliq.ArgumentError, match=next(iter(argument))):
        trelliq.Tokenizer(plain_model).encode_chat(CHAT, **argument)


@pytest.mark.parametrize(
    ("template", "error", "words"),
    [
        (None, trelliq.CheckpointError, "no chat template"),
        (7, trelliq.CheckpointError, "tokenizer_config.json is damaged"),
        ("{% if %}", trelliq.CheckpointError, "tokenizer_config.json doesn't compile"),
        ("{{ raise_exception('Roles must alternate') }}", trelliq.ArgumentError, "refuses.*Roles must alternate"),
        ("{{ 1 / 0 }}", trelliq.ArgumentError, "ZeroDivisionError"),
        ("{{ messages.__class__.__mro__ }}", trelliq.ArgumentError, "SecurityError"),
        ("{{ messages.append(1) }}", trelliq.ArgumentError, "SecurityError"),
        ("{{ dict.update(messages[0], a=1) }}", trelliq.ArgumentError, "UndefinedError"),
    ],
)
def test_bad_template_fails_only_chat(folder, template, error, words):
    set_template(folder, template)
    tokenizer = trelliq.Tokenizer(folder)
    assert tokenizer.decode(tokenizer.encode("the"), skip_special_tokens=True) == "the"
    with pytest.raises(error, match=words):
        tokenizer.encode_chat(CHAT)


def test_namespace_cannot_pose_as_a_protocol(folder):
    set_template(folder, "{{ namespace(__html__=strftime_now) is escaped }}")
    assert rendered(folder) == "False"


def test_text_is_split_as_tokenizer_json_says(hub_folder):
    text = "Steps:\n\n1.  2024"
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(hub_folder)
    assert trelliq.Tokenizer(hub_folder).encode(text) == reference.encode(text)
