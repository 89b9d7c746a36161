"""Groups DICOM files into sources. Each file belongs to a source or is skipped with a reason."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.discovery_types import SkippedPath, Source
from nnunetv2_msr.images.formats.dicom.datasets import DICOM_EXTENSIONS
from nnunetv2_msr.images.formats.dicom.grouping import Stack, group_by, has_volume, iterate_stacks
from nnunetv2_msr.images.formats.dicom.headers import NO_SIGNATURE, RTSTRUCT, SEG, Header, read_header
from nnunetv2_msr.images.formats.dicom.rtstruct import StructureSetScan
from nnunetv2_msr.images.formats.dicom.seg import SegScan
from nnunetv2_msr.images.formats.dicom.series import DicomScan
from nnunetv2_msr.images.scans import Scan

SEGMENTATION_READERS = {SEG: SegScan, RTSTRUCT: StructureSetScan}
MIN_UNGROUPED_SLICES = 4  # from this count on, similar images in a directory without a series may be a volume


@dataclass(frozen=True)
class SeriesSource(Source):
    headers: tuple[Header, ...] = field(compare=False)  # known even if the series does not open


@dataclass(eq=False)
class _Series:
    slices: Stack
    invalid: list[Header] = field(default_factory=list)  # files that belong, or may belong, to the series

    def get_headers(self) -> list[Header]:
        return [*dict.fromkeys(image.header for image in self.slices), *self.invalid]

    def open_scan(self, name: str) -> Scan:
        if self.invalid:
            raise UserError(f"The DICOM file {self.invalid[0].file.name} in {name} {self.invalid[0].error}.")
        return DicomScan(self.slices, name)


def _get_name_pattern(file: Path) -> str:
    return re.sub(r"[\d.]+|[0-9a-f-]{8,}", "#", file.name.lower())


def _get_membership_key(header: Header, invalid: Header) -> tuple[object, ...]:
    """Return the attributes of `header` that the file `invalid` still has, and that the slices of a series share."""
    if not invalid.is_damaged:
        return header.series_uid, header.sop_class, header.shape, header.image_type
    # Without a UID, only the file name shows that it may be the first or last slice, whose loss leaves no gap.
    return (header.series_uid, header.patient_hash) if invalid.series_uid else (_get_name_pattern(header.file),)


def _assign_invalid_files(all_series: list[_Series], invalid_headers: list[Header]) -> list[Header]:
    """Add each invalid file to the series in its directory that it may belong to. Return the other files."""
    unassigned = []
    series_by_directory: dict[Path, dict[_Series, dict[str, Header]]] = defaultdict(lambda: defaultdict(dict))
    for series in all_series if invalid_headers else ():
        for header in series.get_headers():
            if len(header.slices) == 1 or len(header.slices) < len(series.slices):  # not a whole volume
                series_by_directory[header.file.parent][series][_get_name_pattern(header.file)] = header
    for invalid in invalid_headers:
        key = _get_membership_key(invalid, invalid)
        owners = [
            series
            for series, examples in series_by_directory[invalid.file.parent].items()
            if any(_get_membership_key(header, invalid) == key for header in examples.values())
        ]
        for series in owners:
            series.invalid.append(invalid)
        if not owners:
            unassigned.append(invalid)
    return unassigned


def _get_similarity_key(header: Header) -> tuple[object, ...]:
    plane = tuple(header.slices[0].plane.round(2).flat) if header.slices else None
    return header.file.parent, header.sop_class, header.shape, plane


def _find_ungrouped_series(headers: Sequence[Header]) -> list[_Series]:
    """Return an invalid series for each group of slices whose UIDs or positions an anonymizer may have replaced."""
    candidates = [one for one in headers if one.has_volume_class and not one.is_capture]
    invalid_series = []
    for group in group_by(candidates, _get_similarity_key):
        positions = {tuple(image.position) for header in group for image in header.slices}
        # Images at one real position are a time series, such as bolus tracking.
        if len(group) < MIN_UNGROUPED_SLICES or (len(positions) == 1 and positions != {(0, 0, 0)}):
            continue
        cause = (
            "each position has its own SeriesInstanceUID"
            if len(positions) > 1
            else "each has ImagePositionPatient 0, 0, 0"
        )
        for header in group:
            header.error = header.error or f"is one of {len(group)} slices that form no volume: {cause}"
        invalid_series.append(_Series([], group))
    return invalid_series


def _get_stem(file: Path, root: Path) -> str:
    relative = file.relative_to(root)
    return "_".join((relative.with_suffix("") if file.suffix.lower() in DICOM_EXTENSIONS else relative).parts)


def _create_sources(all_series: list[_Series], root: Path) -> list[Source]:
    """Create a source for each series. It is named after its directory, because its tags may name the patient."""
    directories = {
        series: Path(os.path.commonpath({header.file.parent for header in series.get_headers()}))
        for series in all_series
    }
    sources: list[Source] = []
    name_counts = Counter[str]()
    for siblings in group_by(all_series, directories.get):
        parts = directories[siblings[0]].relative_to(root).parts or (root.resolve().name,)
        numbers = Counter(series.slices[0].header.series_number for series in siblings if series.slices)
        for series in siblings:
            headers = series.get_headers()
            files, number = sorted(header.file for header in headers), headers[0].series_number
            stem, name = "_".join(parts), "/".join(parts)
            if len(siblings) > 1 and (not series.slices or (len(files) == 1 and numbers[number] > 1)):
                stem, name = _get_stem(files[0], root), f"{name} (from {files[0].name})"
            elif numbers.total() > 1:
                first_file = f", from {files[0].name}" if numbers[number] > 1 else ""
                stem, name = f"{stem}_series{number}", f"{name} (series {number}{first_file})"
            name_counts[name] += 1
            if (count := name_counts[name]) > 1:  # one multi-frame file holds several stacks
                name = f"{name}, stack {count}"
            opener = partial(series.open_scan, name)
            sources.append(SeriesSource(stem, ".dcm", name, tuple(files), opener, tuple(headers)))
    return sources


def find_dicom_sources(files: Sequence[Path], root: Path) -> tuple[list[Source], list[SkippedPath]]:
    """Return a source for each volume among `files`, valid or not, and the other DICOM files with their reasons."""
    headers = [header for file in files if (header := read_header(file))]
    reasons = {header: header.skip_reason or "copy of another DICOM file" for header in headers}
    all_series = []
    copies = {header for header in headers if header.slices}
    for stack in iterate_stacks(image for header in headers for image in header.slices):
        copies -= {image.header for image in stack}
        if has_volume(stack):
            all_series.append(_Series(stack))
        else:
            reasons |= {image.header: "DICOM image that is not part of a volume" for image in stack}
    directories = {image.header.file.parent for series in all_series for image in series.slices}
    unassigned = _assign_invalid_files(all_series, [header for header in headers if header.error])
    for header in unassigned:
        if header.error == NO_SIGNATURE and header.file.suffix.lower() not in DICOM_EXTENSIONS:
            del reasons[header]  # an empty file that nothing marks as DICOM
    unassigned = [header for header in unassigned if header in reasons]
    for group in group_by(unassigned, lambda header: (header.file.parent, header.series_uid, header.is_damaged)):
        if group[0].file.parent in directories and all(header.error == NO_SIGNATURE for header in group):
            reasons |= dict.fromkeys(group, "not DICOM, despite its extension")
        elif sum(header.is_slice for header in group) > 1 or any(
            header.is_damaged or header.is_volume for header in group
        ):
            all_series.append(_Series([], group))
        else:
            reasons |= dict.fromkeys(group, "DICOM screenshot, color image, or image without a position")
    source_directories = {header.file.parent for series in all_series for header in series.get_headers()}
    all_series += _find_ungrouped_series(
        [header for header in reasons if header.file.parent not in source_directories and header not in copies]
    )
    used = {header for series in all_series for header in series.get_headers()}
    skipped = [SkippedPath(header.file, reason) for header, reason in reasons.items() if header not in used]
    return _create_sources(all_series, root), skipped


def find_dicom_segmentations(files: Sequence[Path], root: Path) -> list[Source]:
    """Return a source for each SEG and RTSTRUCT file among `files`. Each opens as a `DicomSegmentation`."""
    sources = []
    for file in files:
        if (header := read_header(file)) and (reader := SEGMENTATION_READERS.get(header.skip_reason or "")):
            name = file.relative_to(root).as_posix()
            sources.append(Source(_get_stem(file, root), ".dcm", name, (file,), partial(reader, file, name)))
    return sources
