"""Initializes a run from pretrained weights, and checks that they were not trained on its validation cases."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.model.checkpoints import read_checkpoint
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.weights import provenance, transfer

if TYPE_CHECKING:
    from nnunetv2_msr.training.base import Trainer


def load_pretrained(trainer: "Trainer") -> provenance.CasesByDataset:
    """Load the `pretrained` setting into a new run's network. Return the cases that the weights were trained on.

    nnU-Net loads the file of -pretrained_weights itself, so only its cases are checked and returned here.
    """
    cases: provenance.CasesByDataset = {}
    if trainer.model_settings.pretrained and not trainer.fold_directory.list_checkpoints():
        source = transfer.read_pretrained_weights(trainer.model_settings.pretrained, trainer.fold)
        _check_leaks(trainer, source.cases, source.name)
        cases = provenance.merge_cases(cases, source.cases)
        context = ModelContext(trainer.plans_manager, trainer.configuration_manager, trainer.dataset_json)
        build = partial(trainer.build_network_architecture, trainer.plans_manager, trainer.configuration_manager)
        for line in transfer.load_pretrained_weights(trainer.network, context, source, build):
            trainer.print_to_log_file(line)
    if weights_file := provenance.find_stock_pretrained_weights():
        with reading(str(weights_file)):
            checkpoint = read_checkpoint(weights_file)
        file_cases = provenance.find_checkpoint_cases(checkpoint, weights_file)
        _check_leaks(trainer, file_cases, str(weights_file))
        _check_shapes(trainer, checkpoint["network_weights"], weights_file)
        cases = provenance.merge_cases(cases, file_cases)
    return cases


def _check_shapes(trainer: "Trainer", weights: dict[str, Tensor], weights_file: Path) -> None:
    """Raise before nnU-Net's assertion does, because a budget may have selected another network than the source's."""
    shapes = {name: weight.shape for name, weight in weights.items()}
    for name, weight in trainer.network.state_dict().items():
        if ".seg_layers." not in name and shapes.get(name) != weight.shape:
            raise UserError(
                f"-pretrained_weights {weights_file} is of another network: {name} differs. Set "
                "nnUNet_msr_pretrained to its model directory instead, which keeps its architecture."
            )


def _check_leaks(trainer: "Trainer", cases: provenance.CasesByDataset, source_name: str) -> None:
    if trainer.fold != "all":
        training, validation = trainer.do_split()
        provenance.check_no_leakage(cases, trainer.plans_manager.dataset_name, validation, source_name, training)
