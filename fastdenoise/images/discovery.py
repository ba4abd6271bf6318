"""Finding the images in a directory, and pairing those of two directories."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from fastdenoise.images.formats import FORMAT_NAMES, SUFFIXES

_MAX_LISTED_NAMES = 10


def walk_files(directory: Path) -> Iterator[Path]:
    """Yields the files and symbolic links in and below `directory`. Hidden directories are not searched."""
    for parent, subdirectories, names in directory.walk(on_error=_raise_error):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        yield from (parent / name for name in names)


def find_images(directory: Path) -> dict[str, Path]:
    """Returns the supported images in and below `directory`, sorted by their relative POSIX paths, which are the keys.

    Hidden files and directories are skipped, and links to directories are not followed.
    """
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory" if directory.exists() else f"no such directory: {directory}")
    images = {
        path.relative_to(directory).as_posix(): path
        for path in walk_files(directory)
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    }
    if not images:
        raise ValueError(f"no images ({FORMAT_NAMES}) in {directory}")
    return dict(sorted(images.items()))


def match_by_name(first: Path, second: Path) -> list[tuple[Path, Path]]:
    """Pairs the images of two directories by relative path, or else by path without the extension."""
    left, right = find_images(first), find_images(second)
    pairs = {}
    for key in (str, _normalize_unicode, _remove_suffix):
        candidates = _group_names(right, key)
        for shared_key, names in _group_names(left, key).items():
            if len(names) == len(candidates[shared_key]) == 1:
                pairs[names[0]] = left.pop(names[0]), right.pop(candidates[shared_key][0])
    unmatched = [
        f"only in {directory}: {_format_names(rest)}" for directory, rest in ((first, left), (second, right)) if rest
    ]
    if unmatched:
        raise ValueError(f"unmatched images; {'; '.join(unmatched)}")
    return [pairs[name] for name in sorted(pairs)]


def _raise_error(error: OSError) -> None:
    raise error


def _normalize_unicode(name: str) -> str:
    """macOS stores an accented letter as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _remove_suffix(name: str) -> str:
    return str(PurePosixPath(_normalize_unicode(name)).with_suffix(""))


def _group_names(images: dict[str, Path], key: Callable[[str], str]) -> defaultdict[str, list[str]]:
    groups = defaultdict(list)
    for name in images:
        groups[key(name)].append(name)
    return groups


def _format_names(images: dict[str, Path]) -> str:
    more = len(images) - _MAX_LISTED_NAMES
    return ", ".join(list(images)[:_MAX_LISTED_NAMES]) + (f" and {more} more" if more > 0 else "")
