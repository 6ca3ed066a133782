"""File lookup and decoding for the annotation readers, including the matching of annotation files to images."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from eval.data.source import DataSource
from vlm_count.errors import UserError

# A reader's result: the loader of each split, by name. It is empty if the path is not in the reader's format.
SplitLoaders = dict[str, Callable[[], DataSource]]
NO_SPLIT = ""  # the only key of `SplitLoaders` for a dataset that has no splits
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
)
HEAD_BYTES = 16_384
MAX_SNIFFED_FILES = 20  # per directory
IMAGE_DIRECTORY_NAMES = ("jpegimages", "images")


def list_files(directory: Path, suffixes: Iterable[str], recursive: bool = False) -> list[Path]:
    """List the sorted files in `directory`, and below it if `recursive`, that have one of `suffixes`.

    Suffixes match in any letter case. Hidden files such as `._a.jpg` are excluded.
    """
    suffixes = set(suffixes)
    return sorted(
        file
        for file in (directory.rglob("*", recurse_symlinks=True) if recursive else directory.glob("*"))
        if file.suffix.lower() in suffixes and "/." not in f"/{file.relative_to(directory).as_posix()}"
    )


def list_candidates(path: Path, *suffixes: str) -> list[Path]:
    """List the files with `suffixes` to check for a format: `path` itself, or the first files in that directory."""
    if path.is_dir():
        return list_files(path, suffixes)[:MAX_SNIFFED_FILES]
    return [path] if path.suffix.lower() in suffixes else []


def list_subdirectories(directory: Path) -> list[Path]:
    """List the sorted subdirectories of `directory`, except hidden ones and the `__MACOSX` of a zip archive."""
    return sorted(path for path in directory.glob("*/") if not path.name.startswith((".", "__")))


def find_subdirectory(directory: Path, name: str) -> Path | None:
    """Return the subdirectory of `directory` called `name` in any letter case, or None."""
    return next((path for path in list_subdirectories(directory) if path.name.lower() == name.lower()), None)


def make_single_loader(files: Sequence[Path], read_file: Callable[[Path], DataSource]) -> SplitLoaders:
    """Return a loader that applies `read_file` to the only one of `files`, and raises UserError for several."""

    def load_source() -> DataSource:
        if len(files) > 1:
            raise UserError(
                f"{files[0].parent} has several annotation files, such as {files[0].name} and {files[1].name}. "
                "Pass one of them as --dataset."
            )
        return read_file(files[0])

    return {NO_SPLIT: load_source} if files else {}


def read_head(file: Path) -> str:
    """Return the first `HEAD_BYTES` of `file` as text, for format detection."""
    with file.open("rb") as stream:
        return stream.read(HEAD_BYTES).decode("utf-8-sig", errors="replace")


def read_lines(file: Path) -> list[str]:
    """Return the lines of the UTF-8 `file`, without surrounding whitespace."""
    try:
        return [line.strip() for line in file.read_text(encoding="utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it with that encoding.") from None


def read_json(file: Path) -> Any:
    """Return the content of the JSON `file`, or raise UserError."""
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None


def normalize_path(text: str) -> PurePosixPath:
    """Parse `text`, a path in an annotation file, which may have been written on Windows."""
    return PurePosixPath(text.strip().replace("\\", "/"))


def locate_images(annotation_file: Path, file_names: Sequence[str], split: str = NO_SPLIT) -> list[tuple[str, Path]]:
    """Find the images that an annotation file names.

    The first image determines the directory of all, so that an equally named image of another split is never used.

    Args:
        annotation_file: The file that lists the images.
        file_names: Their paths as listed. Leading directories that do not exist here are dropped, because tools
            such as Label Studio list the paths of their internal storage.
        split: The name of the split, which may also be the name of the image directory.

    Returns:
        For each image, its name for the `file_name` column and its path.

    Raises:
        UserError: If the first image is not found, or if dropping directories makes two names equal.
    """
    if not file_names:
        return []
    parent = annotation_file.resolve().parent
    subdirectories = (split, f"images/{split}", "", "images", "data", f"data/images/{split}", "data/images")
    directories = [root / name for root in (parent, parent.parent) for name in subdirectories]
    listed = [normalize_path(name) for name in file_names]
    for part_count in (None, *range(len(listed[0].parts) - 1, 0, -1)):
        paths = listed if part_count is None else [PurePosixPath(*path.parts[-part_count:]) for path in listed]
        for directory in directories:
            if not (directory / paths[0]).is_file():
                continue
            if len(set(paths)) < len(set(listed)):
                raise UserError(
                    f"{annotation_file} lists equally named images in directories that do not exist, such as "
                    f"{listed[0].parent}. Restore those directories, or correct the paths."
                )
            return [(path.name if path.is_absolute() else str(path), directory / path) for path in paths]
    names = ", ".join(filter(None, [split, "images", "data"]))
    raise UserError(
        f"{file_names[0]}, the first image of {annotation_file}, is neither beside it, nor in a directory named "
        f"{names} or data/images there or one level up. Move the images to one of those directories."
    )


class ImageIndex:
    """The images in a directory of annotation files, or else in the image directory beside it."""

    def __init__(self, annotation_directory: Path) -> None:
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        nearby = [*list_subdirectories(annotation_directory), *list_subdirectories(annotation_directory.parent)]
        directories = [annotation_directory, *(path for path in nearby if path.name.lower() in IMAGE_DIRECTORY_NAMES)]
        self._images = next(filter(None, (list_files(directory, IMAGE_SUFFIXES) for directory in directories)), [])
        for image in self._images:
            self._by_stem[image.stem].append(image)

    def find_image(self, annotation_file: Path, listed_path: str) -> Path:
        """Return the image of `annotation_file`, which may not exist.

        An image with the annotation file's stem takes precedence over `listed_path`, the path inside the file, because
        renaming a pair of files does not update that path.
        """
        listed = normalize_path(listed_path or annotation_file.stem)
        as_listed = annotation_file.parent / listed
        matches = self._by_stem.get(annotation_file.stem) or self._by_stem.get(listed.stem) or [as_listed]
        if listed.stem == annotation_file.stem and as_listed.is_file():
            return as_listed
        return next((image for image in matches if image.name == listed.name), matches[0])

    def count_unannotated(self, annotated: Iterable[bytes | Path]) -> dict[str, int]:
        """Return the entry of `DataSource.left_out` for the images that are not in `annotated`."""
        names = {image.name for image in annotated if isinstance(image, Path)}
        return {"images with no annotation file": sum(image.name not in names for image in self._images)}
