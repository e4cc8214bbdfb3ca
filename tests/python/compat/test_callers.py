import asyncio
import subprocess
import sys

import callers
from support import TIMEOUT


def test_webui_with_torch(fixtures, device):
    assert "torch" in sys.modules  # The device fixture's model is made with it.
    callers.webui_session(fixtures, device)


def test_tabby_with_torch(fixtures, device):
    assert "torch" in sys.modules
    asyncio.run(asyncio.wait_for(callers.tabby_session(fixtures, device), TIMEOUT))


def test_both_without_torch(fixtures, device):
    command = [sys.executable, callers.__file__, fixtures, device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert (done.returncode, done.stderr) == (0, "")
