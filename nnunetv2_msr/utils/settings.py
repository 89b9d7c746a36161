"""Validated settings, presets and environment variables."""

import os
from importlib.resources import files
from typing import Annotated, Any

import msgspec

from nnunetv2_msr.errors import UserError

Count = Annotated[int, msgspec.Meta(ge=0)]
Size = Annotated[int, msgspec.Meta(ge=1)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
# The upper bounds keep out infinity.
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Subclasses that are saved with a model have no defaults, so that a new default cannot change it."""

    def to_json(self) -> dict[str, Any]:
        return as_json(self)


def as_json(value: Any) -> Any:
    """Return `value` after a JSON round trip: lists for tuples and arrays, Python's numbers for NumPy's."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=lambda array: array.tolist()))


def parse_value(value: Any, kind: Any, description: str) -> Any:
    """Validate `value` against the type `kind`. Numbers may be given as text."""
    try:
        return msgspec.convert(msgspec.to_builtins(value, enc_hook=lambda x: x.tolist()), kind, strict=False)
    except msgspec.ValidationError as error:
        shown = "" if len(repr(value)) > 60 else f" {value!r}"
        raise UserError(f"Invalid {description}{shown}: {error}.") from None


def parse_fields(values: Any, kind: type[Settings], description: str) -> dict[str, Any]:
    """Validate a subset of the fields of `kind`."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    values = parse_value(values, dict[str, Any], description)
    if unknown := values.keys() - types.keys():
        raise UserError(f"There is no {min(unknown)!r} among the {description}. Choose from: {', '.join(types)}.")
    return {name: as_json(parse_value(value, types[name], name)) for name, value in values.items()}


def read_presets(name: str) -> dict[str, Any]:
    return msgspec.json.decode((files("nnunetv2_msr.plans") / f"{name}.json").read_bytes())


def get_bool_env(variable: str, *, default: bool) -> bool:
    """Read an environment variable as nnU-Net reads its own."""
    return os.environ.get(variable, str(default)).lower() in ("true", "1", "t")
