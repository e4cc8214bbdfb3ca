"""Starting, watching and stopping a server."""

import re
import signal
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

import scripted
from serving import CHAT, Server, eventually, read
from support import assert_one_error, run_cli, user


def test_mistakes_show_before_the_model_loads(server):
    assert_one_error(run_cli("serve", "./absent", "--port", server.port), "in use", "--port")
    assert_one_error(run_cli("serve"), "Name a model")
    assert_one_error(run_cli("serve", "./absent", "--tool-format", "x"), "hermes")
    assert_one_error(run_cli("serve", "./absent", "--template-vars", '{"messages": 1}'), "'messages'")
    assert_one_error(run_cli("serve", "--models-dir", ".", "--admin-key", "k", "--port", 0, "--cache", "zz"), "zz")
    assert_one_error(run_cli("serve", "./absent", "--allow-origin", "example.org"), "http://", status=2)


def test_a_line_has_timings_and_no_text(server):
    answer = server.chat("#think SECRET", stop="SECRET")
    usage = answer.json["usage"]
    line = server.logged(f"{answer.headers['X-Request-Id']} (.*)")[1]
    assert re.fullmatch(
        rf"POST {CHAT} 200 seconds=\S+ prompt={usage['prompt_tokens']} cached=\d+ "
        rf"reply={usage['completion_tokens']} first_token=\S+ tokens_per_second=\S+",
        line,
    )
    server.chat("Hello", regex_pattern="(SECRET").refuses(400, "SECRET")
    answer = server.get("/a%0Aforged%1B?key=SECRET", {"Authorization": "Bearer SECRET"})
    assert server.logged(f"{answer.headers['X-Request-Id']} (.*)")[1].startswith("GET /a%0Aforged%1B 404")
    assert "SECRET" not in "".join(server.lines)


def test_metrics_count(server):
    def sample():
        server.wait_until_idle()
        families = text_string_to_metric_families(server.get("/metrics").text)
        return {(item.name, *item.labels.values()): item.value for family in families for item in family.samples}

    before = sample()
    usage = server.chat("Hello", n=2).json["usage"]
    server.get("/never/a/label")
    growth = {key: value - before.get(key, 0) for key, value in sample().items()}
    assert growth["trelliq_requests_total", CHAT, "200"] == growth["trelliq_requests_total", "none", "404"] == 1
    assert growth[("trelliq_prompt_tokens_total",)] == usage["prompt_tokens"]
    assert growth[("trelliq_generated_tokens_total",)] == usage["completion_tokens"]
    assert not any(name.endswith("_created") for name, *_ in growth)
    assert growth[("trelliq_first_token_seconds_count",)] == 1


def test_options_and_pings(scripted_folder):
    options = ["--name", "mine", "--template-vars", '{"enable_thinking": true}', "--max-sequences", 1, "--quiet"]
    prelude = "from trelliq._server import events; events._PING_SECONDS = 0.01"
    with Server(scripted_folder, *options, prelude=prelude) as server:
        reply = server.chat("Hello").json
        assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("mine", scripted.ANSWER)
        assert server.chat("Hello", enable_thinking=False).json["choices"][0]["message"]["content"] == scripted.PLAIN

        first = server.open("POST", CHAT, {"messages": user("#endless"), "max_tokens": 30000})
        eventually(lambda: server.metric("running"))
        with server.open("POST", CHAT, {"messages": user("Hello"), "stream": True}).getresponse() as waiting:
            assert b": ping\n" in iter(waiting.readline, b"")
            first.close()
            assert waiting.read().endswith(b"data: [DONE]\n\n")
    assert CHAT not in "".join(server.lines)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish_and_then_tells_the_rest(scripted_folder, number):
    seconds = 1 if number == signal.SIGTERM else 1000
    with Server(scripted_folder, "--shutdown-seconds", seconds, "--admin-key", "boss", key="boss") as server:
        endless = {"messages": user("#endless"), "max_tokens": 30000, "n": 8, "stream": True}
        long = server.open("POST", CHAT, endless | {"stream": False})
        # Its body is still to come when the signal does.
        body = b'{"messages": [{"role": "user", "content": "Hello"}]}'
        short = server.open("POST", CHAT, b"", {"Content-Length": str(len(body))})
        eventually(lambda: server.metric("queue_length") == 9)
        if number == signal.SIGTERM:
            loading = server.open("POST", "/v1/model/load", {"model_name": "scripted"})
            eventually(lambda: server.get("/health").json["model"] == "changing")
        server.process.send_signal(number)
        server.logged("Shutting down")
        if number == signal.SIGINT:
            short.send(body)
            assert read(short).json["choices"][0]["message"]["content"] == scripted.PLAIN
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", server.port))
            server.process.send_signal(number)
        else:
            assert "shutting down" in read(loading).events[-1]["error"]["message"]
        read(long).refuses(503, "shutting down")
        server.process.wait()
        short.close()
