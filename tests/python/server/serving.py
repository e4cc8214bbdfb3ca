"""Real server processes on loopback, and a plain client for them."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

from support import COMMAND, TIMEOUT, user

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        """The data of a stream, but for [DONE]."""
        lines = [line.removeprefix("data: ") for line in self.text.split("\n") if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]

    def refuses(self, status, *words):
        assert self.status == status, self.text
        for word in words:
            assert word in self.json["error"]["message"]
        return self.json["error"]


class Server:
    def __init__(self, *arguments, key=None, env=None, prelude=None):
        """`key` is what its client sends. `prelude` is Python to run in the process first."""
        script = f"{prelude}\nimport sys, trelliq._cli\nsys.exit(trelliq._cli.main())"
        command = [sys.executable, "-c", script] if prelude else COMMAND
        # Several run at once, and a tiny model gains nothing from threads.
        defaults = ["--port", "0", "--device", "cpu", "--threads", "1"]
        inherited = {name: value for name, value in os.environ.items() if not re.fullmatch("TRELLIQ_.*_KEY", name)}
        self.process = subprocess.Popen(
            [*command, "serve", *defaults, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            env=inherited | (env or {}),
        )
        self.key = key
        self.lines = []
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()
        self.port = int(self.logged(r"Listening on http://.*:(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def _read_log(self):
        with self.process.stderr as stream:
            self.lines.extend(stream)

    def logged(self, pattern):
        def find():
            is_over = not self._reader.is_alive()
            found = re.search(pattern, "".join(self.lines))
            assert found or not is_over, "".join(self.lines)
            return found

        return eventually(find)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        try:
            return self.process.wait(TIMEOUT)
        finally:
            self.process.kill()
            self._reader.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        status = self.stop()
        log = "".join(self.lines)
        assert status == 0, log
        assert "Traceback" not in log
        assert "met a bug" not in log

    def open(self, method, path, body=None, headers=None, *, receive_buffer=None):
        """Sends a request, and gives its connection. A header that is None isn't sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        if receive_buffer is not None:
            connection.sock = socket.socket()
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            connection.sock.connect(("127.0.0.1", self.port))
        headers = {"Content-Type": "application/json", "Authorization": self.key and f"Bearer {self.key}"} | (
            headers or {}
        )
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, data, {name: value for name, value in headers.items() if value is not None})
        return connection

    def ask(self, method, path, body=None, headers=None):
        return read(self.open(method, path, body, headers))

    def get(self, path, headers=None):
        return self.ask("GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return self.ask("POST", path, body, headers)

    def chat(self, messages, **fields):
        return self.post(CHAT, {"messages": user(messages) if isinstance(messages, str) else messages, **fields})

    def complete(self, prompt, **fields):
        return self.post(COMPLETE, {"prompt": prompt, **fields})

    def metric(self, name):
        return float(re.search(rf"^(?:trelliq_)?{re.escape(name)} (.*)$", self.get("/metrics").text, re.MULTILINE)[1])

    def wait_until_idle(self):
        eventually(lambda: not any(self.metric(name) for name in ("queue_length", "running", "waiting", "used_pages")))


def read(connection):
    try:
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def eventually(condition):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never came to pass."
        time.sleep(0.01)
    return result
