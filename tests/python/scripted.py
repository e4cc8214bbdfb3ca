"""A real, tiny Llama checkpoint whose replies are scripted. Its weights are a table of each token's successor.

    folder = scripted.save(tmp_path)    # then load or serve it; the context is 32,768 tokens

The template picks the script, and any sampling settings give the same reply:

    The conversation                                       The reply
    ends with a tool's result                              AFTER_RESULT
    has a last user message with "#think", or thinking on  THOUGHT as reasoning, then ANSWER. The template opens it
    ... with "#ponder"                                     THOUGHT, which the model opens, then the call of "#call"
    ... with "#call"                                       get_weather {"city": "Paris"}
    ... with "#parallel"                                   that, then get_time {"zone": "CET"}
    ... with "#preamble"                                   PREAMBLE, then the call of "#call"
    ... with "#quote"                                      QUOTE, which has JSON with a "name" key
    ... with "#split"                                      SPLIT, whose characters are split across tokens
    ... with "#stop"                                       STOP, where "EN" comes twice and only the second is "END"
    ... with "#endless"                                    "tick tock " until max_tokens
    is any other                                           PLAIN

With thinking off, "#think" gives PLAIN. Calls are in the Hermes format, and TOOLS describes them as OpenAI's chat does.
For a completion, end the prompt with `cue("split")` or the like. Where a grammar forces the model off its script, it
ends the reply as soon as it may, and its strings say "Paris".
"""

import itertools
import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PLAIN = "Hello there, friend."
THOUGHT = "Let me think."
ANSWER = "The answer is 42."
AFTER_RESULT = "It is sunny in Paris."
PREAMBLE = "I will look."
QUOTE = 'Send {"name": "get_weather", "arguments": {"city": "Rome"}} to it.'
SPLIT = "Café 🙂!"
STOP = "An ENTRY, the END and more."


def _tool(name, key):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    return {"type": "function", "function": {"name": name, "description": f"Takes a {key}.", "parameters": parameters}}


TOOLS = [_tool("get_weather", "city"), _tool("get_time", "zone")]

_END = "<|im_end|>"
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_CALL = ["<tool_call>", '\n{"name": "get_', 'weather", "arguments": {"ci', 'ty": "Par', 'is"}}\n', "</tool_call>", _END]
# A piece is one token and has one successor, so scripts that say the same and then part ways split it differently.
_SCRIPTS = {
    "plain": ["Hello", " there", ", friend", ".", _END],
    "think": ["Let me", " think.\n", "</think>", "\n\nThe", " answer", " is 42", ".", _END],
    "ponder": ["<think>", "\nLet", " me think.", "\n</think>\n\n", *_CALL],
    "call": _CALL,
    "parallel": [
        *['<tool_call>\n{"name": "get_weather", ', '"arguments": {"city": ', '"Paris"}}\n</tool', "_call>\n<tool_"],
        *['call>\n{"name": "get_time", "arguments": {"zo', 'ne": "CET"}}\n', "</tool_call>", _END],
    ],
    "preamble": ["I will", " look.\n", *_CALL],
    "result": ["It is", " sunny", " in Paris", ".", _END],
    "quote": ["Send ", '{"name":', ' "get_weather", "arguments"', ': {"city": "Rome"}}', " to it", ".", _END],
    "split": [b"Caf\xc3", b"\xa9 \xf0\x9f", b"\x99", b"\x82!", _END],
    "stop": ["An EN", "TRY,", " the E", "ND and", " more", ".", _END],
    "endless": ["tick ", "tock ", "tick "],
}
# What follows a token that has no successor, or whose successor is masked: the first of these that is allowed.
_OTHERWISE = [_END, "</tool_call>", "<tool_call>", 'Paris"', "}", "]", '"', ",", "1"]
_WIDTH = 128

_TEMPLATE = """\
{% set last = namespace(text='') %}
{% if tools %}<|im_start|>system
Call these between <tool_call> and </tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
{% if m.role == 'user' %}{% set last.text = m.content %}{% endif %}
<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content -}}
{% for call in m.tool_calls or [] %}<tool_call>
{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% set asked = namespace(name='think' if enable_thinking else 'plain') %}
{% for name in NAMES if '#' + name in last.text %}{% set asked.name = name %}{% endfor %}
{% if messages[-1].role == 'tool' %}<|result|>
{%- elif asked.name != 'think' %}<|{{ asked.name }}|>
{%- elif enable_thinking is false %}<|plain|>
{%- else %}{{ '<think>\\n' }}{% endif %}
{% endif %}""".replace("NAMES", repr(list(_SCRIPTS)))


def cue(name):
    """The token that starts a script."""
    return "\n" if name == "think" else f"<|{name}|>"


def byte_tokenizer(pieces=(), specials=(), markers=()):
    """Encodes text a byte at a time. Only a model can write the `pieces`, which are as `token_name` gives them."""
    names = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *pieces])
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", _END, *specials])
    tokenizer.add_tokens(list(markers))
    return tokenizer


def token_name(piece):
    invisible = [*range(33), *range(127, 161), 173]
    data = piece.encode() if isinstance(piece, str) else piece
    return "".join(chr(256 + invisible.index(byte) if byte in invisible else byte) for byte in data)


def save_table(folder, tokenizer, template, states, logits):
    """Saves a model for which `logits[states[token]]` follow a token. There may be 128 states."""
    size = tokenizer.get_vocab_size()
    square, ones = np.zeros((_WIDTH, _WIDTH)), np.ones(_WIDTH)
    weights = {
        "model.embed_tokens": np.eye(_WIDTH)[states],
        "model.norm": ones / _WIDTH**0.5,
        "lm_head": logits.T,
        "model.layers.0.input_layernorm": ones,
        "model.layers.0.post_attention_layernorm": ones,
        **{f"model.layers.0.self_attn.{name}_proj": square for name in "qkvo"},
        **{f"model.layers.0.mlp.{name}_proj": square for name in ("gate", "up", "down")},
    }
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer.token_to_id(_END),
    }
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"{name}.weight": np.ascontiguousarray(value, np.float16) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END, "chat_template": template}))
    return folder


def save(folder):
    cues = [cue(name) for name in _SCRIPTS if name != "think"]
    pieces = [piece for piece in itertools.chain(_OTHERWISE, *_SCRIPTS.values()) if piece not in [_END, *_MARKERS]]
    tokenizer = byte_tokenizer(map(token_name, pieces), cues, _MARKERS)
    successors = {}
    for name, script in _SCRIPTS.items():
        ids = [tokenizer.token_to_id(token_name(piece)) for piece in [cue(name), *script]]
        for token, successor in itertools.pairwise(ids):
            assert successors.setdefault(token, successor) == successor
    states = np.zeros(tokenizer.get_vocab_size(), int)
    logits = np.zeros((_WIDTH, len(states)))
    for rank, piece in enumerate(reversed(_OTHERWISE), 1):
        logits[:, tokenizer.token_to_id(token_name(piece))] = 40 * rank
    for state, (token, successor) in enumerate(successors.items(), 1):
        states[token] = state
        logits[state, successor] = 40 * (len(_OTHERWISE) + 1)
    return save_table(folder, tokenizer, _TEMPLATE, states, logits)
