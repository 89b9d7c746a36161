"""Determines the orientation to which scans are converted for a model."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunetv2.paths import nnUNet_raw

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.images.orientation import read_header_geometry
from nnunetv2_msr.images.readers.orienting import ORIENTABLE_READERS, get_reader_orientations
from nnunetv2_msr.images.target_orientations import analyze_orientations, select_orientation
from nnunetv2_msr.model.context import ModelContext
from nnunetv2_msr.model.plans import SETTINGS_KEY

AS_STORED = "as_stored"
MAX_RAW_HEADERS = 64
AXIAL_ORDER = re.compile("[RL][AP][SI]")


@dataclass(frozen=True)
class OrientationPolicy:
    targets: tuple[str, ...]  # one orientation, or one per slice plane; empty if scans are not reoriented
    reason: str  # the source of `targets`, for the log
    is_known: bool = True  # False if the training set's orientation could not be determined
    trusts_headers: bool = True
    is_mirror_invariant: bool = False  # used only if not `is_known`

    @property
    def single_target(self) -> str | None:
        return self.targets[0] if len(self.targets) == 1 else None

    def select_target(self, stored: str | None, spacing: Sequence[float] | None) -> str | None:
        """Return the orientation in which the model receives a scan that has the orientation `stored`."""
        return select_orientation(self.targets, stored, spacing)

    def check_orientations(self, orientations: Mapping[str, str]) -> None:
        """Raise UserError if the model's orientation is unknown, and the cases' storage order could affect a mask."""
        examples = {orientation: case for case, orientation in reversed(list(orientations.items()))}
        if self.is_known or not examples:
            return
        if len(examples) > 1:
            cause = "The scans are stored in different orientations"
        elif not all(map(AXIAL_ORDER.fullmatch, examples)):
            cause = "The scans' axes are not in the usual axial order"
        elif not self.is_mirror_invariant:
            cause = "The model was not trained with mirroring along every axis, so a mask depends on the storage order"
        else:
            return
        listed = ", ".join(f"{case} is {orientation}" for orientation, case in list(examples.items())[:3])
        raise UserError(
            f"{cause} ({listed}), and this model does not record its own orientation. Pass that of its training set, "
            "as in `orientation='RAS'`, or set nnUNet_raw to the directory that contains that set. If the scans are "
            f"stored as its training scans were, pass `orientation={AS_STORED!r}`."
        )


def parse_orientation(code: str) -> str | None:
    if code.lower() == AS_STORED:
        return None
    if len(code) != 3 or not all(set(pair) & set(code.upper()) for pair in ("RL", "AP", "SI")):
        raise UserError(
            f"`orientation={code!r}` is invalid. Pass {AS_STORED}, or the directions of the x, y and z axes, as in "
            "RAS or LPS."
        )
    return code.upper()


def _read_raw_orientations(context: ModelContext, reader: str) -> tuple[str, ...] | None:
    raw_directory = Path(nnUNet_raw, context.plans.dataset_name) if nnUNet_raw.is_set() else None
    first_channel = f"_0000{context.dataset['file_ending']}"
    files = (
        sorted(str(file) for file in raw_directory.glob("imagesTr/[!.]*") if file.name.endswith(first_channel))
        if raw_directory
        else []
    )
    geometries = {}
    for file in files[:: len(files) // MAX_RAW_HEADERS + 1]:
        with reading(f"The training scan {file}"):
            geometries[file] = read_header_geometry(file, reader)
    return analyze_orientations(geometries).targets if files else None


def _is_mirror_invariant(context: ModelContext, mirror_axes: Collection[int]) -> bool:
    """Return whether each axis of the patch was mirrored in training, or is spanned by no convolution kernel."""
    kernels = context.configuration.network_arch_init_kwargs.get("kernel_sizes")
    is_per_axis = isinstance(kernels, list) and all(isinstance(sizes, list) for sizes in kernels)
    return all(
        axis in mirror_axes or (is_per_axis and all(sizes[axis] == 1 for sizes in kernels))
        for axis in range(len(context.configuration.patch_size))
    )


def resolve_orientation_policy(
    context: ModelContext, orientation: str | None, mirror_axes: Collection[int]
) -> OrientationPolicy:
    """Use the user's `orientation`, or else the plans, or else the headers in nnUNet_raw.

    `mirror_axes` are the axes that were mirrored in training.
    """
    reader = context.reader_name
    recorded = get_reader_orientations(reader)
    if orientation is not None:
        code = parse_orientation(orientation)
        if code and recorded and (code,) != recorded:
            raise UserError(f"This model was trained in {', '.join(recorded)}, not in {code}. Omit `orientation`.")
        return (
            OrientationPolicy((code,), "as given") if code else OrientationPolicy((), "as given", trusts_headers=False)
        )
    if recorded:
        return OrientationPolicy(recorded, "the model records it")
    if reader not in ORIENTABLE_READERS or SETTINGS_KEY in context.configuration.configuration:
        trusts_headers = context.configuration.configuration.get(SETTINGS_KEY, {}).get("orientation") != AS_STORED
        return OrientationPolicy((), "as in training", trusts_headers=trusts_headers)
    targets = _read_raw_orientations(context, reader)
    if targets is None:
        reason = "the model records none, and its training set is not in nnUNet_raw"
        return OrientationPolicy(
            (), reason, is_known=False, is_mirror_invariant=_is_mirror_invariant(context, mirror_axes)
        )
    return OrientationPolicy(targets, "from the training set in nnUNet_raw")
