"""A case of one run, with the checksums that identify its scan and its prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.cases import Case
from nnunetv2_msr.images.formats.nifti import write_nifti
from nnunetv2_msr.images.sources import OVERLAYS, SEGMENTATION_EXTENSIONS, UNCERTAINTY
from nnunetv2_msr.inference.directory.inputs import OpenCase
from nnunetv2_msr.inference.directory.output_formats import get_mask_extension
from nnunetv2_msr.inference.directory.records import CaseResult, ScanIdentity, Status
from nnunetv2_msr.inference.probabilities import PROBABILITY_EXTENSIONS
from nnunetv2_msr.utils.files import compute_digest, compute_file_checksum


@dataclass
class CaseTask:
    name: str  # of the output files; the default name unless another scan has it
    case: Case
    source: Path  # the directory or file that the run was given
    scan: ScanIdentity
    opened: OpenCase | Exception
    signature: str = ""
    may_back_up_mask: bool = False  # a mask without a matching checksum is moved away instead of being kept
    output_formats: Sequence[str] = ()

    @property
    def inputs(self) -> OpenCase:
        if isinstance(self.opened, Exception):
            raise self.opened
        return self.opened

    @property
    def is_open(self) -> bool:
        return not isinstance(self.opened, Exception)

    @property
    def is_below_source(self) -> bool:
        """Whether the scan was found by searching `source`, rather than being `source` itself."""
        return self.scan.path != str(self.source.resolve())

    @property
    def mask_name(self) -> str:
        return self.name + get_mask_extension(self.inputs.scans[0], self.output_formats)

    @property
    def segmentation_names(self) -> list[str]:
        extensions = SEGMENTATION_EXTENSIONS
        return [f"{name}/{self.name}{extensions[name]}" for name in self.output_formats if name in extensions]

    @property
    def overlay_name(self) -> str:
        return f"{OVERLAYS}/{self.name}.png"

    @property
    def uncertainty_name(self) -> str:
        return f"{UNCERTAINTY}/{self.mask_name}"

    @property
    def probability_names(self) -> list[str]:
        return [self.name + extension for extension in PROBABILITY_EXTENSIONS]

    def write_mask(self, mask: np.ndarray, directory: Path) -> None:
        scan, file = self.inputs.scans[0], directory / self.mask_name
        if self.mask_name == self.name + scan.mask_extension:
            scan.write_mask(mask, file)
        else:
            write_nifti(mask, scan.grid, file)

    def create_result(self, status: Status, **fields: Any) -> CaseResult:
        directory = (self.source if self.source.is_dir() else self.source.parent).absolute()
        return CaseResult(self.name, status, self.case.label, input_directory=str(directory), **fields)


def is_dicom_case(case: Case) -> bool:
    return case.sources[0].extension == ".dcm"


def get_scan_path(case: Case) -> str:
    file = case.sources[0].files[0].resolve()
    return str(file.parent if is_dicom_case(case) else file)


def get_data_files(inputs: OpenCase) -> list[Path]:
    """Return the files, other than `inputs.files`, that voxels or geometry come from."""
    listed = set(inputs.files)
    return [file for scan in (*inputs.scans, inputs.previous) if scan for file in scan.data_files if file not in listed]


def create_task(case: Case, opened: OpenCase | UserError, source: Path, settings: Any) -> CaseTask:
    """`settings` holds everything that decides a mask, apart from the scan."""
    unidentified = ScanIdentity(case.name, get_scan_path(case), checksum="")
    if isinstance(opened, UserError):
        return CaseTask(case.name, case, source, unidentified, opened)
    get_checksum = cache(compute_file_checksum)
    file_groups = [channel.files for channel in case.sources] + [scan.data_files for scan in opened.scans]
    try:
        checksum = compute_digest([sorted(map(get_checksum, files)) for files in file_groups])
        checksums = [get_checksum(file) for file in (*opened.files, *get_data_files(opened))]
    except OSError as error:
        return CaseTask(case.name, case, source, unidentified, error)
    uid = opened.scans[0].series_uid
    scan = ScanIdentity(case.name, unidentified.path, checksum, uid and compute_digest(uid))
    return CaseTask(case.name, case, source, scan, opened, compute_digest([settings, opened.orientation, checksums]))
