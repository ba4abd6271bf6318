"""Builds the simulator's libraries on first use, into a cache that all processes share."""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).resolve().parent / "csrc"
CXX = ["g++", "-std=c++20", "-fPIC", "-fvisibility=hidden"]
# Contraction would change the rounding of simulated instructions. The other flags let the lane loops vectorize.
DRIVER_FLAGS = ["-O2", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"]
DRIVER_FLAGS += ["-fno-trapping-math", "-fvect-cost-model=dynamic"]


def get_cache_directory():
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("GPU_SIMULATOR_CACHE") or user_cache / "fastdenoise" / "ptx_simulator")


def run_compiler(*command):
    """Returns the compiler's diagnostics."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{' '.join(result.args)} exited with status {result.returncode}:\n{result.stderr}")
    return result.stdout + result.stderr


def run_compilers(commands):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda command: run_compiler(*command), commands))


def build_cached(name, sources, settings, build):
    """Returns the path of the file `name`, calling `build(path)` once for each content of `sources` and `settings`."""
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    directory = get_cache_directory() / f"{name.partition('.')[0]}-{digest.hexdigest()[:16]}"
    if not (directory / name).exists():
        (directory / "partial").mkdir(parents=True, exist_ok=True)
        with (directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (directory / name).exists():
                build(directory / "partial" / name)
                (directory / "partial" / name).rename(directory / name)
            shutil.rmtree(directory / "partial", ignore_errors=True)
    return directory / name


@functools.cache
def build_allocation_tracker():
    def build(path):
        run_compiler(*CXX, "-O2", "-shared", f"-Wl,-soname,{path.name}", sources[0], "-o", path)

    sources = [SOURCE_DIRECTORY / "allocations.cpp", SOURCE_DIRECTORY / "allocations.h"]
    return build_cached("liballocations.so", sources, CXX, build)


@functools.cache
def build_driver():
    tracker = build_allocation_tracker()
    sources = sorted(set(SOURCE_DIRECTORY.glob("*.cpp")) - {SOURCE_DIRECTORY / "allocations.cpp"})

    def build(path):
        objects = {source: path.with_name(f"{source.stem}.o") for source in sources}
        run_compilers([*CXX, *DRIVER_FLAGS, "-c", source, "-o", output] for source, output in objects.items())
        link_flags = "-shared", f"-Wl,-soname,{path.name}", f"-Wl,-rpath,{tracker.parent}"
        run_compiler(*CXX, *link_flags, *objects.values(), tracker, "-o", path)

    cpu_flags = re.search(r"^flags.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]  # for -march=native
    settings = CXX, DRIVER_FLAGS, cpu_flags, tracker
    return build_cached("libcuda.so.1", [*sources, *SOURCE_DIRECTORY.glob("*.h")], settings, build)
