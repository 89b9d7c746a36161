"""Converts logits to labels and probabilities on the scan's grid. A mask stays on the device until it is complete."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunetv2_msr import ops
from nnunetv2_msr.inference.quality.assessment import Assessment
from nnunetv2_msr.inference.quality.measurements import Measurements
from nnunetv2_msr.inference.sinks import AxisGrid, LinearSink, VolumeSink
from nnunetv2_msr.inference.sliding_window import Sink, SinkFactory
from nnunetv2_msr.inference.spool import Spool
from nnunetv2_msr.model.context import ModelContext, is_stock_label_manager
from nnunetv2_msr.ops.logits import Sampling
from nnunetv2_msr.preprocessing.resampling import (
    FROM_FIRST_VOXEL,
    compute_first_voxel_positions,
    compute_source_positions,
    find_nearest_neighbor_axis,
    is_stock_resampling,
)

ProbabilityAllocator = Callable[[tuple[int, ...]], np.ndarray | Spool]  # returns zeros of the given shape


@dataclass(frozen=True, eq=False)
class Prediction:
    """The output for one case. `mask` and `probabilities` are on the scan's grid, in the model's orientation."""

    mask: np.ndarray  # with consecutive label values
    probabilities: np.ndarray | Spool | None
    properties: dict[str, Any]  # nnU-Net's record of the preprocessing
    next_stage_masks: Mapping[str, np.ndarray]  # by configuration name, each on that configuration's preprocessed grid
    label_counts: np.ndarray | None = None  # the voxels of each label value; None after post-processing
    fold_masks: Sequence[np.ndarray] = ()  # each fold's own mask, if the handler asks for them; not post-processed
    uncertainty: np.ndarray | None = None  # of `compute_uncertainty`, if the handler asks for it
    measurements: Measurements | None = None
    assessment: Assessment | None = None
    notes: Sequence[str] = ()
    engine_seconds: float = 0.0  # in the networks and in resampling their logits
    total_seconds: float = 0.0  # from loading to post-processing


def compute_uncertainty(logits: Tensor, *, has_regions: bool) -> Tensor:
    """Return the probability that a voxel's label is wrong, in percent. With regions, the least certain one counts."""
    confidence = logits.abs().amin(-1).sigmoid() if has_regions else logits.softmax(-1).amax(-1)
    return confidence.mul_(-100).add_(100).round_()


@dataclass(frozen=True)
class _CroppedProbabilities:
    """A writable view of the cropped region of a scan's probabilities, in the network's axis order."""

    probabilities: np.ndarray | Spool
    corner: Sequence[int]
    transpose_backward: Sequence[int]

    def write_planes(self, axis: int, first: int, values: np.ndarray) -> None:
        starts = [start + first * (index == axis) for index, start in enumerate(self.corner)]
        box = (slice(starts[index], starts[index] + values.shape[index + 1]) for index in self.transpose_backward)
        self.probabilities[(slice(None), *box)] = values.transpose(0, *(index + 1 for index in self.transpose_backward))


class _Mask:
    """A mask that each attempt allocates anew, on the device of its logits."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        self.shape, self.dtype = tuple(shape), dtype

    def allocate(self, device: torch.device) -> Tensor:
        # Few of torch's operators support the wider unsigned types.
        self.values = torch.zeros(
            self.shape, dtype=torch.uint8 if self.dtype == np.uint8 else torch.int32, device=device
        )
        return self.values

    def download(self) -> np.ndarray:
        return self.values.cpu().numpy().astype(self.dtype, copy=False)


@dataclass(frozen=True)
class _ExportTarget:
    """The arrays that logits are exported to, in the network's axis order."""

    context: ModelContext
    source_shape: Sequence[int]
    source_spacing: Sequence[float]
    spacing: Sequence[float]
    mask: Tensor
    probabilities: _CroppedProbabilities | None = None
    is_uncertainty: bool = False  # whether `mask` receives the uncertainty instead of the labels

    def create_sink(self, axis: int) -> Sink:
        configuration = self.context.configuration.configuration
        axes = list(zip(self.source_shape, self.mask.shape, self.source_spacing, self.spacing, strict=True))
        is_stock = is_stock_label_manager(self.context.labels)
        if is_stock and is_stock_resampling(configuration, "probabilities", order=1):
            nearest_axis = find_nearest_neighbor_axis(self.source_spacing, self.spacing)
            grids = [
                AxisGrid(compute_source_positions(size, new_size, nearest=True), "nearest")
                if index == nearest_axis
                else AxisGrid(compute_source_positions(size, new_size, nearest=False), "resize")
                for index, (size, new_size, *_) in enumerate(axes)
            ]
        elif is_stock and FROM_FIRST_VOXEL.items() <= configuration.items():
            grids = [AxisGrid(compute_first_voxel_positions(*values), "linear") for values in axes]
        else:
            return VolumeSink(self._write_volume, self.source_shape, axis)
        return LinearSink(partial(self._write_interpolated, axis), [grids.pop(axis), *grids], self.mask.device)

    def _write_volume(self, logits: np.ndarray) -> None:
        resample = self.context.configuration.resampling_fn_probabilities
        resampled = resample(logits, tuple(self.mask.shape), self.source_spacing, self.spacing)
        self._write_planes(0, 0, torch.as_tensor(resampled).movedim(0, -1))

    def _write_interpolated(self, axis: int, first: int, logits: Tensor, samplings: Sequence[Sampling]) -> None:
        if self.probabilities is None and not (self.context.labels.has_regions or self.is_uncertainty):
            self._write_labels(axis, first, ops.interpolate_argmax(logits, samplings))
        else:
            self._write_planes(axis, first, ops.interpolate(logits, samplings))

    def _write_labels(self, axis: int, first: int, labels: Tensor) -> None:
        self.mask.movedim(axis, 0)[first : first + len(labels)] = labels

    def _write_planes(self, axis: int, first: int, planes: Tensor) -> None:
        labels, logits = self.context.labels, planes.movedim(-1, 0)
        if self.is_uncertainty:
            self._write_labels(axis, first, compute_uncertainty(planes, has_regions=labels.has_regions))
        elif is_stock_label_manager(labels) and not labels.has_regions:  # nnU-Net's argmax needs the host
            self._write_labels(axis, first, ops.argmax(planes))
        else:
            self._write_labels(axis, first, labels.convert_logits_to_segmentation(logits))
        if self.probabilities is not None:
            values = labels.apply_inference_nonlin(logits).cpu().numpy()
            self.probabilities.write_planes(axis, first, np.moveaxis(values, 1, axis + 1))


