"""Plans and preprocesses with nnU-Net, unless the stored results are valid for the current raw files."""

import os
from pathlib import Path

import numpy as np
from nnunetv2.experiment_planning import plan_and_preprocess_api as api
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunetv2_msr.benchmark.data import RECORD_FILE
from nnunetv2_msr.benchmark.jobs.definitions import PreparationJob, invalidate_record
from nnunetv2_msr.benchmark.plans import PLANNERS, PLANNING_KEYS, PreparationRecords
from nnunetv2_msr.benchmark.verification import RawFiles, describe_plans_mismatch, is_preprocessed
from nnunetv2_msr.datasets.paths import get_nnunet_directory
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.images.sources import find_masks_by_case
from nnunetv2_msr.model.plans import check_configuration
from nnunetv2_msr.preprocessing.fingerprint import MSRFingerprintExtractor
from nnunetv2_msr.preprocessing.training_data import create_preprocessor
from nnunetv2_msr.runtime.threads import count_allocated_cores
from nnunetv2_msr.utils.files import compute_file_checksum, read_json, replace_atomically, write_json

MAX_PROCESSES = 4  # nnU-Net's own default for 3d_fullres, where memory is the limit


def _invalidate_outdated_models(records: PreparationRecords) -> None:
    """Invalidate all models if the labels changed. Without records, only nnU-Net's copies show the earlier labels."""
    model_records = list((get_nnunet_directory("nnUNet_results") / records.raw.name).glob(f"*/{RECORD_FILE}"))
    directory = records.preprocessed / "gt_segmentations"
    if not model_records or records.directory.exists() or not directory.is_dir():
        return
    masks, copies = find_masks_by_case(records.raw / "labelsTr"), find_masks_by_case(directory)
    changed = [
        (mask, copies[case])
        for case, mask in masks.items()
        if case in copies and compute_file_checksum(mask.files[0]) != compute_file_checksum(copies[case].files[0])
    ]
    if any(not np.array_equal(mask.open().read(), copy.open().read()) for mask, copy in changed):
        for file in model_records:
            invalidate_record(file)


def _copy_labels(files: RawFiles, directory: Path, extension: str) -> None:
    """Update nnU-Net's copies of the labels by content. nnU-Net itself compares only the mtime."""
    directory.mkdir(exist_ok=True)
    for case, case_files in files.items():
        label, copy = Path(case_files["label"]), directory / f"{case}{extension}"
        if not copy.exists() or compute_file_checksum(copy) != compute_file_checksum(label):
            with replace_atomically(copy) as stream:
                stream.write(label.read_bytes())


def _check_plans_match_scans(records: PreparationRecords, name: str, plans: PlansManager, files: RawFiles) -> None:
    description_file = records.preprocessed / "dataset.json"
    planned = read_json(description_file) if description_file.exists() else records.description
    changes = (f"{key} has changed" for key in PLANNING_KEYS if planned.get(key) != records.description.get(key))
    if mismatch := next(changes, None) or describe_plans_mismatch(plans, files):
        raise UserError(
            f"{name} was created for other scans: {mismatch}. It may contain your edits, so it is not replaced. Run "
            f"`nnUNetv2_plan_and_preprocess -d {records.dataset_id} --clean` with your planner's options. "
            "To use it as it is, save it under another name, and use that name in the model specifier."
        )


def _update_plans(records: PreparationRecords, name: str, files: RawFiles, process_count: int) -> None:
    plans, record = records.read_plans(name), records.read_plans_record(name)
    is_generated = plans is None or record.get("is_generated", False)
    if is_generated:
        MSRFingerprintExtractor(records.dataset_id, process_count).run(overwrite_existing=True)
        api.plan_experiments([records.dataset_id], PLANNERS[name])
    elif record or name in PLANNERS:  # custom-named plans may come from another dataset, for fine-tuning
        _check_plans_match_scans(records, name, PlansManager(plans), files)
    records.record_plans(name, is_generated=is_generated)


def run_preparation(job: PreparationJob) -> bool:
    records, process_count = PreparationRecords(job.dataset_name), min(count_allocated_cores(), MAX_PROCESSES)
    root, description = records.preprocessed, records.description
    os.environ["nnUNet_n_proc_DA"] = str(process_count)  # the planner's thread count, which must not be 0
    files = get_filenames_of_train_images_and_targets(str(records.raw), description)
    _invalidate_outdated_models(records)
    previous_plans = records.read_plans(job.plans_name)
    if not records.are_plans_current(job.plans_name):
        _update_plans(records, job.plans_name, files, process_count)
    # The planner's copy of a read-only file is read-only too.
    write_json(root / "dataset.json", description)
    _copy_labels(files, root / "gt_segmentations", description["file_ending"])
    plans = read_json(root / f"{job.plans_name}.json")
    names = list(job.configurations)
    if previous_plans not in (None, plans):  # nnUNetv2_train must not pair the new plans with data of the old ones
        identifiers = {name: entry.get("data_identifier") for name, entry in plans["configurations"].items()}
        names += [name for name, identifier in identifiers.items() if identifier and (root / identifier).is_dir()]
    for name in names:
        check_configuration(plans, name)
        if not records.is_data_current(job.plans_name, name):
            if not is_preprocessed(PlansManager(plans), name, files, description, root):
                preprocessor = create_preprocessor(PlansManager(plans).get_configuration(name))
                preprocessor.run(records.dataset_id, name, job.plans_name, num_processes=process_count)
            records.record_data(job.plans_name, name)
    return True
