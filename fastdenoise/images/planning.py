"""The mapping of inputs to output paths, validated before any work starts."""

import contextlib
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fastdenoise._atomic import check_writable
from fastdenoise.images.discovery import walk_files
from fastdenoise.images.formats import FORMAT_NAMES, SUFFIXES, TIFF_SUFFIXES, detect_format, get_unsupported_reason


class Job(NamedTuple):
    source: Path
    target: Path
    unsupported_reason: str | None = None


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    skipped: list[tuple[Path, str]]
    """What is not an input although a user may expect it to be, with the reason."""
    overwrite: bool
    as_float: bool
    report: Path | None


class _Input(NamedTuple):
    path: Path
    root: Path
    """The resolved directory to which `name` is relative."""
    name: str


def plan_outputs(
    inputs: Iterable[Path],
    output: Path,
    *,
    overwrite: bool = False,
    dtype: str | None = None,
    report: Path | None = None,
) -> Plan:
    """Assigns each image among `inputs` a path in the directory `output`, and creates the directories.

    Raises ValueError or OSError if there is no image, an input would be replaced, or a directory is not writable.
    """
    if dtype not in (None, "float32"):
        raise ValueError(f"dtype must be 'float32' or None, got {dtype!r}")
    inputs = list(inputs)
    skipped: list[tuple[Path, str]] = []
    found: dict[Path, _Input] = {}
    for path in inputs:
        if not path.exists():
            raise ValueError(f"no such file or directory: {path}")
        images = list(_find_inputs(path, output, skipped))
        if not images and path.is_dir():
            raise ValueError(f"no images ({FORMAT_NAMES}) in {path}")
        for image in images:
            found.setdefault(image.root / image.name, image)
    if not found:
        raise ValueError(f"no images ({FORMAT_NAMES}) in {', '.join(map(str, inputs))}")

    images = list(found.values())
    names = _assign_distinct_names(images)
    names = _assign_float_names(names, images) if dtype else names
    jobs = [Job(image.path, output / name, _get_refusal(image.path)) for image, name in zip(images, names, strict=True)]
    _validate_targets(jobs, report, overwrite)
    return Plan(jobs, skipped, overwrite, dtype is not None, report)


def get_file_identity(path: Path) -> tuple[int, int]:
    """Equal for all names of one file: links, and spellings that the file system does not distinguish."""
    status = path.stat()
    return status.st_dev, status.st_ino


def check_replaceable(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a directory")
    if os.path.lexists(path) and not overwrite:
        raise ValueError(f"{path} exists; pass --overwrite to replace it")


def _validate_targets(jobs: list[Job], report: Path | None, overwrite: bool) -> None:
    targets = [job.target for job in jobs if not job.unsupported_reason] + ([report] if report else [])
    sources = {get_file_identity(job.source): job.source for job in jobs if job.source.exists()}
    for target in targets:
        real = Path(os.path.realpath(target))  # "new/../photos" exists only once its directories are created
        if real.exists() and (source := sources.get(get_file_identity(real))):
            raise ValueError(f"writing {target} would replace the input {source}; choose another output path")
    if report:
        if report.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"report must end in .html, got {report}")
        check_replaceable(report, overwrite)
    for directory, target in {target.parent: target for target in targets}.items():
        if directory.exists() and not directory.is_dir():
            raise ValueError(f"{directory} is not a directory")
        directory.mkdir(parents=True, exist_ok=True)
        check_writable(target)


def _find_inputs(path: Path, output: Path, skipped: list[tuple[Path, str]]) -> Iterator[_Input]:
    """Yields supported and unsupported images, and appends to `skipped`."""
    if not path.is_dir():
        if _is_image(path):
            yield _Input(path, path.parent.resolve(), path.name)
        else:
            skipped.append((path, "not an image"))
        return
    root, output = path.resolve(), output.resolve()
    for name, file in sorted((file.relative_to(path).as_posix(), file) for file in walk_files(path)):
        if root in output.parents and (root / name).is_relative_to(output):
            continue  # the result of an earlier run
        if file.is_dir():
            skipped.append((file, "a link to a directory; name it as an input to follow it"))
        elif _is_image(file) and file.name.startswith("."):
            skipped.append((file, "a hidden file; name it as an input to denoise it"))
        elif _is_image(file):
            yield _Input(file, root, name)


def _is_image(path: Path) -> bool:
    if path.name.startswith(("._", ".fastdenoise-")):  # macOS's resource forks, and another run's temporary files
        return False
    if path.suffix.lower() in SUFFIXES or get_unsupported_reason(path):
        return True
    with contextlib.suppress(OSError):
        return detect_format(path) is not None
    return False


def _get_refusal(path: Path) -> str | None:
    """An unknown extension on a known signature may be a derived format, as most camera raw formats are TIFFs."""
    if path.suffix.lower() in SUFFIXES or not path.suffix:
        return None
    return get_unsupported_reason(path) or f"unknown extension {path.suffix}; rename the file if it is a plain image"


def _fold_name(name: str | Path) -> str:
    return unicodedata.normalize("NFC", str(name)).casefold()


def _assign_distinct_names(images: list[_Input]) -> list[Path]:
    """Returns the images' own names or, if two collide, their paths from the common ancestor of all inputs."""
    names = [_fold_name(image.name) for image in images if not _get_refusal(image.path)]
    if len(set(names)) == len(names):
        return [Path(image.name) for image in images]
    common = os.path.commonpath([image.root for image in images])
    return [image.root.relative_to(common) / image.name for image in images]


def _assign_float_names(names: list[Path], images: list[_Input]) -> list[Path]:
    """Formats without floats become TIFFs: a.png becomes a.tif, or a.png.tif if two names would collide."""
    is_kept = [
        name.suffix.lower() in (*TIFF_SUFFIXES, ".exr") or _get_refusal(image.path) is not None
        for name, image in zip(names, images, strict=True)
    ]
    proposed = [name if keep else name.with_suffix(".tif") for name, keep in zip(names, is_kept, strict=True)]
    counts = Counter(map(_fold_name, proposed))
    return [
        new if keep or counts[_fold_name(new)] == 1 else Path(f"{name}.tif")
        for name, new, keep in zip(names, proposed, is_kept, strict=True)
    ]
