"""The final validation: writes nnU-Net's files with the inference pipeline of `nnUNetv2_msr predict`."""

import copy
from collections import ChainMap
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, infer_dataset_class, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunetv2_msr.errors import writing
from nnunetv2_msr.images.sources import VOLUMES, create_file_source
from nnunetv2_msr.inference.engine import Engine
from nnunetv2_msr.inference.export import Prediction
from nnunetv2_msr.inference.pipeline import CaseHandler, InferencePipeline, PreprocessedCase
from nnunetv2_msr.inference.probabilities import PROBABILITY_EXTENSIONS, save_probabilities
from nnunetv2_msr.inference.quality.calibration import record_measurements
from nnunetv2_msr.inference.quality.measurements import Measurements
from nnunetv2_msr.inference.spool import ProbabilityMode, Spool
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.model.directory import FoldDirectory
from nnunetv2_msr.preprocessing.preprocessor import create_network_input
from nnunetv2_msr.preprocessing.training_intensities import record_training_intensities
from nnunetv2_msr.runtime.threads import get_count_env, get_default_thread_count, get_max_threads
from nnunetv2_msr.training import distributed
from nnunetv2_msr.training.summary import write_summary
from nnunetv2_msr.utils.files import stage_files


def _find_next_stages(trainer: nnUNetTrainer) -> dict[str, Path]:
    """Return the preprocessed data directory of each stage that will read this one's masks."""
    stages = {}
    for name in trainer.configuration_manager.next_stage_names or ():
        directory = Path(
            trainer.preprocessed_dataset_folder_base, trainer.plans_manager.get_configuration(name).data_identifier
        )
        if any(directory.glob("*.pkl")):
            stages[name] = directory
        else:
            trainer.print_to_log_file(f"No masks are written for {name}: preprocess {directory.name}, then run --val.")
    return stages


def _save_for_next_stage(mask: np.ndarray, patch_size: list[int], dataset_class: Any, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    chunking = {}
    if dataset_class is nnUNetDatasetBlosc2:
        blocks, chunks = comp_blosc2_params((1, *mask.shape), tuple(patch_size), mask.itemsize)
        chunking = {"blocks_seg": [*map(int, blocks[1:])], "chunks_seg": [*map(int, chunks[1:])]}
    dataset_class.save_seg(mask, str(file), **chunking)


def _save_mask(prediction: Prediction, context: ModelContext, file: Path) -> None:
    with writing(f"The validation mask {file.name}"):
        context.plans.image_reader_writer_class().write_seg(prediction.mask, str(file), prediction.properties)
        if written := create_file_source(
            file, file.parent, VOLUMES
        ):  # ITK would read a truncated file without an error
            written.open().read()


class _ValidationHandler(CaseHandler[str, float]):
    """Loads preprocessed cases by name, and saves their masks. A case's result is its seconds in the engine."""

    needs_measurements = True

    def __init__(
        self, trainer: nnUNetTrainer, context: ModelContext, dataset: Any, directory: Path, mode: ProbabilityMode
    ) -> None:
        self.trainer, self.context, self.dataset, self.directory = trainer, context, dataset, directory
        self.allocate_probabilities = partial(Spool, directory=directory, mode=mode) if mode else None
        self.measurements: dict[str, Measurements] = {}  # by the file name of the mask
        self.next_stage_datasets = {
            name: infer_dataset_class(str(data))(str(data)) for name, data in _find_next_stages(trainer).items()
        }

    def load(self, case: str) -> PreprocessedCase:
        self.trainer.print_to_log_file(f"predicting {case}")
        data, _, previous_mask, properties = self.dataset.load_case(case)
        previous_mask = None if previous_mask is None else previous_mask[:]
        image = create_network_input(self.context, np.array(data[:]), previous_mask)
        shapes = {name: dataset.load_case(case)[0].shape[1:] for name, dataset in self.next_stage_datasets.items()}
        return PreprocessedCase(image, properties, next_stage_shapes=shapes)

    def save(self, case: str, prediction: Prediction) -> float:
        mask_name = case + self.context.dataset["file_ending"]
        with stage_files(self.directory, last=mask_name) as staging_directory:
            _save_mask(prediction, self.context, staging_directory / mask_name)
            if isinstance(prediction.probabilities, Spool):
                save_probabilities(prediction.probabilities, prediction.properties, staging_directory, case)
        for name, mask in prediction.next_stage_masks.items():
            file = Path(self.trainer.output_folder_base, "predicted_next_stage", name, case)
            dataset_class = type(self.next_stage_datasets[name])
            _save_for_next_stage(mask, self.context.configuration.patch_size, dataset_class, file)
        if prediction.measurements:
            self.measurements[mask_name] = prediction.measurements
        return prediction.engine_seconds


def run_final_validation(trainer: nnUNetTrainer, core_count: int, probability_mode: ProbabilityMode) -> float:
    """Predict and score the validation cases. Return the seconds spent in the network and in resampling.

    Args:
        trainer: Any trainer whose network is in evaluation mode, without deep supervision.
        core_count: The cores of this rank.
        probability_mode: Whether, and at which precision, to save probabilities.
    """
    fold_directory = FoldDirectory(Path(trainer.output_folder))
    directory, extension = fold_directory.validation_directory, trainer.dataset_json["file_ending"]
    context = ModelContext(trainer.plans_manager, trainer.configuration_manager, trainer.dataset_json)
    thread_count = max(get_count_env("nnUNet_def_n_proc", get_default_thread_count(core_count)), 1)
    training, dataset = trainer.get_tr_and_val_datasets()
    # Probabilities of an earlier validation are rewritten, so that they never belong to other weights than the masks.
    probability_mode = probability_mode or any(directory.glob("*.npz"))
    if distributed.is_primary():
        directory.mkdir(exist_ok=True)
        for case in set(training.identifiers) - set(dataset.identifiers):  # an earlier split's would be scored too
            for suffix in (extension, *PROBABILITY_EXTENSIONS):
                (directory / (case + suffix)).unlink(missing_ok=True)
    distributed.wait_for_ranks()

    axes = trainer.inference_allowed_mirroring_axes or ()
    engine = Engine(lambda: [copy.deepcopy(trainer.network)], context, mirror_axes=axes, device=trainer.device)
    handler = _ValidationHandler(trainer, context, dataset, directory, probability_mode)
    cases = dataset.identifiers[distributed.get_rank() :: distributed.get_world_size()]
    seconds = sum(InferencePipeline(context, engine).predict(cases, handler, writer_count=thread_count))
    measurements = dict(ChainMap(*distributed.all_gather(handler.measurements)))
    if distributed.is_primary():
        references = Path(trainer.preprocessed_dataset_folder_base, "gt_segmentations")
        _log_summary(trainer, write_summary(context, references, directory, dataset.identifiers, get_max_threads()))
        record_measurements(fold_directory, measurements)
        record_training_intensities(context, fold_directory.model_directory)
    return seconds


def _log_summary(trainer: nnUNetTrainer, metrics: dict[str, Any]) -> None:
    for label, values in metrics["mean"].items():
        trainer.logger.log_summary(f"final_val/class_{label}_dice", values["Dice"])
    trainer.logger.log_summary("final_val/foreground_dice", metrics["foreground_mean"]["Dice"])
    trainer.print_to_log_file("Validation complete")
    trainer.print_to_log_file("Mean Validation Dice: ", metrics["foreground_mean"]["Dice"])