class CaseExport:
    """Receives a case's logits through `sink_factories`, and then returns its prediction.

    Args:
        context: The model's plans and dataset.json.
        logit_shape: The spatial shape of the preprocessed image.
        properties: nnU-Net's record of the preprocessing.
        allocate_probabilities: Returns the array for the probabilities. None exports only masks.
        next_stage_shapes: The preprocessed shape for each configuration that refines this one's mask.
        is_uncertainty: Whether `mask` receives the uncertainty instead of the labels. It needs a stock label manager.
    """

    def __init__(
        self,
        context: ModelContext,
        logit_shape: Sequence[int],
        properties: dict[str, Any],
        allocate_probabilities: ProbabilityAllocator | None,
        next_stage_shapes: Mapping[str, Sequence[int]],
        is_uncertainty: bool = False,
    ) -> None:
        self.context, self.logit_shape, self.properties = context, tuple(logit_shape), properties
        self.shape = [properties["shape_before_cropping"][axis] for axis in context.plans.transpose_backward]
        self.spacing = context.transpose_axes(properties["spacing"])
        self.logit_spacing = context.get_network_spacing(self.spacing)
        self.mask_spacing: Sequence[float] = properties["spacing"]
        self.is_uncertainty = is_uncertainty
        self.mask = _Mask(self.shape, np.dtype(np.uint8) if is_uncertainty else context.mask_dtype)
        self.next_stage_masks = {name: _Mask(shape, context.mask_dtype) for name, shape in next_stage_shapes.items()}
        self.probabilities = None
        if allocate_probabilities:
            self.probabilities = allocate_probabilities((context.num_classes, *self.shape))
            if not context.labels.has_regions:  # voxels outside the crop are background
                self.probabilities[:1, :, :, :] = np.ones((1, 1, 1, 1), np.float32)

    @property
    def sink_factories(self) -> list[SinkFactory]:
        return [self._create_sink, *(partial(self._create_next_sink, mask) for mask in self.next_stage_masks.values())]

    def _create_sink(self, axis: int, device: torch.device) -> Sink:
        plans, mask = self.context.plans, self.mask.allocate(device)
        if not is_stock_label_manager(self.context.labels):
            return VolumeSink(self._export_with_nnunet, self.logit_shape, axis)
        bounds, probabilities = self.properties["bbox_used_for_cropping"], None
        if self.probabilities is not None:
            corner = [start for start, _ in bounds]
            probabilities = _CroppedProbabilities(self.probabilities, corner, plans.transpose_backward)
        cropped = mask.permute(plans.transpose_forward)[tuple(slice(*extent) for extent in bounds)]
        source = (self.logit_shape, self.logit_spacing)
        target = _ExportTarget(self.context, *source, self.spacing, cropped, probabilities, self.is_uncertainty)
        return target.create_sink(axis)

    def _create_next_sink(self, mask: _Mask, axis: int, device: torch.device) -> Sink:
        source = (self.logit_shape, self.logit_spacing)
        return _ExportTarget(self.context, *source, self.logit_spacing, mask.allocate(device)).create_sink(axis)

    def _export_with_nnunet(self, logits: np.ndarray) -> None:
        """Run nnU-Net's export, which calls every method that a custom label manager may override."""
        from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape

        arguments = (self.context.plans, self.context.configuration, self.context.labels, self.properties)
        mask = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, *arguments, self.probabilities is not None, num_threads_torch=torch.get_num_threads()
        )
        if self.probabilities is not None:
            mask, self.probabilities[:, :, :, :] = mask[0], mask[1].astype(np.float32, copy=False)
        self.mask.values.copy_(torch.as_tensor(mask))

    def download(self) -> Prediction:
        """Copy the finished masks to the host."""
        counts = torch.bincount(self.mask.values.view(-1), minlength=max(self.context.labels.all_labels) + 1)
        next_stage_masks = {name: mask.download() for name, mask in self.next_stage_masks.items()}
        return Prediction(
            self.mask.download(), self.probabilities, self.properties, next_stage_masks, counts.cpu().numpy()
        )
