"""Permissions, concurrent runs, signals, resource exhaustion, and the overlap of reading and writing."""

import errno
import os
import signal
import stat
import threading
import weakref

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from fastdenoise.images.codecs.png import PngFile
from fastdenoise.images.codecs.tiff import TiffFile
from fastdenoise.recipes.files import denoise_files
from tests.images.samples import RGB, denoise_file
from tests.images.support import Blur, create_pixels
from tests.images.test_refusals import WRITERS
from tests.support.processes import run_python

TIMEOUT_SECONDS = 60


class HookedBlur(Blur):
    """Calls `hook` with the index of each forward pass."""

    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def forward(self, x):
        output = super().forward(x)
        self.hook(len(self.shapes) - 1)
        return output


@pytest.fixture
def inputs(tmp_path):
    (directory := tmp_path / "in").mkdir()
    for name in "abc":
        Image.fromarray(RGB).save(directory / f"{name}.png")
    return directory


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_results_and_the_report_are_no_more_readable_than_their_inputs(inputs, tmp_path):
    for name, mode in zip("abc", (0o600, 0o640, 0o777), strict=True):
        (inputs / f"{name}.png").chmod(mode)
    previous_umask = os.umask(0o022)
    try:
        outcomes = denoise_files(inputs, tmp_path / "out", Blur(), report=tmp_path / "report.html")
    finally:
        os.umask(previous_umask)
    assert [get_mode(outcome.target) for outcome in outcomes] == [0o600, 0o640, 0o644]
    assert get_mode(tmp_path / "report.html") == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="changing to any group needs root")
def test_group_access_follows_the_group_of_the_input(inputs, monkeypatch):
    def refuse_chown(*_):
        raise PermissionError

    (path := inputs / "a.png").chmod(0o640)
    os.chown(path, -1, 4321)
    assert denoise_file(path).target.stat().st_gid == 4321
    monkeypatch.setattr(os, "chown", refuse_chown)
    assert get_mode(denoise_file(path).target) == 0o600


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_result_that_another_run_writes_meanwhile_is_not_replaced(inputs, tmp_path, monkeypatch, has_hard_links):
    def refuse_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse_link)
    other_result = tmp_path / "out" / "a.png"
    outcomes = denoise_files(
        inputs, tmp_path / "out", HookedBlur(lambda index: index or other_result.write_text("other"))
    )
    assert "pass --overwrite" in outcomes[0].error
    assert (other_result.read_text(), list_names(tmp_path / "out")) == ("other", ["a.png", "b.png", "c.png"])


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_running_out_of_memory_names_the_file_and_continues(inputs, tmp_path, allocate):
    outcomes = denoise_files(inputs, tmp_path / "out", HookedBlur(lambda index: index == 1 and allocate(2**55)))
    assert [outcome.error for outcome in outcomes] == [None, f"{inputs / 'b.png'}: out of memory", None]
    assert list_names(tmp_path / "out") == ["a.png", "c.png"]


def test_ctrl_c_in_a_stack_leaves_only_the_earlier_result(tmp_path):
    def interrupt(index):
        if index == 3:
            raise KeyboardInterrupt

    tifffile.imwrite(path := tmp_path / "a.tif", create_pixels(5, 20, 30))
    earlier = denoise_file(path, strength=0.5).target.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        denoise_file(path, HookedBlur(interrupt))
    assert [file.read_bytes() for file in (tmp_path / "out").iterdir()] == [earlier]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_full_disk_fails_each_file_and_sigterm_leaves_no_temporary_file(tmp_path):
    (tmp_path / "in").mkdir()
    names = [name for name in WRITERS if name.startswith("a.")]
    for name in names:
        WRITERS[name](tmp_path / "in" / name)
    tifffile.imwrite(tmp_path / "stack.tif", create_pixels(5, 20, 30))
    script = f"""
import os, resource, signal, torch
from fastdenoise.recipes.files import denoise_files
os.chdir({str(tmp_path)!r})
signal.alarm({TIMEOUT_SECONDS})  # a writer that hangs cannot be interrupted from Python
resource.setrlimit(resource.RLIMIT_FSIZE, (300, -1))
print(sum("File too large" in outcome.error for outcome in denoise_files("in", "out", torch.nn.Identity())))
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))

class Terminating(torch.nn.Module):
    def forward(self, x):
        if names := os.listdir("out"):
            print(len(names), flush=True)
            os.kill(os.getpid(), signal.SIGTERM)
        return x

denoise_files("stack.tif", "out", Terminating())
"""
    process = run_python("-B", "-c", script, succeed=False)
    assert (process.returncode, process.stdout.split()) == (-signal.SIGTERM, [str(len(names)), "1"])
    assert list_names(tmp_path / "out") == []


def test_the_next_file_is_read_and_the_previous_one_written_while_the_network_runs(inputs, tmp_path, monkeypatch):
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def wait_in_method(method_name, file_name):
        method = getattr(PngFile, method_name)

        def wait_and_call(self, *arguments):
            if self.path.name == file_name:
                barrier.wait()
            return method(self, *arguments)

        monkeypatch.setattr(PngFile, method_name, wait_and_call)

    wait_in_method("_encode_file", "a.png"), wait_in_method("_decode_page", "c.png")
    outcomes = denoise_files(inputs, tmp_path / "out", HookedBlur(lambda index: index == 1 and barrier.wait()))
    assert [outcome.error for outcome in outcomes] == [None] * 3


@pytest.mark.parametrize(("max_overlapped_bytes", "max_other_pages"), [(10**6, 2), (100, 0)])
def test_few_pages_are_in_memory_and_large_ones_singly(tmp_path, monkeypatch, max_overlapped_bytes, max_other_pages):
    decode_plane, references, counts = TiffFile._decode_plane, [], []

    def count_and_decode(*arguments):
        counts.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(page := decode_plane(*arguments)))
        return page

    monkeypatch.setattr(TiffFile, "_decode_plane", count_and_decode)
    monkeypatch.setattr("fastdenoise.images.pipeline.MAX_OVERLAPPED_BYTES", max_overlapped_bytes)
    tifffile.imwrite(path := tmp_path / "a.tif", create_pixels(9, 20, 30))
    denoise_file(path)
    assert len(counts) == 9
    assert max(counts) <= max_other_pages
