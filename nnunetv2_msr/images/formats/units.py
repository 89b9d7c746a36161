"""The length units that headers state."""

from nnunetv2_msr.errors import UserError

MM_PER_UNIT = {
    name: factor
    for factor, names in {
        1e3: "m meter metre",
        25.4: "in inch inches",
        10.0: "cm centimeter centimetre",
        1.0: "mm millimeter millimetre",
        1e-3: "um μm micron micrometer micrometre",
        1e-6: "nm nanometer nanometre",
        1e-7: "å angstrom",
    }.items()
    for name in names.split()
}
UNKNOWN_UNITS = ("", "?", "???", "unknown", "none")
INDEX_UNITS = ("px", "pixel", "pixels", "voxel", "voxels")


def parse_length_unit(unit: str, name: str) -> float | None:
    """Return the millimeters per `unit` of the file `name`: 1 if it is not stated, and None if it counts voxels."""
    key = unit.strip().casefold().replace("\\u00b5", "μ")  # ImageJ escapes the micro sign
    if key in INDEX_UNITS:
        return None
    if key in UNKNOWN_UNITS:
        return 1.0
    if factor := MM_PER_UNIT.get(key) or (len(key) > 3 and MM_PER_UNIT.get(key.removesuffix("s"))):
        return factor
    raise UserError(f"{name} states the length unit {unit!r}, which is not one of m, cm, mm, um, nm and inch.")
