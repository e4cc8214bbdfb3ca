"""Bodies as clients send them, and what is too much."""

import asyncio
import json
import socket
import threading

import pytest

import scripted
import trelliq
from serving import CHAT, COMPLETE, Server, eventually, read
from support import TIMEOUT, user
from trelliq._server import bodies
from trelliq._server.openai.logprobs import aside_if_long

_ENDLESS = {"messages": user("#endless"), "max_tokens": 30000, "stream": True}


@pytest.fixture(scope="module")
def small(scripted_folder):
    limits = ["--max-body-mib", 1, "--max-queue", 4, "--max-images", 2]
    prelude = "from trelliq._server import settings; settings.STALL_SECONDS = settings.IDLE_SECONDS = 1"
    with Server(scripted_folder, *limits, prelude=prelude) as server:
        yield server


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "application/json; charset=utf-8"])
def test_json_is_read_however_it_was_saved(server, encoding, kind):
    body = json.dumps({"prompt": "Café", "echo": True, "max_tokens": 0}, ensure_ascii=False).encode(encoding)
    assert server.post(COMPLETE, body, {"Content-Type": kind}).json["choices"][0]["text"] == "Café"


def test_half_an_emoji_is_replaced(server):
    assert server.complete("🙂\ud83d", echo=True, max_tokens=0).json["choices"][0]["text"] == "🙂\ufffd"


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"top_p": NaN}', b'{"n": %s}' % (b"9" * 9000)],
    ids=lambda body: body[:12],
)
def test_what_is_not_json(server, body):
    assert server.post(COMPLETE, body).refuses(400)["code"] == "invalid_json"


def test_unknown_routes(server):
    server.get("/v1/absent").refuses(404, "/docs")
    assert server.get(CHAT).status == 405


def test_slips_in_a_base_url_are_forgiven(server):
    for path in ("//v1/models/", "/models", "/v1/v1/models"):
        assert server.get(path).json["data"][0]["id"] == "scripted"
    assert server.get("/v1/props").json == server.get("/props").json
    assert server.get("/").text == server.get("/docs").text
    assert server.post("/v1/v1/messages", {}).json["type"] == "error"


def test_body_size(small):
    body = json.dumps({"messages": user("x" * (1 << 20))}).encode()
    small.post(CHAT, body).refuses(413, "1,048,576")
    small.post(CHAT, iter([body[:1000], body[1000:]])).refuses(413, "1,048,576")
    small.post(CHAT, b"", {"Content-Length": str(1 << 40)}).refuses(413)
    small.post(CHAT, b"{", {"Content-Length": "10"}).refuses(408)
    small.wait_until_idle()


def test_nesting_and_counts(server):
    def nested(depth):
        return server.post(CHAT, b'{"messages": [{"role": "user"}], "x": %s%s}' % (b"[" * depth, b"]" * depth))

    assert nested(bodies.MAX_DEPTH - 1).status == 200
    for depth in (bodies.MAX_DEPTH, 100_000):
        nested(depth).refuses(400, "nested")
    server.chat([{}] * bodies.MAX_CONTAINERS).refuses(413, "objects")
    server.complete([0] * (bodies.MAX_COMMAS + 2)).refuses(413, "commas")
    server.chat("Hello", stop=[0.5] * 100_000).refuses(400, "stop[0]")


def test_a_prompt_far_beyond_the_context(server):
    for answer in (server.chat("word " * 4_000_000), server.complete("word " * 4_000_000)):
        assert answer.refuses(400, "about", "200000", "holds 32768")["code"] == "context_length_exceeded"


def test_choices_and_images(server, small):
    server.chat("Hello", n=129).refuses(400, "128")
    small.complete(["a", "b", "c"], n=2).refuses(400, "6 replies", "4")
    small.chat(user([{"type": "image_url", "image_url": "data:,"}] * 3)).refuses(400, "3 images", "--max-images")


def test_a_full_queue_asks_to_wait(small):
    held = small.open("POST", CHAT, _ENDLESS | {"n": 3, "stream": False})
    eventually(lambda: small.metric("running") == 3)
    answer = small.chat("Hello", n=2)
    answer.refuses(429, "queue")
    assert answer.headers["Retry-After"] == "1"
    assert small.chat("Hello").status == small.get("/health").status == 200
    held.close()
    small.wait_until_idle()
    assert small.chat("Hello", n=4).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped_and_stalls_nobody(small, stream):
    large = {"max_tokens": 1500, "top_logprobs": 100, "stream": stream}
    stalled = small.open("POST", CHAT, _ENDLESS | large, receive_buffer=4096)
    eventually(lambda: small.metric("queue_length"))
    assert small.chat("Hello").json["choices"][0]["message"]["content"] == scripted.PLAIN
    small.wait_until_idle()
    with pytest.raises(Exception, match=r"reset|IncompleteRead"):
        read(stalled)


def test_a_late_reader_gets_everything(server):
    late = server.open("POST", CHAT, _ENDLESS | {"max_tokens": 600, "top_logprobs": 100}, receive_buffer=4096)
    eventually(lambda: server.metric("queue_length"))
    eventually(lambda: not server.metric("used_pages"))
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in read(late).events) == "tick tock " * 300


@pytest.mark.parametrize(("tokens", "is_aside"), [(1, False), (100, True)])
def test_many_log_probabilities_are_written_beside_the_streams(scripted_folder, tokens, is_aside):
    with trelliq.load(scripted_folder, "cpu", context=256, threads=1) as llm:
        long_reply = llm.chat(user("#endless"), max_tokens=tokens, top_logprobs=20)
        long_prompt = llm.generate([5] * tokens, max_tokens=0, top_logprobs=20, prompt_logprobs=True)
    for reply in (long_reply, long_prompt):
        assert (asyncio.run(aside_if_long([reply], threading.get_ident)) != threading.get_ident()) == is_aside


def test_connections_without_a_whole_request_are_closed(small):
    silent, partial, served = (socket.create_connection(("127.0.0.1", small.port), TIMEOUT) for _ in range(3))
    half = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
    with silent, partial, served:
        partial.sendall(half)
        served.sendall(half + b"\r\n")
        answer = b""
        while not answer.endswith(b"}"):
            answer += served.recv(4096)
        served.sendall(half)
        assert silent.recv(1) == partial.recv(1) == served.recv(1) == b""
