"""N4 bias correction and affine registration of a head scan to a template, with SimpleITK.

Both images are arrays of one orientation, and a position is an index times the spacing. A header's origin and tilt are
not needed, because the registration starts from the top of the head.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from nibabel.affines import from_matvec
from scipy import ndimage

from nnunetv2_msr.errors import UserError, describe_cause
from nnunetv2_msr.images.orientation import get_left_right_axis

LEVEL_SPACINGS_MM = (8, 4, 2)
BIAS_SPACING_MM, BIAS_ITERATIONS = 5, (20, 20, 20)
INITIAL_PITCHES_DEGREES = (0, -25, 25)
INITIAL_SCALES = (1, 0.82)  # the MNI templates are larger than most heads
# The heights, from the top of the head, that count for its center, the metric and the check. They exclude the neck.
CENTER_HEIGHT_MM, MASK_HEIGHT_MM, INTERIOR_HEIGHT_MM = 100, 150, 120
# In this unit of length, equal steps in the matrix and in the translation move the head's voxels about equally far.
OPTIMIZER_UNIT_MM = 40
MASK_MARGIN_MM, INTERIOR_DEPTH_MM = 6, 16
SAMPLE_COUNT, SAMPLING_SEED, HISTOGRAM_BINS = 20_000, 1, 32  # the seed 0 would select the clock
DETAIL_SIGMAS_MM = (3, 8)
MIN_EXTENT_MM, MAX_NEGATIVE_FRACTION = 40, 0.1
MIN_CORRELATION, MIN_COVERAGE, MAX_SCALE = 0.5, 0.9, 1.6


@dataclass(frozen=True)
class Registration:
    voxels: np.ndarray  # the corrected scan on the template's grid
    scan_to_template: np.ndarray  # 4x4, between z, y, x indices
    correlation: float  # of the two images' detail inside the head


def _create_image(voxels: np.ndarray, spacing: Sequence[float]) -> sitk.Image:
    image = sitk.GetImageFromArray(voxels.astype(np.float32, copy=False))
    image.SetSpacing([float(step) for step in spacing[::-1]])
    return image


def _downsample(image: sitk.Image, spacing_mm: float) -> sitk.Image:
    return sitk.BinShrink(image, [max(round(spacing_mm / step), 1) for step in image.GetSpacing()])


def _convert_to_optimizer_unit(image: sitk.Image) -> sitk.Image:
    converted = sitk.Image(image)
    converted.SetSpacing(np.divide(image.GetSpacing(), OPTIMIZER_UNIT_MM))
    converted.SetOrigin(np.divide(image.GetOrigin(), OPTIMIZER_UNIT_MM))
    return converted


def _copy_grid(values: np.ndarray, reference: sitk.Image) -> sitk.Image:
    image = sitk.GetImageFromArray(values)
    image.CopyInformation(reference)
    return image


def _clip_outliers(image: sitk.Image) -> sitk.Image:
    voxels = sitk.GetArrayFromImage(image)
    return _copy_grid(voxels.clip(0, np.percentile(voxels, 99.8)), image)


def _find_foreground(image: sitk.Image) -> np.ndarray:
    """Return the largest connected component above Otsu's threshold, with gaps closed and holes filled."""
    is_bright = np.pad(sitk.GetArrayFromImage(sitk.OtsuThreshold(_clip_outliers(image), 0, 1)), 2)
    components, _ = ndimage.label(ndimage.binary_closing(is_bright, iterations=2))
    largest = np.bincount(components.ravel(), minlength=2)[1:].argmax() + 1
    return ndimage.binary_fill_holes(components == largest)[2:-2, 2:-2, 2:-2]


def _select_top(foreground: np.ndarray, image: sitk.Image, orientation: str, height_mm: float) -> np.ndarray:
    """Return the part of `foreground` that is within `height_mm` of its most superior voxel."""
    steps = np.multiply([{"S": 1, "I": -1}.get(letter, 0) for letter in orientation], image.GetSpacing())
    heights = np.tensordot(steps[::-1], np.indices(foreground.shape), 1)
    return foreground & (heights > heights.max(where=foreground, initial=-np.inf) - height_mm)


def _find_head_center(image: sitk.Image, orientation: str) -> np.ndarray:
    """Return the x, y, z centroid of the top of the head."""
    top = _select_top(_find_foreground(image), image, orientation, CENTER_HEIGHT_MM)
    return np.argwhere(top).mean(0)[::-1] * image.GetSpacing() + image.GetOrigin()


