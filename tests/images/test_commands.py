import base64
import io
import os
import re
import unicodedata
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from fastdenoise import denoise
from fastdenoise.images import metrics
from fastdenoise.images.discovery import match_by_name
from fastdenoise.models.serialization import save_model
from fastdenoise.models.unet import FastUNet
from fastdenoise.recipes.evaluation import evaluate_folders
from fastdenoise.recipes.files import denoise_files
from tests.images.support import Blur, compute_blur, create_pixels, invoke
from tests.support.processes import run_python


@pytest.fixture(autouse=True)
def directory_with_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = FastUNet(widths=(4,))
    torch.nn.init.normal_(network.tail.weight, std=0.1)
    save_model(network, Path("model"))


def save_image(name, pixels=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pixels = create_pixels(12, 16, 3, seed=len(name)) if pixels is None else pixels
    Image.fromarray(pixels).save(name, **options)
    return pixels


def load_image(file):
    with Image.open(file) as image:
        return np.asarray(image)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in Path(directory).rglob("*")
        if path.is_file()
    }


def run_denoise(*arguments):
    return invoke("denoise", "--model", "model", *arguments)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        return [load_image(io.BytesIO(base64.b64decode(url.removeprefix("data:image/png;base64,")))) for url in sources]


def test_directories_keep_their_names_and_structure():
    names = ["A.PNG", "[bold]x[red] (1).png", "sub/café.tif", "what?a=1.webp", "n" * 250 + ".png"]
    images = {name: save_image(f"in/{name}", lossless=True) for name in names}
    for junk in ("Thumbs.db", ".DS_Store", "._A.jpg", "notes.txt"):
        Path("in", junk).write_text("junk")
    result = run_denoise("in", "-o", "out/new", "--strength", 0.5)
    assert (result.exit_code, result.stderr) == (0, "")
    assert set(read_files("out/new")) == set(names)
    for name, pixels in images.items():
        assert f"in/{name} -> out/new/{name}\n" in result.stdout
        np.testing.assert_array_equal(load_image(f"out/new/{name}"), denoise(pixels, "model", strength=0.5))
        assert not np.array_equal(load_image(f"out/new/{name}"), pixels)


def test_names_that_are_not_text_are_kept_and_print_escaped():
    save_image(os.fsdecode(b"in/\xe9/\xff\n.png"))
    result = run_denoise("in", "-o", "out", "--report", "report.html")
    assert list(read_files("out")) == [os.fsdecode(b"\xe9/\xff\n.png")]
    assert r"in/\xe9/\xff\x0a.png" in result.stdout
    assert r"in/\xe9/\xff\x0a.png" in Page("report.html").text


def test_a_shell_pattern_may_match_other_files_and_one_file_twice():
    save_image("in/a.png")
    for junk in ("in/Thumbs.db", "in/._a.png"):
        Path(junk).write_text("junk")
    result = run_denoise("in/a.png", "in/Thumbs.db", "in/._a.png", "in/../in", "-o", "out")
    assert (result.exit_code, list(read_files("out"))) == (0, ["a.png"])
    assert "skipped in/Thumbs.db" in result.stderr


def test_every_image_that_is_not_written_is_listed_with_its_reason():
    for name in "a.png", "b.dng", "c.png_original", "d", ".e.png":
        save_image(f"in/{name}", format="TIFF")
    Path("in/f.HEIC").touch(), Path("in/g").symlink_to("..")
    result = run_denoise("in", "-o", "out")
    assert (result.exit_code, set(read_files("out"))) == (1, {"a.png", "d"})
    reasons = (
        "e.png: a hidden file",
        "g: a link",
        "b.dng: camera raw",
        "original: unknown extension",
        "HEIC: HEIC",
        "3 of 5",
    )
    for line, reason in zip(result.stderr.splitlines(), reasons, strict=True):
        assert reason in line


def test_broken_files_are_named_and_the_others_are_done():
    save_image("in/z.png")
    Path("in/a.jpg").write_text("<html>")
    Path("in/b.png").symlink_to("nowhere")
    result = run_denoise("in", "-o", "out")
    assert (result.exit_code, list(read_files("out"))) == (1, ["z.png"])
    assert result.stderr.splitlines() == [
        "error: in/a.jpg: not a PNG, JPEG, TIFF, WebP, AVIF, JPEG XL, BMP or EXR image",
        "error: in/b.png: No such file or directory",
        "error: 2 of 3 images not written",
    ]


@pytest.mark.parametrize("inputs", [("day/one", "night"), ("day/one/a.png", "night/a.png")])
def test_inputs_with_one_name_do_not_collide(inputs):
    images = {name: save_image(name) for name in ("day/one/a.png", "night/a.png")}
    denoise_files(inputs, "out", Blur())
    for name, pixels in images.items():
        np.testing.assert_allclose(load_image(f"out/{name}"), compute_blur(pixels), atol=0.5)


