"""Readings of memory."""

import ctypes
import mmap
from pathlib import Path


def host_mib(process: int | str = "self") -> float:
    """The resident set."""
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def gpu_mib(device: str) -> float:
    """All that is in use on a GPU, by any process."""
    driver = ctypes.CDLL("libcuda.so.1")
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    failed = (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), int(device.partition(":")[2] or 0))
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    )
    if failed:
        raise SystemExit(f"The CUDA driver can't report its memory (error {failed}).")
    return (total.value - free.value) / 2**20
