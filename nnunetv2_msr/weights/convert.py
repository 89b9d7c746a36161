"""Converts a published UNesT checkpoint to a model directory. plans/published.json describes the models."""

import re
from pathlib import Path
from typing import Any, Literal

from PIL import Image, ImageDraw

from nnunetv2_msr.datasets.paths import get_new_dataset_directory
from nnunetv2_msr.errors import UserError
from nnunetv2_msr.model.checkpoints import PROGRESS_KEY, write_checkpoint
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.migrations import FORMAT_VERSION
from nnunetv2_msr.model.plans import SETTINGS_KEY, Plans
from nnunetv2_msr.planning.resolve import resolve_model_settings
from nnunetv2_msr.planning.stored import create_placeholder_architecture
from nnunetv2_msr.planning.task import PlanningTask
from nnunetv2_msr.preprocessing.published import MNIPreprocessor, PublishedPreprocessor
from nnunetv2_msr.preprocessing.resampling import FROM_FIRST_VOXEL, create_stock_resampling_config
from nnunetv2_msr.utils.files import create_directory_atomically, write_json
from nnunetv2_msr.utils.settings import Settings, parse_value, read_presets
from nnunetv2_msr.weights.hub import download_file
from nnunetv2_msr.weights.unest import PATCH_SIZE, read_unest

TRAINER, PLANS, CONFIGURATION = "nnUNetTrainerUNesT", "nnUNetPlans", "3d_fullres"
BUNDLE_WEIGHTS = "models/model.pt"
HUB_ID = re.compile(r"[\w-]+/[\w-]+")
XYZ_ORDER = [2, 1, 0]  # nnU-Net reads z, y, x


class PublishedModel(Settings, frozen=True):
    """An entry of plans/published.json."""

    credit: str
    channel: Literal["CT", "T1"]
    spacing: tuple[float, float, float]  # x, y, z
    window: tuple[float, float] | None  # in HU, scaled to 0..1. None: a z-score in MNI space
    labels: list[str]  # from value 1 on

    def __str__(self) -> str:
        if self.window is None:
            return f"{self.channel} scans in MNI305 space, as a z-score of the non-zero voxels"
        spacing, (low, high) = "x".join(f"{step:g}" for step in self.spacing), self.window
        return f"{self.channel} scans, resampled to {spacing} mm, with {low:g} to {high:g} HU as 0 to 1"


def _find_checkpoint_file(source: str) -> Path:
    path = Path(source)
    if HUB_ID.fullmatch(source) and not path.exists():
        return download_file(source, BUNDLE_WEIGHTS)
    file = path / BUNDLE_WEIGHTS if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"{file} does not exist. Give a checkpoint, a MONAI bundle's directory, or a Hugging Face id.")
    return file


def _create_preprocessing(model: PublishedModel) -> tuple[dict[str, Any], dict[str, float]]:
    """Return the configuration entries, and the intensity statistics that make CTNormalization apply the window."""
    if model.window is None:
        entries = {"preprocessor_name": MNIPreprocessor.__name__, "normalization_schemes": ["ZScoreNormalization"]}
        return entries | {"use_mask_for_norm": [True]} | create_stock_resampling_config("probabilities", order=1), {}
    low, high = model.window
    entries = {"preprocessor_name": PublishedPreprocessor.__name__, "normalization_schemes": ["CTNormalization"]}
    intensities = {"percentile_00_5": low, "percentile_99_5": high, "mean": low, "std": high - low}
    intensities |= {"min": low, "max": high, "median": (low + high) / 2}
    return entries | {"use_mask_for_norm": [False]} | FROM_FIRST_VOXEL, intensities


