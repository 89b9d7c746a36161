"""nnU-Net's three directories, and the data sets in them."""

import os
import re
from pathlib import Path

from nnunetv2_msr.errors import UserError

ROOT_VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


def get_nnunet_directory(variable: str) -> Path:
    if not os.environ.get(variable):
        raise UserError(f"nnU-Net needs a directory in {variable}. Set it, as in: export {variable}=~/{variable}")
    return Path(os.environ[variable])


def find_dataset_directory(variable: str, dataset: str | int) -> Path:
    """Return the directory of `dataset`, a number or a full name. Unlike nnU-Net, search only below `variable`."""
    root, text = get_nnunet_directory(variable), str(dataset)
    found = sorted(root.glob(f"Dataset{int(text):03}_*")) if text.isdecimal() else [root / text]
    found = [directory for directory in found if directory.is_dir()]
    if len(found) != 1:
        raise UserError(f"{variable} ({root}) has {len(found) or 'no'} data sets named or numbered {dataset}.")
    return found[0]


def get_new_dataset_directory(variable: str, number: int, name: str) -> Path:
    """Return the path for a new data set. `number` must be unused in all three directories."""
    if not 1 <= number <= 999:
        raise UserError(f"A data set's number lies from 1 to 999, not {number}.")
    for other in ROOT_VARIABLES:
        if os.environ.get(other) and (taken := next(get_nnunet_directory(other).glob(f"Dataset{number:03}_*"), None)):
            raise UserError(f"The number {number} is taken by {taken}. Choose another -d.")
    return get_nnunet_directory(variable) / f"Dataset{number:03}_{''.join(re.findall('[A-Za-z0-9]+', name)) or 'Data'}"
