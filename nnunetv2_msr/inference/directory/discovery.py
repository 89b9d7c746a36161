"""Finds the input scans. Masks and overlays of earlier predictions are skipped, but not the files beside them."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.discovery_types import SkippedPath, Source
from nnunetv2_msr.images.masks.labels import find_present_labels, read_dataset_json, read_mask
from nnunetv2_msr.images.masks.numbering import get_consecutive_values, get_source_values
from nnunetv2_msr.images.sources import OVERLAYS, UNCERTAINTY, VOLUMES, Formats, find_sources
from nnunetv2_msr.inference.directory.records import RecordStore, is_prediction_directory
from nnunetv2_msr.model.directory import ModelDirectory

EARLIER_OUTPUT = "earlier prediction"
# FreeSurfer, MINC, Philips, AFNI, VTK and microscopy volumes, and compressed variants of supported formats.
UNSUPPORTED_VOLUME_EXTENSIONS = (
    *(".mgz", ".mgh", ".mnc", ".mnc.gz", ".par", ".head", ".vti", ".mrc", ".czi", ".nd2", ".lif", ".lsm", ".ims"),
    *(".nii.bz2", ".nii.zst", ".hdr.gz", ".gipl.gz", ".nrrd.gz", ".mha.gz"),
)


def _create_mask_predicate(directory: Path) -> Callable[[Source], bool]:
    """Return a predicate for masks: files that a record names or, for stock nnU-Net, that hold only label values."""
    if not is_prediction_directory(directory):
        return lambda source: False
    mask_names = {name for record in RecordStore(directory).load_all() for name in record.mask_files}
    label_values = set()
    with suppress(UserError, OSError):
        description = read_dataset_json(ModelDirectory(directory).dataset_file)
        label_values = {*get_consecutive_values(description), *(get_source_values(description) or ())}

    def is_mask(source: Source) -> bool:
        try:
            return source.files[0].name in mask_names or label_values >= {
                *find_present_labels(read_mask(source.open()))
            }
        except UserError:
            return False

    return is_mask


def _raise_unsupported_format(name: str, formats: Formats) -> NoReturn:
    raise UserError(f"This model cannot read the format of {name}. Convert it to one of {', '.join(formats)}.")


def find_scans(path: Path, formats: Formats) -> tuple[list[Source], list[SkippedPath]]:
    """Return the scans and the skipped paths. A volume in an unsupported format is a scan that fails to open."""
    sources, other_paths = find_sources(path, formats)
    get_mask_predicate, root = cache(_create_mask_predicate), path if path.is_dir() else path.parent

    def is_earlier_output(source: Source) -> bool:
        if (directory := source.files[0].parent).name == OVERLAYS and source.extension == ".png":
            return is_prediction_directory(directory.parent)
        if directory.name == UNCERTAINTY and is_prediction_directory(directory.parent):
            return True
        return source.extension != ".dcm" and get_mask_predicate(directory)(source)

    scans, skipped = [], []
    for source in sources:
        if path.is_dir() and is_earlier_output(source):
            skipped += [SkippedPath(file, EARLIER_OUTPUT) for file in source.files]
        elif source.name.lower().endswith(".seg.nrrd"):
            skipped += [SkippedPath(file, "Slicer segmentation") for file in source.files]
        else:
            scans.append(source)
    volume_extensions = (*UNSUPPORTED_VOLUME_EXTENSIONS, *VOLUMES.keys() - formats.keys())
    for entry in other_paths:
        file_name = entry.path.name.lower()
        if file_name.endswith(volume_extensions) and not file_name.startswith(".") and entry.path.is_file():
            name = entry.path.relative_to(root).as_posix()
            stem = name.replace("/", "_").replace(".", "_")  # a converted copy beside it keeps its own name
            scans.append(Source(stem, "", name, (entry.path,), partial(_raise_unsupported_format, name, formats)))
        else:
            skipped.append(entry)
    return scans, skipped
