"""Requests made from the OpenAPI schema, valid and not, never meet a server error."""

import os
import subprocess
import sys

import pytest

from serving import Server

EXAMPLES = os.environ.get("TRELLIQ_FUZZ_EXAMPLES", "8")


@pytest.mark.parametrize("is_admin", [False, True])
def test_no_server_error(fixtures, tmp_path, is_admin):
    options = ["--context", 64, "--cache-tokens", 4096, "--admin-key", "boss", "--models-dir", tmp_path, "--quiet"]
    # Without a model, 503 is the right answer.
    routes = ["--include-path-regex", "/v1/(model/load|download)"] if is_admin else []
    with Server(fixtures / "qwen3_5", *options, env={"HF_HUB_OFFLINE": "1"}) as server:
        command = [
            *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"),
            *("run", f"{server.url}/openapi.json", *routes, "--header", f"x-admin-key: {'boss' if is_admin else 'no'}"),
            *("--checks", "not_a_server_error,response_schema_conformance", "--phases", "fuzzing"),
            *("--max-examples", EXAMPLES, "--seed", "0", "--generation-database", "none"),
            *("--suppress-health-check", "all", "--no-color"),
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        server.wait_until_idle()
