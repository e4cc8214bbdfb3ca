"""Random EXL3 matrices, 4-bit mul1, and the weights that they stand for."""

import numpy as np
import torch

BLOCK = 128


def _decode(trellis):
    """[inputs / 16, outputs / 16, 64] words to [inputs, outputs] values."""
    down, across, _ = trellis.shape
    nibbles = (trellis.view("<u4")[..., None] >> np.arange(28, -1, -4, dtype=np.uint32) & 15).reshape(down, across, 256)
    states = sum(np.roll(nibbles, back, axis=-1) << 4 * back for back in range(4))
    sums = (states * np.uint32(0x83DCD12D)).view(np.uint8).reshape(down, across, 256, 4).sum(axis=-1)
    scale, offset = np.uint16([0x1EEE, 0xC931]).view(np.float16).astype(float)
    values = (sums + 1024) * scale + offset
    # A value's place in its tile is that of a tensor core's operand.
    return values.reshape(down, across, 8, 4, 2, 2, 2).transpose(0, 5, 3, 6, 1, 4, 2).reshape(16 * down, 16 * across)


def _rotate(rows):
    hadamard = np.ones((1, 1))
    while len(hadamard) < BLOCK:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard) / 2**0.5
    return (rows.reshape(-1, BLOCK) @ hadamard).reshape(rows.shape)


def random_linear(random, inputs, outputs):
    """The tensors of a linear layer by their endings, padded, and its float32 weights [outputs, inputs]."""
    padded_inputs, padded_outputs = (size + -size % BLOCK for size in (inputs, outputs))
    trellis = random.integers(-(2**15), 2**15, (padded_inputs // 16, padded_outputs // 16, 64), np.int16)
    suh = random.normal(0, inputs**-0.5, padded_inputs).astype(np.float16)
    svh = random.choice([-1, 1], padded_outputs).astype(np.float16)
    weights = _rotate((_rotate(_decode(trellis)) * svh).T) * suh
    tensors = {"trellis": trellis, "suh": suh, "svh": svh, "mul1": np.int32([0])}
    return {end: torch.tensor(array) for end, array in tensors.items()}, torch.tensor(
        weights[:outputs, :inputs]
    ).float()
