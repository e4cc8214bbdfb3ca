"""Tiny models with a chat template of the test's choice, and the means to look at what a turn asks of them."""

import re

import numpy as np
from reading import gathered, parts_of
from spellings import FORECAST, SPELLINGS, TOOLS, answer, thought

import scripted
import trelliq
from support import user
from trelliq._turns import Dialogue, Tool, Turn

END = "<|im_end|>"
LISTED = [Tool(name=name, description=f"Gives the {name}.", parameters=schema) for name, schema in TOOLS.items()]
# Real vocabularies have tokens that reach across the end of a marker.
_PIECES = [">\n", ">x", '>{"', '"}', "}}", "\n\n", "</", '": "']


def template(calls="", *, checks="", opening="", content="m.content"):
    """ChatML. `calls` renders `m.tool_calls`, `checks` runs for each message, and `opening` begins the reply."""
    tools = "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}" if calls else ""
    return (
        tools + "{% for m in messages %}" + checks + "<|im_start|>{{ m.role }} {{ " + content + " }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant " + opening + "{% endif %}"
    )


def calls_in(name):
    """Jinja that writes calls of one string argument, made from the format's example."""
    spelling = SPELLINGS[name]
    without_days = r', "days": 3|,days:3|<[^<]*days[^3]*3\n?</[^>]*>\n'
    call = re.sub(without_days, "", spelling.forecast)
    fields = {"forecast": "c.function.name", "city": "key", "Oslo": "value"}
    parts = [fields.get(part, repr(part)) for part in re.split("(forecast|city|Oslo)", call)]
    return (
        f"{{{{ {spelling.start!r} }}}}{{% for c in m.tool_calls %}}"
        f"{{% for key, value in c.function.arguments.items() %}}{{{{ {' ~ '.join(parts)} }}}}{{% endfor %}}"
        f"{{{{ '' if loop.last else {spelling.gap!r} }}}}{{% endfor %}}{{{{ {spelling.end!r} }}}}"
    )


def markers_of(name):
    reasoning = re.findall(r"<[^<>]+>|\[[A-Z/]+\]", thought(name, "") + answer(name, ""))
    return list(dict.fromkeys(SPELLINGS[name].markers.split() + reasoning))


def called(*ids, arguments='{"city": "Oslo"}', **fields):
    function = {"name": FORECAST[0], "arguments": arguments}
    calls = [{"id": id_, "type": "function", "function": function} for id_ in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls, **fields}


def result(id_, content):
    return {"role": "tool", "tool_call_id": id_, "content": content}


class Talker:
    def __init__(self, folder, source, markers=(), special=False, tool_format=None, script=()):
        """After any prompt it says the tokens of the `script`, which must differ, and ends."""
        pieces = map(scripted.token_name, [*_PIECES, *(piece for piece in script if piece not in markers)])
        self.backend = scripted.byte_tokenizer(pieces, markers if special else (), () if special else markers)
        self.size = self.backend.get_vocab_size()
        states, logits = np.zeros(self.size, int), np.zeros((128, self.size))
        for state, piece in enumerate([*script, END]):
            logits[state, self.token(piece)] = 100
            states[self.token(piece)] = 0 if piece == END else state + 1
        scripted.save_table(folder, self.backend, source, states, logits)
        self.llm = trelliq.load(folder, "cpu", context=4096, threads=1)
        self.dialogue = Dialogue(self.llm, tool_format)

    def token(self, piece):
        added = self.backend.token_to_id(piece)
        return self.backend.token_to_id(scripted.token_name(piece)) if added is None else added

    def ids(self, messages, **fields):
        return self.dialogue.prompt(Turn(messages=messages, **fields)).token_ids

    def prompt(self, messages, **fields):
        return self.llm.tokenizer.decode(self.ids(messages, **fields))

    def plan(self, options=None, **fields):
        return self.dialogue.plan(Turn(**{"messages": user("Hi"), "tools": LISTED} | fields), options or {})

    def reply(self, options=None, **fields):
        planned = self.plan({"max_tokens": 200} | (options or {}), **fields)
        [reply] = planned.plan.complete(self.llm._engine)
        return gathered(parts_of(planned.parser(), [reply.text]))

    def rules(self, options=None, **fields):
        return Rules(self, self.plan(options, **fields))


class Rules:
    """What one turn lets a model write. It is asked as the engine asks."""

    def __init__(self, talker, planned):
        self._talker = talker
        self._planned = planned
        [self._restrictor] = planned.plan.restrictors

    def _allowed(self, reply):
        """After one more token than the last time, or none. It is None once the reply is complete."""
        answer = self._restrictor(max(len(reply) - 1, 0), reply[-1:])
        assert self._restrictor.failure is None
        mask, _, is_complete = answer
        return None if is_complete else int.from_bytes(mask, "little") if mask else -1

    def allow(self, *pieces):
        """Whether a reply may be this, and end. A piece in a list is one token."""
        talker, reply = self._talker, []
        for piece in [*pieces, END]:
            for token in map(talker.token, piece) if isinstance(piece, list) else talker.backend.encode(piece).ids:
                if (allowed := self._allowed(reply)) is None:
                    return piece == END
                if not allowed >> token & 1:
                    return False
                reply.append(token)
        return True

    def wander(self, rng, most=600):
        """Reads a reply of random tokens, or gives None if it doesn't end. It leans to those that close things."""
        talker, reply = self._talker, []
        spell = talker.llm.tokenizer._token_bytes
        ends = {talker.token(END), *self._planned.plan.settings.stop_tokens}
        weights = [30 if set(spell(token)) & set(b'"<>/]}\n,') else 1 for token in range(talker.size)]
        while (allowed := self._allowed(reply)) is not None:
            options = [token for token in range(talker.size) if allowed >> token & 1]
            [token] = rng.choices(options, [weights[token] for token in options])
            if token in ends:
                break
            reply.append(token)
            if len(reply) > most:
                return None
        text = b"".join(map(spell, reply)).decode(errors="replace")  # Reasoning may hold any bytes.
        return gathered(parts_of(self._planned.parser(), [text]))
