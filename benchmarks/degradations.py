"""Changes to a labelled scan: faults that should lower its Dice, and legitimate variants that must not be refused."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage


@dataclass(frozen=True)
class Scan:
    image: np.ndarray  # z, y, x
    labels: np.ndarray
    spacing: tuple[float, ...]
    orientation: str

    @classmethod
    def read(cls, image_file: Path, label_file: Path) -> "Scan":
        image, labels = sitk.ReadImage(image_file, sitk.sitkFloat32), sitk.ReadImage(label_file, sitk.sitkUInt8)
        orientation = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())
        return cls(*map(sitk.GetArrayFromImage, (image, labels)), image.GetSpacing()[::-1], orientation)

    def crop(self, *box: slice) -> "Scan":
        return replace(self, image=self.image[box], labels=self.labels[box])

    def compute_distances(self, rng: np.random.Generator) -> np.ndarray:
        """Return each voxel's distance from a random labelled one, in units of the labels' RMS radius."""
        points = np.argwhere(self.labels) * self.spacing
        offsets = np.moveaxis(np.indices(self.image.shape), 0, -1) * self.spacing - rng.choice(points)
        return np.linalg.norm(offsets, axis=-1) / np.sqrt(points.var(0).sum())


def add_noise(scan: Scan, severity: float, rng: np.random.Generator) -> Scan:
    return replace(scan, image=scan.image + rng.normal(0, severity * scan.image.std(), scan.image.shape))


def blur(scan: Scan, severity: float, rng: np.random.Generator) -> Scan:
    return replace(
        scan, image=ndimage.gaussian_filter(scan.image, 3 * severity * min(scan.spacing) / np.array(scan.spacing))
    )


def add_ghost(scan: Scan, severity: float, rng: np.random.Generator) -> Scan:
    ghost = np.roll(scan.image, scan.image.shape[1] // 8, 1)
    return replace(scan, image=scan.image + 0.5 * severity * (ghost - scan.image))


def add_bias_field(scan: Scan, severity: float, rng: np.random.Generator) -> Scan:
    field = ndimage.zoom(rng.normal(size=(2, 4, 4)), np.divide(scan.image.shape, (2, 4, 4)), order=1)
    return replace(scan, image=(scan.image - scan.image.min()) * np.exp(severity * field) + scan.image.min())


def add_signal_void(scan: Scan, severity: float, rng: np.random.Generator) -> Scan:
    return replace(scan, image=np.where(scan.compute_distances(rng) < 0.7 * severity, scan.image.min(), scan.image))


def rotate(scan: Scan, severity: float, rng: np.random.Generator) -> Scan:
    """Turn the slices by 90 degrees, as a wrong header would."""
    image, labels = (np.rot90(array, axes=(1, 2)) for array in (scan.image, scan.labels))
    return replace(scan, image=image, labels=labels, spacing=tuple(scan.spacing[axis] for axis in (0, 2, 1)))


def misstate_spacing(scan: Scan, severity: float, rng: np.random.Generator) -> Scan:
    return replace(scan, spacing=tuple(step / (1 + severity) for step in scan.spacing))


def keep_half(scan: Scan, rng: np.random.Generator) -> Scan:
    middle = len(scan.image) // 2
    return scan.crop(slice(middle) if rng.random() < 0.5 else slice(middle, None))


def crop_tightly(scan: Scan, rng: np.random.Generator) -> Scan:
    points = np.argwhere(scan.labels)
    return scan.crop(
        *(slice(max(low - 4, 0), high + 5) for low, high in zip(points.min(0), points.max(0), strict=True))
    )


def crop_beside_structures(scan: Scan, rng: np.random.Generator) -> Scan:
    """Keep the largest box beside the labels, so that no structure is present."""
    points, crops = np.argwhere(scan.labels), []
    for axis, (low, high) in enumerate(zip(points.min(0), points.max(0), strict=True)):
        crops += [scan.crop(*[slice(None)] * axis, part) for part in (slice(low), slice(high + 1, None))]
    return max(crops, key=lambda crop: np.count_nonzero(crop.image > scan.image.min()))


def add_lesion(scan: Scan, rng: np.random.Generator) -> Scan:
    """Replace a ball at a structure with bright tissue."""
    is_lesion = scan.compute_distances(rng) < 0.4
    image = np.where(is_lesion, np.percentile(scan.image[scan.labels > 0], 80), scan.image)
    return replace(scan, image=image, labels=scan.labels * ~is_lesion)


FAULTS = (add_noise, blur, add_ghost, add_bias_field, add_signal_void, rotate, misstate_spacing)
LEGITIMATE_VARIANTS = (keep_half, crop_tightly, crop_beside_structures, add_lesion)