def test_one_result_does_not_replace_another():
    first, _ = save_image("in/a/x.png"), save_image("in/bb/x.png")
    Path("out/a").mkdir(parents=True)
    Path("out/bb").symlink_to("a")
    assert "another input" in denoise_files("in", "out", Blur(), overwrite=True)[1].error
    np.testing.assert_allclose(load_image("out/a/x.png"), compute_blur(first), atol=0.5)


def test_an_output_is_replaced_only_on_request():
    save_image("in/a.png"), save_image("in/b.png"), save_image("out/a.png")
    earlier = read_files("out")["a.png"]
    result = run_denoise("in", "-o", "out")
    assert result.exit_code == 1
    assert "out/a.png exists; pass --overwrite" in result.stderr
    assert (read_files("out")["a.png"], len(read_files("out"))) == (earlier, 2)
    assert run_denoise("in", "-o", "out", "--overwrite").exit_code == 0
    assert read_files("out")["a.png"] != earlier


@pytest.mark.parametrize(
    "arguments",
    [
        "in -o in",
        "in -o linked",
        "in -o new/../in",
        "in -o hard",
        "in -o soft",
        "soft -o in",
        "in/a.png -o in",
        "in -o out --report alias.html",
        "in -o out --report in/a.png",
    ],
)
def test_an_input_is_never_overwritten(arguments):
    save_image("in/a.png")
    os.mkdir("hard"), os.link("in/a.png", "hard/a.png")
    os.mkdir("soft"), os.symlink("../in/a.png", "soft/a.png")
    os.symlink("in", "linked"), os.symlink("in/a.png", "alias.html")
    before = read_files(".")
    result = run_denoise(*arguments.split(), "--overwrite")
    assert result.exit_code == 1
    assert "would replace the input" in result.stderr
    assert read_files(".") == before


