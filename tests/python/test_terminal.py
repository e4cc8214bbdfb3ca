"""`trelliq chat` on a pseudo-terminal."""

import json
import os
import re
import select
import subprocess
import sys

import pytest

import trelliq
from support import COMMAND, TIMEOUT, edit_json, user

CTRL_C, CTRL_D, LEFT, UP = "\x03", "\x04", "\x1b[D", "\x1b[A"
# Ctrl-C only becomes a signal on a process's controlling terminal.
TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, *arguments):
        self.screen, child = os.openpty()
        self.unread = b""
        self.process = subprocess.Popen(
            [sys.executable, "-c", TAKE_TERMINAL, *COMMAND, "chat", *map(str, arguments)],
            stdin=child,
            stdout=child,
            stderr=child,
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        )
        os.close(child)

    def read_until(self, pattern):
        """Consumes the output up to a match, and returns the match."""
        while not (match := re.search(pattern, self.unread, re.DOTALL)):
            assert select.select([self.screen], [], [], TIMEOUT)[0], self.unread
            try:
                self.unread += os.read(self.screen, 65536)
            except OSError:
                pytest.fail(f"The process ended before {pattern}: {self.unread}")
        self.unread = self.unread[match.end() :]
        return match

    def type(self, keys):
        self.read_until(rb"\x1b\[\?2004h.*>")  # The editor turns on bracketed paste, then draws its prompt.
        self.press(keys)

    def press(self, keys):
        os.write(self.screen, keys.encode())

    def prompt_tokens(self):
        return int(self.read_until(rb"\[(\d+) prompt tokens").group(1))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)


@pytest.fixture
def talker(folder):
    """A model with no end token."""
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", drop=["eos_token"])
    return folder


def test_ctrl_c_stops_the_reply_and_not_the_program(talker):
    with Terminal(talker, "--context", 2**20, "--temperature", 5) as terminal:
        for _ in range(2):
            terminal.type("hello\r")
            terminal.read_until(rb"\x1b\[\?2004l.{300}")
            terminal.press(CTRL_C)
        terminal.type("half a line" + CTRL_C)
        terminal.type(CTRL_D)
        assert terminal.process.wait(TIMEOUT) == 0


def test_history_editing_and_clearing(talker):
    tokenizer = trelliq.Tokenizer(talker)
    system = [{"role": "system", "content": "Be brief."}]
    first = len(tokenizer.encode_chat([*system, *user("the answer")]))
    with Terminal(talker, "--context", 512, "--max-tokens", 4, "--seed", 0, "-s", "Be brief.") as terminal:
        terminal.type(f"the answr{LEFT}e\r")
        assert terminal.prompt_tokens() == first
        terminal.type("/clear\r")
        terminal.read_until(rb"cleared")
        terminal.type("")
        terminal.press(UP + UP)
        terminal.read_until(rb"the answer")
        terminal.press("\r")
        assert terminal.prompt_tokens() == first
        terminal.type("the answer\r")
        assert terminal.prompt_tokens() > first
        terminal.type("/exit\r")
        assert terminal.process.wait(TIMEOUT) == 0


def test_conversation_outgrows_the_context(talker):
    with Terminal(talker, "--context", 100, "--max-tokens", 4, "--seed", 0) as terminal:
        terminal.type("z" * 120 + "\r")
        terminal.read_until(rb"error: [^\n]*100")
        terminal.type("z" * 50 + "\r")
        alone = terminal.prompt_tokens()
        terminal.type("z" * 50 + "\r")
        terminal.read_until(rb"oldest 1 exchange will be forgotten")
        assert terminal.prompt_tokens() == alone


def test_pictures(fixtures, tmp_path):
    model, dragged = fixtures / "qwen3_5", tmp_path / "my photo.png"
    dragged.write_bytes((model / "image.png").read_bytes())
    question = json.loads((model / "image.json").read_text())
    with Terminal(model, "--context", 256, "--max-tokens", 2, "--image", dragged) as terminal:
        terminal.type(question["question"] + "\r")
        assert terminal.prompt_tokens() == question["prompt_tokens"]
        terminal.type("/image absent.png\r")
        terminal.read_until(rb"error: 'absent.png'")
        terminal.type(f"/image '{dragged}' \r")
        terminal.read_until(rb"this image, of 24 tokens")
        dragged.unlink()
        terminal.type(question["question"] + "\r")
        assert terminal.prompt_tokens() > 2 * question["prompt_tokens"]


def test_bad_option_ends_the_program_before_the_first_turn(talker):
    with Terminal(talker, "--context", 256, "--top-p", 2) as terminal:
        terminal.read_until(rb"error: top_p")
        assert terminal.process.wait(TIMEOUT) == 1


def test_model_cannot_send_control_characters(talker):
    with trelliq.load(talker, "cpu", context=2048) as llm:
        said = llm.chat(user("a"), temperature=50, seed=0, max_tokens=1500).text
    assert {"\x1b", "\x07", "\r", "["} <= set(said)
    options = ["--device", "cpu", "--context", 2048, "--temperature", 50, "--seed", 0, "--max-tokens", 1500]
    with Terminal(talker, "-q", "-p", "a", *options) as terminal:
        harmless = re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", said) + "\n"
        terminal.read_until(b"^" + re.escape(harmless.replace("\n", "\r\n").encode()) + b"$")
        assert terminal.process.wait(TIMEOUT) == 0