def _check_image(image: sitk.Image, name: str) -> None:
    if (extent := min(np.multiply(image.GetSize(), image.GetSpacing()))) < MIN_EXTENT_MM or min(image.GetSize()) < 4:
        raise UserError(f"{name} has {image.GetSize()} voxels and is {extent:.3g} mm thick, so it holds no whole head.")
    low, high = np.percentile(sitk.GetArrayFromImage(_downsample(image, BIAS_SPACING_MM)), [1, 99])
    if high <= max(low, 0) or low < -MAX_NEGATIVE_FRACTION * high:
        raise UserError(f"{name} is not a magnitude MR image: its percentiles 1 and 99 are {low:.4g} and {high:.4g}.")


def _estimate_bias(scan: sitk.Image) -> sitk.Image:
    """Return N4's multiplicative field on a coarse grid. Its geometric mean in the head is 1."""
    coarse = _downsample(scan, BIAS_SPACING_MM)
    mask = sitk.OtsuThreshold(_clip_outliers(coarse), 0, 1)
    corrector = sitk.N4BiasFieldCorrectionImageFilter()
    corrector.SetMaximumNumberOfIterations(BIAS_ITERATIONS)
    corrector.SetNumberOfWorkUnits(1)
    corrector.Execute(coarse, mask)
    log_field = sitk.GetArrayFromImage(corrector.GetLogBiasFieldAsImage(coarse))
    return _copy_grid(np.exp(log_field - log_field[sitk.GetArrayViewFromImage(mask) > 0].mean()), coarse)


def _resample_corrected(scan: sitk.Image, bias: sitk.Image, grid: sitk.Image, transform: sitk.Transform) -> sitk.Image:
    field = sitk.Resample(bias, grid, transform, useNearestNeighborExtrapolator=True)
    return sitk.Divide(sitk.Resample(scan, grid, transform), field)


def _optimize_transform(fixed: sitk.Image, mask: sitk.Image, moving: sitk.Image, transform: sitk.Transform) -> float:
    """Maximize the mutual information in `mask` by updating `transform` in place, and return it.

    The images are in mm, and `transform` is in `OPTIMIZER_UNIT_MM`.
    """
    fixed, mask, moving = map(_convert_to_optimizer_unit, (fixed, mask, moving))
    method, spacing = sitk.ImageRegistrationMethod(), min(fixed.GetSpacing())
    method.SetNumberOfWorkUnits(1)  # the order of the threads' sums would vary between runs
    method.SetMetricAsMattesMutualInformation(HISTOGRAM_BINS)
    method.SetMetricFixedMask(mask)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(SAMPLE_COUNT / fixed.GetNumberOfPixels(), 1), SAMPLING_SEED)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(spacing / 2, spacing / 200, 100, 0.7, 1e-8)
    method.SetInitialTransform(transform)
    method.Execute(fixed, moving)
    return -method.GetMetricValue()


def _extract_detail(image: sitk.Image) -> np.ndarray:
    """Return a difference of Gaussians, which keeps the ventricles and fissures, and removes the head's outline."""
    voxels, spacing = sitk.GetArrayFromImage(image), image.GetSpacing()[::-1]
    fine, coarse = (ndimage.gaussian_filter(voxels, np.divide(sigma, spacing)) for sigma in DETAIL_SIGMAS_MM)
    return fine - coarse


