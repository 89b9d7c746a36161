"""Preprocesses a raw data set for training, with the operators that prediction uses."""

import shutil
from typing import Any, final

import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunetv2_msr.datasets.paths import find_dataset_directory
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.model.plans import STOCK_EQUIVALENT_PREPROCESSORS
from nnunetv2_msr.preprocessing.preprocessor import CPU
from nnunetv2_msr.preprocessing.raw_cases import compact_labels, map_cases, read_labelled_case
from nnunetv2_msr.preprocessing.stock_steps import EXTERIOR_LABEL, has_stock_steps, run_stock_steps
from nnunetv2_msr.utils.files import read_json

COMPRESSION_LEVEL = 1  # of nnU-Net's codec. At its level 5, saving takes longer than all other steps together

ProcessedCase = tuple[np.ndarray, np.ndarray, dict[str, Any]]  # the channels, the labels and the properties


def _sample_class_locations(labels: np.ndarray, context: ModelContext) -> dict[Any, Any]:
    """Return nnU-Net's samples. Its function runs on the labelled voxels alone, so it sorts no coordinates."""
    manager = context.labels
    classes = list(manager.foreground_regions if manager.has_regions else manager.foreground_labels)
    if manager.has_ignore_label:  # any annotated voxel may be a patch's center
        classes.append([EXTERIOR_LABEL, *manager.all_labels])
    values = labels.ravel()
    indices = np.flatnonzero(values >= min((np.min(entry) for entry in classes), default=1))
    samples = DefaultPreprocessor._sample_foreground_locations(values[indices], classes)
    return {
        key: np.stack(np.unravel_index(indices[rows[:, 0]], labels.shape), 1) if len(rows) else rows
        for key, rows in samples.items()
    }


@final
class MSRPreprocessor(DefaultPreprocessor):
    """Gives DefaultPreprocessor's results in less time and memory. Our planners' plans store this name.

    The labels and their sampled locations are identical, and the images equal to float32's precision. Custom
    normalizers and resamplers, and labels that are not non-negative integers, run through DefaultPreprocessor's code.
    """

    def _process_case(
        self, context: ModelContext, voxels: np.ndarray, labels: np.ndarray | None, properties: dict[str, Any]
    ) -> ProcessedCase:
        """Preprocess `voxels`, which may be overwritten, and the compacted `labels`."""
        label_map = np.zeros((1, *voxels.shape[1:]), np.uint8) if labels is None else labels
        is_supported = label_map.dtype.kind == "u" and label_map.shape == (1, *voxels.shape[1:])
        if not (is_supported and has_stock_steps(context.configuration.configuration, has_labels=True)):
            labels = None if labels is None else labels.astype(np.float32)  # as nnU-Net's readers return them
            return super().run_case_npy(
                voxels, labels, properties, context.plans, context.configuration, context.dataset
            )
        voxels = np.require(voxels, np.float32, ["C", "W"])
        image, resampled, cropping = run_stock_steps(context, voxels, label_map[0], properties["spacing"], CPU)
        assert resampled is not None
        label_map = resampled[None].numpy()
        properties |= cropping
        if labels is not None:
            properties["class_locations"] = _sample_class_locations(label_map, context)
            label_map = self.modify_seg_fn(label_map, context.plans, context.dataset, context.configuration)
        dtype = np.int16 if label_map.max() > np.iinfo(np.int8).max else np.int8
        return image.numpy(), label_map.astype(dtype, copy=False), properties

    def run_case_npy(
        self,
        data: np.ndarray,
        seg: np.ndarray | None,
        properties: dict[str, Any],
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: dict[str, Any],
    ) -> ProcessedCase:
        context = ModelContext(plans_manager, configuration_manager, dataset_json)
        labels = None if seg is None else compact_labels(seg)
        return self._process_case(context, data.astype(np.float32, order="C"), labels, properties)

    def _read_and_process_case(self, context: ModelContext, image_files: list[str], label_file: str) -> ProcessedCase:
        """Unlike `run_case`, this does not copy the scan."""
        reader = context.plans.image_reader_writer_class()
        return self._process_case(context, *read_labelled_case(reader, image_files, label_file))

    def run_case_save(
        self,
        output_filename_truncated: str,
        image_files: list[str],
        seg_file: str,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: dict[str, Any],
    ) -> None:
        context = ModelContext(plans_manager, configuration_manager, dataset_json)
        image, labels, properties = self._read_and_process_case(context, image_files, seg_file)
        arrays = image.astype(np.float32, copy=False), labels.astype(np.int16, copy=False)
        (blocks, chunks), (label_blocks, label_chunks) = (
            comp_blosc2_params(array.shape, tuple(configuration_manager.patch_size), array.itemsize) for array in arrays
        )
        layout = {"chunks": chunks, "blocks": blocks, "chunks_seg": label_chunks, "blocks_seg": label_blocks}
        nnUNetDatasetBlosc2.save_case(
            *arrays, properties, output_filename_truncated, clevel=COMPRESSION_LEVEL, **layout
        )

    def run(
        self, dataset_name_or_id: int | str, configuration_name: str, plans_identifier: str, num_processes: int
    ) -> None:
        """Replace the configuration's preprocessed data, with `num_processes` threads."""
        dataset_name = maybe_convert_to_dataset_name(dataset_name_or_id)
        raw, root = (find_dataset_directory(name, dataset_name) for name in ("nnUNet_raw", "nnUNet_preprocessed"))
        plans, dataset_json = (read_json(root / f"{name}.json") for name in (plans_identifier, "dataset"))
        context = ModelContext.from_plans(plans, configuration_name, dataset_json)
        if not has_stock_steps(context.configuration.configuration, has_labels=True):  # they may not be thread-safe
            return super().run(dataset_name, configuration_name, plans_identifier, num_processes)
        cases = get_filenames_of_train_images_and_targets(str(raw), dataset_json)
        if (directory := root / context.configuration.data_identifier).is_dir():
            shutil.rmtree(directory)
        directory.mkdir(parents=True)

        def save_case(case: str) -> None:
            files = cases[case]["images"], cases[case]["label"]
            self.run_case_save(str(directory / case), *files, context.plans, context.configuration, dataset_json)

        map_cases(save_case, cases, num_processes, "Preprocessing cases", self.show_progress_bar)


def create_preprocessor(configuration: ConfigurationManager) -> DefaultPreprocessor:
    """Return the preprocessor that `configuration` names, or ours if that gives the same results."""
    is_equivalent = configuration.preprocessor_name in STOCK_EQUIVALENT_PREPROCESSORS
    return (MSRPreprocessor if is_equivalent else configuration.preprocessor_class)(verbose=False)
