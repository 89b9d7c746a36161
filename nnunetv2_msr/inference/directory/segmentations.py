"""Keeps each case's DICOM-SEG, RTSTRUCT and .seg.nrrd file consistent with its mask, and writes the color tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.masks.labels import read_mask
from nnunetv2_msr.images.masks.numbering import to_consecutive_values
from nnunetv2_msr.images.writers.color_tables import format_itksnap_table, format_slicer_table
from nnunetv2_msr.images.writers.seg_nrrd import write_seg_nrrd
from nnunetv2_msr.images.writers.segments import create_segments
from nnunetv2_msr.inference.directory.commits import CaseCommit
from nnunetv2_msr.inference.directory.existing_masks import ExistingMask
from nnunetv2_msr.inference.directory.mask_files import find_label_conflict
from nnunetv2_msr.inference.directory.output_formats import ITKSNAP_TABLE, SLICER_TABLE
from nnunetv2_msr.inference.directory.outputs import OutputDirectory
from nnunetv2_msr.inference.directory.ownership import sync_and_checksum_files
from nnunetv2_msr.inference.directory.records import MaskVersion
from nnunetv2_msr.inference.directory.shared_files import SharedFiles
from nnunetv2_msr.inference.directory.tasks import CaseTask
from nnunetv2_msr.utils.files import create_scratch_directory


def write_color_tables(output: OutputDirectory, labels: Mapping[str, Any]) -> None:
    with output.records.lock():
        shared_files = SharedFiles(output.path)
        shared_files.write_unless_edited(SLICER_TABLE, format_slicer_table(labels, output.source_values))
        shared_files.write_unless_edited(ITKSNAP_TABLE, format_itksnap_table(labels, output.source_values))


class SegmentationWriter:
    def __init__(self, output: OutputDirectory, labels: Mapping[str, Any]) -> None:
        self.output, self.segments = output, create_segments(labels, output.source_values)

    def save_predicted(self, task: CaseTask, mask: np.ndarray, checksums: Mapping[str, str]) -> None:
        """Write the files of a mask that was just committed with `checksums`."""
        commit = CaseCommit(self.output, task)
        version = commit.create_version(task.signature, map(checksums.get, commit.record.mask_files))
        self._save(task, commit.select_segmentations(version), mask, version, "AUTOMATIC")

    def save_kept(self, existing: ExistingMask) -> None:
        """Write the files that are absent, or were made from another version of the kept mask."""
        task, masks, commit = existing.task, self.output.masks, CaseCommit(self.output, existing.task)
        version = commit.create_version(
            commit.record.signature, map(commit.guard.get_checksum, commit.record.mask_files)
        )
        if not (names := commit.select_segmentations(version)):
            return
        if problem := existing.find_grid_difference():
            problem = f"it is not on the grid of its scan ({problem})"
        elif not (commit.record.scan and commit.record.scan.checksum == task.scan.checksum):
            problem = "it may be of another scan"
        elif (commit.record.structures or masks.structures) != masks.structures:
            problem = "it is from a model with other labels"
        else:
            mask = read_mask(scan := masks.open_mask(task.mask_name), task.inputs.scans[0])
            problem = find_label_conflict(scan, mask, masks.structures)
        if problem:
            raise UserError(f"{task.mask_name} is kept, and cannot be written as {min(names)}, because {problem}.")
        algorithm_type = "AUTOMATIC" if existing.is_as_predicted else "SEMIAUTOMATIC"
        self._save(task, names, to_consecutive_values(mask, self.output.source_values), version, algorithm_type)

    def _save(
        self, task: CaseTask, names: Sequence[str], mask: np.ndarray, version: MaskVersion, algorithm_type: str
    ) -> None:
        with create_scratch_directory(self.output.path) as scratch_directory:
            for name in names:
                (file := scratch_directory / name).parent.mkdir()
                self._write_file(task, mask, algorithm_type, file)
            checksums = sync_and_checksum_files(scratch_directory)
            with self.output.records.lock():
                CaseCommit(self.output, task).commit_segmentations(scratch_directory, checksums, version)

    def _write_file(self, task: CaseTask, mask: np.ndarray, algorithm_type: str, file: Path) -> None:
        """The directory of `file` is named after its format."""
        if file.parent.name == "seg_nrrd":
            return write_seg_nrrd(mask, task.inputs.grid, self.segments, file)
        # pydicom is slow to import.
        from nnunetv2_msr.images.formats.dicom.series import DicomScan
        from nnunetv2_msr.images.writers.dicom_seg import write_dicom_seg
        from nnunetv2_msr.images.writers.dicom_series import SourceSeries
        from nnunetv2_msr.images.writers.rtstruct import write_rtstruct

        scan = task.inputs.scans[0]
        assert isinstance(scan, DicomScan)
        write = write_dicom_seg if file.parent.name == "dicom_seg" else write_rtstruct
        write(SourceSeries(scan, task.scan.checksum, mask), self.segments, algorithm_type, file)