def _create_plans(model: PublishedModel, preset: str, dataset_name: str) -> Plans:
    preprocessing, intensities = _create_preprocessing(model)
    configuration: Any = preprocessing | {
        "data_identifier": f"{PLANS}_{CONFIGURATION}",
        "batch_size": 1,
        "patch_size": PATCH_SIZE,
        "spacing": model.spacing,
        "architecture": create_placeholder_architecture("unest", None),
        "batch_dice": False,
    }
    settings = resolve_model_settings(
        PlanningTask("unest", preset, configuration, 1, len(model.labels) + 1),
        {"patch_size": PATCH_SIZE, "network": {}, "recipe": {}},
        recipe_name="unest-paper",
        augmentation_limits={"mirror_axes": [], "max_rotation_degrees": 0},
        device_type="cpu",
        dataset_voxel_count=0,
        planned={},
    )
    return {
        "dataset_name": dataset_name,
        "plans_name": PLANS,
        "original_median_spacing_after_transp": model.spacing,
        "original_median_shape_after_transp": PATCH_SIZE,
        "image_reader_writer": "NibabelIO_RAS",
        "transpose_forward": XYZ_ORDER,
        "transpose_backward": XYZ_ORDER,
        "configurations": {CONFIGURATION: configuration | {SETTINGS_KEY: settings.to_json()}},
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {"0": intensities},
    }


def _write_zip_placeholders(model_directory: ModelDirectory) -> None:
    """Write the files of a training that nnUNetv2_export_model_to_zip requires. They hold no measurement."""
    write_json(model_directory.fingerprint_file, {})
    fold_directory = model_directory.get_fold(0)
    fold_directory.validation_directory.mkdir()
    summary: dict[str, Any] = {"metric_per_case": [], "mean": {}, "foreground_mean": {}}
    write_json(fold_directory.summary_file, summary)
    plot = Image.new("L", (400, 40), "white")
    ImageDraw.Draw(plot).text((10, 14), "Converted from published weights: there is no training curve.")
    plot.save(fold_directory.progress_plot_file)


def convert_checkpoint(source: str, target: Path | int) -> tuple[Path, PublishedModel]:
    """Write a model directory for a published checkpoint, and return its path and the description of the model.

    Args:
        source: A checkpoint file, the directory of a MONAI bundle, or a bundle's Hugging Face id.
        target: The new model directory, or the number of a new data set in nnUNet_results.
    """
    preset, network = read_unest(_find_checkpoint_file(source))
    weights = network.state_dict()
    models = parse_value(read_presets("published"), dict[str, PublishedModel], "published models")
    names_by_class_count = {len(model.labels) + 1: name for name, model in models.items()}
    channels, classes = network.input_shape[0], len(weights["decoder.seg_layers.0.bias"])
    if channels != 1 or classes not in names_by_class_count:
        raise UserError(
            f"{source} has {channels} channels and {classes} classes, so its preprocessing is not known. The published "
            f"models have one channel, and {', '.join(map(str, names_by_class_count))} classes. In Python, load_unest "
            "opens any."
        )
    dataset_name = name = names_by_class_count[classes]
    model = models[name]
    if isinstance(target, int):
        dataset_directory = get_new_dataset_directory("nnUNet_results", target, name)
        target = ModelDirectory.from_names(dataset_directory, TRAINER, PLANS, CONFIGURATION).path
        dataset_name = dataset_directory.name
    dataset_json = {
        "name": name,
        "reference": model.credit,
        "channel_names": {"0": model.channel},
        "labels": {label: value for value, label in enumerate(["background", *model.labels])},
        "numTraining": 0,
        "file_ending": ".nii.gz",
    }
    checkpoint = {
        "network_weights": weights,
        "trainer_name": TRAINER,
        "init_args": {"configuration": CONFIGURATION},
        "inference_allowed_mirroring_axes": None,
        PROGRESS_KEY: {"format_version": FORMAT_VERSION, "training_cases": []},
    }
    with create_directory_atomically(target) as staging_path:
        directory = ModelDirectory(staging_path)
        write_json(directory.plans_file, _create_plans(model, preset, dataset_name))
        write_json(directory.dataset_file, dataset_json)
        directory.get_fold(0).path.mkdir()
        write_checkpoint(checkpoint, directory.get_fold(0).get_checkpoint_file())
        _write_zip_placeholders(directory)
    return target, model