def test_an_output_directory_inside_the_input_is_not_read():
    save_image("in/a.png")
    for _ in range(2):
        assert run_denoise("in", "-o", "in/clean", "--overwrite").exit_code == 0
    assert set(read_files("in")) == {"a.png", "clean/a.png"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing -o out", "no such file or directory: missing"),
        ("empty -o out", "no images .* in empty"),
        ("model -o out", "no images .* in model"),
        ("in -o model", "model is not a directory"),
        ("in -o model/out", "model/out: Not a directory"),
        ("in -o out --model in/a.png", "in/a.png"),
        ("in -o out --device abacus", "abacus"),
        ("in -o out --report model --overwrite", r"must end in \.html"),
        ("in -o out --report old.html", "old.html exists"),
        ("in -o out --report model/report.html", "model is not a directory"),
    ],
)
def test_faults_of_the_whole_run_take_one_line_before_any_work(arguments, message):
    save_image("in/a.png"), os.mkdir("empty"), Path("old.html").touch()
    before = read_files(".")
    result = run_denoise(*arguments.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.fullmatch(f"error: .*{message}.*\n", result.stderr)
    assert read_files(".") == before


def test_an_unwritable_directory_is_found_before_the_work(monkeypatch):
    def refuse(path, *_, **__):  # permissions would not stop root
        raise PermissionError(13, "Permission denied", path)

    save_image("in/a.png")
    monkeypatch.setattr(Path, "touch", refuse)
    assert run_denoise("in", "-o", "out").stderr == "error: out/a.png: Permission denied\n"


def test_without_the_extra_arrays_work_and_commands_say_what_to_install():
    script = """
import sys
sys.modules["imagecodecs"] = None
import fastdenoise.images.metrics, fastdenoise.inference.denoising, fastdenoise.cli
fastdenoise.cli.app(["evaluate", "a", "b"])
"""
    assert re.fullmatch(r'error: .* pip install "\.\[images\]"\n', run_python("-c", script, succeed=False).stderr)


def test_plain_denoising_imports_nothing_slow_that_it_does_not_need():
    save_image("a.png", create_pixels(20, 20, 3))
    arguments = "-m", "fastdenoise", "denoise", os.path.abspath("a.png"), "-o", os.path.abspath("out")
    imported = set(re.findall(r"(\S+)\n", run_python("-X", "importtime", *arguments).stderr))
    assert "fastdenoise.inference.frames" in imported
    assert not imported & {"fastdenoise.training.trainer", "jinja2", "rich", "sympy", "torch._dynamo"}


def test_the_report_shows_crops_at_full_size_and_names_as_text():
    name = "<img src=x onerror=alert(1)> & {{ 7 }}.png"
    pixels = save_image(f"in/{name}", create_pixels(400, 500, 3))
    Path("in/<script>.png").touch()
    denoise_files("in", "out", Blur(), report="report.html")
    page = Page("report.html")
    assert name in page.text
    assert "<script>.png: the file is empty" in page.text
    assert "script" not in dict(page.tags)
    before, after, noise = page.pictures()
    np.testing.assert_array_equal(before, pixels[40:360, 90:410])
    np.testing.assert_array_equal(after, load_image(f"out/{name}")[40:360, 90:410])
    assert np.corrcoef(noise.ravel(), (before - after.astype(float)).ravel())[0, 1] > 0.98
    level = np.sqrt(np.mean((pixels - load_image(f"out/{name}").astype(float)) ** 2))
    assert f"noise level {level:.1f}" in page.text
    assert [tag for tag, _ in page.tags].count("polyline") == 3


def test_the_report_is_upright_and_limits_its_pictures(monkeypatch):
    monkeypatch.setattr("fastdenoise.images.report.MAX_PICTURED_FILES", 8)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        save_image(f"in/{orientation}.png", exif=exif)
    save_image("in/9.tif", np.full((1, 1), np.nan, "f4"))
    denoise_files("in", "out", Blur(), report="report.html")
    for orientation, before in zip(range(1, 9), Page("report.html").pictures()[::3], strict=True):
        with Image.open(f"in/{orientation}.png") as image:
            np.testing.assert_array_equal(before, ImageOps.exif_transpose(image))


@pytest.mark.parametrize("shape", [(1, 7, 7), (3, 40, 9), (1, 700, 401), (1, 7, 20_000)])
def test_metrics_agree_with_scikit_image(shape):
    truth = create_pixels(*shape)
    result = truth // 2 + create_pixels(*shape, white=100, seed=1)
    tensors = torch.from_numpy(result), torch.from_numpy(truth)
    assert metrics.psnr(*tensors, 255) == pytest.approx(peak_signal_noise_ratio(truth, result), abs=1e-9)
    assert metrics.ssim(*tensors, 255) == pytest.approx(structural_similarity(truth, result, channel_axis=0), abs=1e-9)


def test_evaluate_prints_each_file_and_the_mean():
    rows = []
    for name, truth in {
        "[a].png": create_pixels(20, 30, 3),
        "b.tif": create_pixels(9, 9, dtype="u2", white=60000),
    }.items():
        result = save_image(f"result/{name}", compute_blur(save_image(f"truth/{name}", truth)).astype(truth.dtype))
        similarity = structural_similarity(
            *np.atleast_3d(truth, result), channel_axis=2, data_range=np.iinfo(truth.dtype).max
        )
        rows.append((peak_signal_noise_ratio(truth, result), similarity, name))
    rows.append((*np.mean([row[:2] for row in rows], axis=0), "mean"))
    printed = [line.split() for line in invoke("evaluate", "result", "truth").stdout.splitlines()[1:]]
    assert printed == [[f"{psnr:.2f}", f"{ssim:.4f}", name] for psnr, ssim, name in rows]


@pytest.mark.parametrize(("dtype", "scale"), [("u2", 257), ("f4", 1 / 255), ("f4", 1)])
def test_evaluate_compares_across_depths(dtype, scale):
    truth, result = save_image("truth/a.png", create_pixels(20, 30)), create_pixels(20, 30, seed=1)
    save_image("result/a.tif", result.astype(dtype) * scale)
    assert evaluate_folders("result", "truth")[0].psnr == pytest.approx(peak_signal_noise_ratio(truth, result))


def test_evaluate_scores_a_stack_as_one_image_with_the_given_range():
    stacks = [create_pixels(5, 9, 9, dtype="u2", white=4095, seed=seed) for seed in (0, 1)]
    for directory, stack in zip("ab", stacks, strict=True):
        os.mkdir(directory), tifffile.imwrite(f"{directory}/x.tif", stack)
    (score,) = evaluate_folders("a", "b", data_range=4095)
    assert score.psnr == pytest.approx(peak_signal_noise_ratio(*stacks, data_range=4095))
    assert score.ssim == pytest.approx(structural_similarity(*stacks, data_range=4095, channel_axis=0))


def test_evaluate_gives_no_mean_when_a_pair_fails():
    for directory, side in (("a", 9), ("b", 8)):
        (
            save_image(f"{directory}/size.png", create_pixels(side, 9)),
            save_image(f"{directory}/tiny.png", create_pixels(2, 2)),
        )
    result = invoke("evaluate", "a", "b")
    assert result.exit_code == 1
    assert "a/size.png: it is 9×9×1, but b/size.png is 9×8×1" in result.stderr
    assert result.stdout.splitlines()[-1].split() == ["inf", "-", "tiny.png"]


def test_names_match_across_extensions_and_unicode_forms():
    decomposed = unicodedata.normalize("NFD", "é")
    pairs = [("a/x.jpg", "b/x.tif"), ("a/x.png", "b/x.png"), ("a/é.png", f"b/{decomposed}.png")]
    for first, second in pairs:
        save_image(first), save_image(second)
    assert match_by_name(Path("a"), Path("b")) == [tuple(map(Path, pair)) for pair in pairs]
    save_image("b/x.webp")
    with pytest.raises(ValueError, match=r"only in a: x\.jpg; only in b: x\.tif, x\.webp"):
        match_by_name(Path("a"), Path("b"))