class Template:
    """A template that scans are registered to. Threads may share it.

    Args:
        voxels: The z, y, x image.
        spacing: Its voxel size in mm, in the same order.
        orientation: That of `voxels` and of every scan.
        name: Names the template in error messages.
    """

    def __init__(self, voxels: np.ndarray, spacing: Sequence[float], orientation: str, name: str) -> None:
        self._voxels, self.spacing, self.orientation = voxels, list(spacing), orientation
        image = _create_image(voxels, spacing)
        _check_image(image, name)
        self._center = _find_head_center(coarse := _downsample(image, LEVEL_SPACINGS_MM[1]), orientation)
        foreground, coarse_spacing = _find_foreground(coarse), coarse.GetSpacing()[::-1]
        head = _select_top(foreground, coarse, orientation, MASK_HEIGHT_MM)
        self._mask = ndimage.distance_transform_edt(~head, coarse_spacing) <= MASK_MARGIN_MM
        self._interior = ndimage.distance_transform_edt(foreground, coarse_spacing) > INTERIOR_DEPTH_MM
        self._interior &= _select_top(foreground, coarse, orientation, INTERIOR_HEIGHT_MM)
        if not self._interior.any():
            raise UserError(f"{name} shows no head: its foreground is under {2 * INTERIOR_DEPTH_MM} mm thick.")

    def _find_transform(self, template: sitk.Image, scan: sitk.Image) -> sitk.AffineTransform:
        """Return the transform from positions in `template` to positions in `scan`."""
        levels = [[_downsample(image, spacing) for image in (template, scan)] for spacing in LEVEL_SPACINGS_MM]
        mask = _copy_grid(self._mask.astype(np.uint8), levels[1][0])
        center = self._center / OPTIMIZER_UNIT_MM
        translation = _find_head_center(levels[1][1], self.orientation) / OPTIMIZER_UNIT_MM - center
        pitch_axis = np.eye(3)[2 - get_left_right_axis(self.orientation)]
        (fixed, moving), candidates = levels[0], []
        for pitch, scale in itertools.product(INITIAL_PITCHES_DEGREES, INITIAL_SCALES):
            start = sitk.Similarity3DTransform(scale, pitch_axis, math.radians(pitch), translation, center)
            candidates.append(sitk.AffineTransform(start.GetMatrix(), translation, center))
        transform = max(candidates, key=lambda candidate: _optimize_transform(fixed, mask, moving, candidate))
        for fixed, moving in levels[1:]:
            _optimize_transform(fixed, mask, moving, transform)
        translation = np.multiply(transform.GetTranslation(), OPTIMIZER_UNIT_MM)
        return sitk.AffineTransform(transform.GetMatrix(), translation, self._center)

    def _check_result(self, template: sitk.Image, scan: sitk.Image, transform: sitk.AffineTransform) -> float:
        """Return the correlation of the two images' detail, or raise UserError if the registration has failed."""
        template, scan = (_downsample(image, LEVEL_SPACINGS_MM[1]) for image in (template, scan))
        moved, is_covered = (sitk.Resample(image, template, transform) for image in (scan, scan * 0 + 1))
        coverage = sitk.GetArrayFromImage(is_covered)[self._interior].mean()
        with np.errstate(invalid="ignore", divide="ignore"):
            correlation = np.corrcoef([_extract_detail(image)[self._interior] for image in (template, moved)])[0, 1]
        matrix = np.reshape(transform.GetMatrix(), (3, 3))
        largest, _, smallest = np.linalg.svd(matrix, compute_uv=False)
        if not correlation >= MIN_CORRELATION:
            cause = f"the aligned images correlate by {correlation:.2f}, and the minimum is {MIN_CORRELATION}"
        elif coverage < MIN_COVERAGE:
            cause = f"the scan covers {coverage:.0%} of the template's interior, and the minimum is {MIN_COVERAGE:.0%}"
        elif max(largest, 1 / smallest) > MAX_SCALE or np.linalg.det(matrix) < 0:
            cause = f"the head would measure {smallest:.2f} to {largest:.2f} times the template's"
        else:
            return float(correlation)
        raise _create_failure(cause)

    def register(self, voxels: np.ndarray, spacing: Sequence[float]) -> Registration:
        """Correct the bias of a z, y, x scan, and resample it onto the template. Raise UserError if that fails."""
        scan, template = _create_image(voxels, spacing), _create_image(self._voxels, self.spacing)
        _check_image(scan, "The scan")
        try:
            bias, coarse = _estimate_bias(scan), _downsample(scan, LEVEL_SPACINGS_MM[-1])
            corrected = _clip_outliers(_resample_corrected(coarse, bias, coarse, sitk.Transform()))
            transform = self._find_transform(template, corrected)
        except RuntimeError as error:
            raise _create_failure(describe_cause(error).rstrip(".")) from None
        correlation = self._check_result(template, corrected, transform)
        offset = np.array(transform.TransformPoint((0, 0, 0)))[::-1]
        matrix = np.reshape(transform.GetMatrix(), (3, 3))[::-1, ::-1]
        template_to_scan = from_matvec(matrix * self.spacing / np.reshape(spacing, (3, 1)), offset / spacing)
        registered = sitk.GetArrayFromImage(_resample_corrected(scan, bias, template, transform))
        return Registration(registered, np.linalg.inv(template_to_scan), correlation)


def _create_failure(cause: str) -> UserError:
    return UserError(
        f"The registration to the template failed: {cause}. Check that the scan shows a whole head with the template's "
        "contrast, and that its header states the right orientation and voxel size."
    )
