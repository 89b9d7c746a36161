"""Finds the scans in a directory tree, in any format and under any name."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.discovery_types import SkippedPath, Source
from nnunetv2_msr.images.formats.raster import RASTER_EXTENSIONS
from nnunetv2_msr.images.formats.registry import VOLUME_EXTENSIONS, is_volume, open_raster, open_volume
from nnunetv2_msr.images.scans import Scan

Formats = Mapping[str, Callable[[Path, str, str], Scan]]  # by file extension

VOLUMES: Formats = dict.fromkeys(VOLUME_EXTENSIONS, open_volume)
RASTERS: Formats = dict.fromkeys(RASTER_EXTENSIONS, open_raster)
RASTER_MASKS: Formats = dict.fromkeys(RASTER_EXTENSIONS, partial(open_raster, is_mask=True))
OVERLAYS = "overlays"  # the subdirectory in which predict saves its overlays
UNCERTAINTY = "uncertainty"  # and the one for its uncertainty maps
RECORD_DIRECTORY = ".nnunetv2_msr"  # marks an output directory of predict
# By output format, which is also the name of the subdirectory in which predict saves these files.
SEGMENTATION_EXTENSIONS = {"dicom_seg": ".dcm", "rtstruct": ".dcm", "seg_nrrd": ".seg.nrrd"}
SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
MAX_EXAMPLE_COUNT = 3


def _raise_error(error: OSError) -> None:
    raise error


def list_files(root: Path, skip: Callable[[Path], bool]) -> tuple[list[Path], list[SkippedPath]]:
    """Return the visible files below `root`, and the hidden files and the directories that were not searched."""
    files, skipped, visited = [], [], {root.resolve()}
    for parent, directory_names, file_names in os.walk(root, onerror=_raise_error, followlinks=True):
        names, directory_names[:] = sorted(directory_names), []
        for name in names:
            directory = Path(parent, name)
            if name.startswith(".") or name in SYSTEM_DIRECTORIES:
                skipped.append(SkippedPath(directory, "hidden or system directory"))
            elif directory.resolve() in visited:
                skipped.append(SkippedPath(directory, "directory that was searched under another path"))
            elif skip(directory):
                skipped.append(SkippedPath(directory, "excluded directory"))
            else:
                visited.add(directory.resolve())
                directory_names.append(name)
        for name in sorted(file_names):
            if name.startswith("."):
                skipped.append(SkippedPath(Path(parent, name), "hidden file"))
            else:
                files.append(Path(parent, name))
    return files, skipped


def _get_skip_reason(file: Path) -> str:
    if not file.is_file():
        return "broken link or special file"
    if file.name.lower().endswith(ARCHIVE_EXTENSIONS):
        return "archive that is not extracted"
    return "2D image" if file.name.lower().endswith(tuple(RASTERS)) else "not a supported image file"


def summarize_skipped(skipped: Iterable[SkippedPath]) -> list[str]:
    """Return one line for each reason, with its count and examples."""
    paths_by_reason: dict[str, list[str]] = defaultdict(list)
    for entry in skipped:
        paths_by_reason[entry.reason].append(str(entry.path))
    return [
        f"{len(paths)} x {reason}: {', '.join(paths[:MAX_EXAMPLE_COUNT])}{', ...' * (len(paths) > MAX_EXAMPLE_COUNT)}"
        for reason, paths in paths_by_reason.items()
    ]


def create_file_source(file: Path, root: Path, formats: Formats) -> Source | None:
    """Return the source of `file`, named relative to `root`, or None if it is not in one of `formats`."""
    extension = next((extension for extension in formats if file.name.lower().endswith(extension)), None)
    if extension is None or (formats[extension] is open_volume and is_volume(file) is False):
        return None
    relative = file.relative_to(root)
    name = relative.as_posix()
    opener = partial(formats[extension], file, name, extension)
    return Source("_".join(relative.parts)[: -len(extension)], extension, name, (file,), opener)


def _find_volumes(path: Path, skip: Callable[[Path], bool]) -> list[Source]:
    """Return the volumes. A TIFF that is unreadable, or may be 2D or 3D, counts only beside a definite volume."""
    sources = find_sources(path, VOLUMES, skip)[0]
    return sources if any(source.extension not in VOLUMES or is_volume(source.files[0]) for source in sources) else []


def find_images(path: Path, skip: Callable[[Path], bool] = lambda directory: False) -> list[Source]:
    """Return the volumes at `path` or, if there are none, its 2D images. Beside volumes, those are previews."""
    return _find_volumes(path, skip) or find_sources(path, RASTERS, skip)[0]


def is_segmentation_directory(directory: Path) -> bool:
    """Return whether predict has written the masks beside `directory` into it in another format, or their maps."""
    return directory.name in (*SEGMENTATION_EXTENSIONS, UNCERTAINTY) and (directory.parent / RECORD_DIRECTORY).is_dir()


def find_masks(path: Path) -> list[Source]:
    """Return the files at `path` as `find_images` does, but opened as masks and without overlays."""
    volumes = _find_volumes(path, is_segmentation_directory)
    return volumes or find_sources(path, RASTER_MASKS, lambda x: x.name == OVERLAYS or is_segmentation_directory(x))[0]


def index_masks(sources: Iterable[Source], path: Path, advice: str = "") -> dict[str, Source]:
    """Index the masks found at `path` by their stem. Two with one stem raise UserError, which ends in `advice`."""
    masks: dict[str, Source] = {}
    for source in sources:
        if masks.setdefault(source.stem, source) is not source:
            names = f"{masks[source.stem].name} and {source.name}"
            raise UserError(f"{path} holds two masks of one case: {names}. {advice}".strip())
    return masks


def find_masks_by_case(directory: Path) -> dict[str, Source]:
    return index_masks(find_masks(directory), directory)


def _find_dicom_sources(files: list[Path], root: Path) -> tuple[list[Source], list[SkippedPath]]:
    if not files:
        return [], []
    from nnunetv2_msr.images.formats.dicom import find_dicom_sources  # pydicom is slow to import

    return find_dicom_sources(files, root)


def find_sources(
    path: Path, formats: Formats = VOLUMES, skip: Callable[[Path], bool] = lambda directory: False
) -> tuple[list[Source], list[SkippedPath]]:
    """Return the scans at `path`, and every other path with the reason why it is skipped.

    Args:
        path: A directory, which is searched recursively, or one file.
        formats: The function that opens a file, by extension. DICOM series are always found.
        skip: Returns whether to leave out a subdirectory.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    root, (files, skipped) = (path, list_files(path, skip)) if path.is_dir() else (path.parent, ([path], []))
    sources_by_file = {file: create_file_source(file, root, formats) for file in files}
    candidates = [file for file, source in sources_by_file.items() if not source and file.is_file()]
    dicom_sources, skipped_dicom = _find_dicom_sources(candidates, root)
    sources = [*filter(None, sources_by_file.values()), *dicom_sources]
    listed = {file for source in sources for file in source.files} | {entry.path for entry in skipped_dicom}
    skipped += skipped_dicom + [SkippedPath(file, _get_skip_reason(file)) for file in files if file not in listed]
    return sources, sorted(skipped, key=lambda entry: entry.path)
