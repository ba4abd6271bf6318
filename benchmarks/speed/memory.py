"""The resident memory of this process. Needs Linux with glibc."""

import ctypes
import re
from pathlib import Path


def get_peak_megabytes() -> float:
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6


def reset_peak_memory() -> float:
    """Lowers the peak to the memory in use, and returns that in megabytes."""
    ctypes.CDLL(None).malloc_trim(0)  # or later allocations would reuse memory that is already counted
    Path("/proc/self/clear_refs").write_text("5")
    return get_peak_megabytes()
