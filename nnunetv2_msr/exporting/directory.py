"""Writes the directory of an exported model."""

import logging
from collections.abc import Iterable
from pathlib import Path

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.exporting.description import describe_model
from nnunetv2_msr.exporting.networks import export_network
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.utils.files import stage_files, write_json

log = logging.getLogger(__name__)
DESCRIPTION_FILE = "model.json"


def _check_names_unused(output_directory: Path, names: Iterable[str]) -> None:
    for name in names:
        if (file := output_directory / name).exists(follow_symlinks=False):
            raise UserError(f"{file} exists already. Remove it, or choose another `output`.")


def export_model(model: TrainedModel, output_directory: Path, orientation: str | None) -> list[str]:
    """Write each fold and the description, or nothing if any fold fails. Return the steps that are not described.

    Args:
        model: The model, with the folds to export.
        output_directory: It is created if necessary. No file in it is replaced.
        orientation: That of the training set, for a model that does not record it.
    """
    network_files = [f"fold_{fold}.onnx" for fold in model.folds]
    description = describe_model(model, network_files, orientation)
    _check_names_unused(output_directory, [DESCRIPTION_FILE, *network_files])
    input_shape = (model.context.input_channels, *model.context.configuration.patch_size)
    model.check_weights()
    output_directory.mkdir(parents=True, exist_ok=True)
    with stage_files(output_directory, last=DESCRIPTION_FILE) as scratch_directory:
        for name, network in zip(network_files, model.load_networks(), strict=True):
            error = export_network(network, input_shape, scratch_directory / name)
            log.info("%s agrees with PyTorch to %.1e of the largest logit.", name, error)
        write_json(scratch_directory / DESCRIPTION_FILE, description)
        _check_names_unused(output_directory, [file.name for file in scratch_directory.iterdir()])
    return description["custom_steps"]
