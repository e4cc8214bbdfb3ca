"""What the tests of converting share."""

import json
import subprocess
from pathlib import Path

import numpy as np
from safetensors import safe_open

import tiny
import trelliq

# One layer, with every matrix in one block.
SMALLEST = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
QUICK = {"rows": 4, "row_tokens": 96, "progress": False}
IDS = np.random.default_rng(5).integers(tiny.VOCABULARY, size=(2, 64)).tolist()


def layout(folder):
    """The type and shape of each tensor."""
    found = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            parts = {name: file.get_slice(name) for name in list(file.keys())}
            found |= {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
    return found


def rates(folder):
    """The bits of each of the layers' matrices."""
    return {
        name: shape[2] / 16 for name, (_, shape) in layout(folder).items() if "layers." in name and "trellis" in name
    }


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_json(path):
    return json.loads(path.read_text())


def divergence(model, source, device="cpu", text=IDS):
    return trelliq.evaluate(model, source, text=text, device=device, progress=False).models[0].kl


def build_faults(folder):
    """The library to preload: see faults.c."""
    library = folder / "faults.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("faults.c"), "-ldl"], check=True)
    return library
