"""The simulator reports planted faults, accepts their corrected forms, and keeps its modes and entry points."""

import json
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from tests.support.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


@triton.jit
def copy_kernel(source, target, shift, BLOCK: tl.constexpr):
    offsets = tl.multiple_of(tl.program_id(0) * BLOCK + shift, 16) + tl.arange(0, BLOCK)
    tl.store(target + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(source + offsets))


@triton.jit
def reverse_kernel(values, SYNCHRONIZE: tl.constexpr, BLOCK: tl.constexpr):
    loaded = tl.load(values + tl.arange(0, BLOCK))
    if SYNCHRONIZE:
        tl.debug_barrier()
    tl.store(values + BLOCK - 1 - tl.arange(0, BLOCK), loaded)


@triton.jit
def combine_in_last_block_kernel(source, partials, counter, total, ORDER: tl.constexpr, BLOCK_COUNT: tl.constexpr):
    columns = tl.arange(0, 128)
    offsets = tl.program_id(0) * 128 + columns
    tl.store(partials + offsets, 2 * tl.load(source + offsets))
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem=ORDER) == BLOCK_COUNT - 1:
        rows = tl.arange(0, BLOCK_COUNT)[:, None] * 128
        tl.store(total + columns, tl.sum(tl.load(partials + rows + columns[None, :], cache_modifier=".cg"), 0))
        tl.store(counter, 0)


def combine_in_last_block(source, order):
    partials, counter, total = torch.zeros_like(source), torch.zeros(1, dtype=torch.int32), torch.empty(128)
    combine_in_last_block_kernel[(len(source),)](source, partials, counter, total, order, len(source))
    return total, counter


def test_out_of_bounds_access_is_reported_with_its_source_line():
    with pytest.raises(RuntimeError, match=r"copy_kernel: out-of-bounds 16-byte global access, at \w+\.py:\d+"):
        copy_kernel[(2,)](torch.randn(2048), torch.empty(2048), 16, 1024)


def test_false_alignment_hint_is_reported():
    with pytest.raises(RuntimeError, match="misaligned 16-byte"):
        copy_kernel[(1,)](torch.randn(2048), torch.empty(2048), 3, 1024)


def test_faults_are_reported_in_tensors_too_large_for_the_race_check():
    source = torch.randn(2**21)
    copy_kernel[(1,)](source, target := torch.empty(1024), 2**21 - 1024, 1024)
    assert torch.equal(target, source[-1024:])
    with pytest.raises(RuntimeError, match="out-of-bounds"):
        copy_kernel[(1,)](source, target, 2**21 - 1020, 1024)
    with pytest.raises(RuntimeError, match="misaligned"):
        copy_kernel[(1,)](source, target, 3, 1024)


def test_pointers_into_one_workspace_are_checked_against_its_bounds():
    workspace = torch.randn(4096)
    copy_kernel[(1,)](workspace[1024:], workspace[3072:], 0, 1024)
    assert torch.equal(workspace[3072:], workspace[1024:2048])
    with pytest.raises(RuntimeError, match="out-of-bounds"):
        copy_kernel[(1,)](workspace[1024:], workspace[3076:], 0, 1024)


def test_race_between_blocks_is_reported():
    values = torch.randn(3072)
    with pytest.raises(RuntimeError, match="data race"):
        copy_kernel[(2,)](values, values, 1024, 1024)


def test_race_between_warps_is_reported_unless_a_barrier_orders_them():
    with pytest.raises(RuntimeError, match="data race"):
        reverse_kernel[(1,)](torch.randn(128), False, 128)
    reverse_kernel[(1,)](values := torch.arange(128.0), True, 128)
    assert torch.equal(values, torch.arange(128.0).flip(0))


def test_last_block_may_combine_partial_results_after_acquire_and_release():
    source = torch.randn(8, 128)
    total, counter = combine_in_last_block(source, "acq_rel")
    torch.testing.assert_close(total, 2 * source.sum(0))
    assert counter.item() == 0


@pytest.mark.parametrize("order", ["relaxed", "acquire", "release"])
def test_last_block_races_under_a_weaker_memory_order(order):
    with pytest.raises(RuntimeError, match="data race"):
        combine_in_last_block(torch.randn(8, 128), order)


def test_skip_kernels_leaves_the_output_unwritten(monkeypatch):
    monkeypatch.setenv("GPU_SIMULATOR_SKIP_KERNELS", "1")
    copy_kernel[(1,)](torch.ones(1024), target := torch.zeros(1024), 0, 1024)
    assert not target.any()


def test_run_profiles_a_command_outside_pytest(tmp_path):
    script, profile_path = tmp_path / "script.py", tmp_path / "profile.jsonl"
    script.write_text(
        "import torch\n"
        "from tests.ptx_simulator.test_self_check import copy_kernel\n"
        "copy_kernel[(300,)](torch.ones(300 * 1024), torch.empty(300 * 1024), 0, 1024)\n"
    )
    environment = {"TRITON_INTERPRET": "", "PYTHONPATH": ".", "GPU_SIMULATOR_PROFILE": str(profile_path)}
    run_python(Path(__file__).with_name("run"), sys.executable, script, **environment)
    (launch,) = map(json.loads, profile_path.read_text().splitlines())
    assert (launch["kernel"], launch["blocks"], launch["threads"]) == ("copy_kernel", 300, 128)
    assert (launch["l2_bytes"], launch["sector_efficiency"]) == (2 * 4 * 300 * 1024, 1)
    assert launch["registers"] >= 8
    assert launch["estimate_us"] == pytest.approx(1.5 + launch["l2_bytes"] / 3e6, abs=0.01)


def test_a_child_process_checks_the_bounds_of_tensors_older_than_its_triton_import():
    code = (
        "import torch; source, target = torch.ones(1024), torch.empty(1024)\n"
        "from tests.ptx_simulator.test_self_check import copy_kernel\n"
        "copy_kernel[(1,)](source, target, 16, 1024)"
    )
    assert "out-of-bounds" in run_python("-c", code, succeed=False).stderr


def test_cpu_code_does_not_load_the_driver():
    code = (
        "import torch, triton; torch.compile(torch.sin)(torch.ones(3))\n"
        "print(torch.cuda.is_available(), 'libcuda.so.1' in open('/proc/self/maps').read())"
    )
    assert run_python("-c", code).stdout == "False False\n"
