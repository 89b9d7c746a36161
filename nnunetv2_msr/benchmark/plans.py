"""Records of the raw files for which plans and preprocessed data are valid."""

from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_msr.datasets.paths import get_nnunet_directory
from nnunetv2_msr.model.plans import restore_stock_preprocessor
from nnunetv2_msr.networks.families import FAMILIES
from nnunetv2_msr.utils.files import compute_digest, compute_file_checksum, read_json, write_json

PLANNERS = {
    "nnUNetPlans": "ExperimentPlanner",
    **{f"nnUNetResEncUNet{size}Plans": f"nnUNetPlannerResEnc{size}" for size in ("M", "L", "XL")},
    **{family.plans_name: family.planner_name for family in FAMILIES.values() if family.has_planner},
}
# The entries of dataset.json that planning reads, and those of the plans that preprocessing reads.
PLANNING_KEYS = ("channel_names", "overwrite_image_reader_writer")
PREPROCESSING_KEYS = (
    "transpose_forward",
    "image_reader_writer",
    "label_manager",
    "foreground_intensity_properties_per_channel",
)
CONFIGURATION_KEYS = ("preprocessor_name", "spacing", "normalization_schemes", "use_mask_for_norm", "resampling_fn")


def get_preprocessing_settings(plans: Any, configuration_name: str) -> list[Any]:
    """Return the entries of `plans` that determine the configuration's preprocessed cases."""
    configuration = PlansManager(restore_stock_preprocessor(plans)).get_configuration(configuration_name).configuration
    settings = {key: value for key, value in configuration.items() if key.startswith(CONFIGURATION_KEYS)}
    return [settings, [plans.get(key) for key in PREPROCESSING_KEYS]]


class PreparationRecords:
    """Reads and writes a dataset's records. If one is missing or differs, the preparation job compares voxels."""

    def __init__(self, dataset_name: str) -> None:
        self.raw, self.preprocessed = (
            get_nnunet_directory(name) / dataset_name for name in ("nnUNet_raw", "nnUNet_preprocessed")
        )
        self.dataset_id = int(dataset_name[7:10])
        self.directory = self.preprocessed / ".provenance"
        self.description = read_json(self.raw / "dataset.json")
        files = sorted(file for file in self.raw.glob("*Tr/[!.]*") if file.is_file())
        checksums = [(file.parent.name, file.name, compute_file_checksum(file)) for file in files]
        self.signature = compute_digest([checksums, [self.description.get(key) for key in PLANNING_KEYS]])

    def read_plans(self, plans_name: str) -> Any:
        """Return the content of the plans file, or None if there is none."""
        return read_json(file) if (file := self.preprocessed / f"{plans_name}.json").exists() else None

    def _read_record(self, name: str) -> dict[str, Any]:
        return read_json(file) if (file := self.directory / f"{name}.json").exists() else {}

    def _write_record(self, name: str, record: dict[str, Any]) -> None:
        self.directory.mkdir(exist_ok=True)
        write_json(self.directory / f"{name}.json", record)

    def read_plans_record(self, plans_name: str) -> dict[str, Any]:
        """Return the record, or an empty one if the plans changed after it was written."""
        record = self._read_record(f"plans_{plans_name}")
        return record if record.get("plans") == compute_digest(self.read_plans(plans_name)) else {}

    def record_plans(self, plans_name: str, *, is_generated: bool) -> None:
        record = {
            "plans": compute_digest(self.read_plans(plans_name)),
            "raw": self.signature,
            "is_generated": is_generated,
        }
        self._write_record(f"plans_{plans_name}", record)

    def are_plans_current(self, plans_name: str) -> bool:
        return self.read_plans_record(plans_name).get("raw") == self.signature

    def _create_data_record(self, plans: dict[str, Any], configuration_name: str) -> tuple[str, dict[str, Any]]:
        """Return the record's name and content. File sizes detect deletions and preprocessing by other commands."""
        configuration = PlansManager(plans).get_configuration(configuration_name).configuration
        directories = [self.preprocessed / name for name in (configuration["data_identifier"], "gt_segmentations")]
        files = [file for directory in directories for file in sorted(directory.glob("[!.]*"))]
        return f"data_{configuration['data_identifier']}", {
            "raw": self.signature,
            "settings": compute_digest([*get_preprocessing_settings(plans, configuration_name), self.description]),
            "files": compute_digest([(file.name, file.stat().st_size) for file in files if file.suffix != ".npy"]),
        }

    def record_data(self, plans_name: str, configuration_name: str) -> None:
        self._write_record(
            *self._create_data_record(read_json(self.preprocessed / f"{plans_name}.json"), configuration_name)
        )

    def is_data_current(self, plans_name: str, configuration_name: str) -> bool:
        plans, description_file = self.read_plans(plans_name), self.preprocessed / "dataset.json"
        if plans is None or configuration_name not in plans["configurations"] or not description_file.exists():
            return False
        name, record = self._create_data_record(plans, configuration_name)
        return self._read_record(name) == record and read_json(description_file) == self.description

    def is_prepared(self, plans_name: str, configuration_name: str) -> bool:
        return self.are_plans_current(plans_name) and self.is_data_current(plans_name, configuration_name)
