"""Converts the weights of timm's PVTv2 to those of MSR-UNet's encoder."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from nnunetv2_msr.errors import UserError, reading
from nnunetv2_msr.weights.adapting import Weight, create_spatial_weight
from nnunetv2_msr.weights.keys import rename_key

RENAME_RULES = (
    (r"^patch_embed", "stages.0.downsample"),
    (r"^stages", "encoder.levels"),
    (r"downsample\.proj", "0"),
    (r"downsample\.norm", "1.0"),
    (r"(levels\.\d)\.norm", r"\1.1.2"),
    (r"blocks", "1.1.blocks"),
    (r"norm1", "norm"),
    (r"norm2", "feed_forward.0.0"),
    (r"attn\.q\.", "attention.query."),
    (r"attn\.kv", "attention.keys.0.key_value"),
    (r"attn\.sr", "attention.keys.0.reduce"),
    (r"attn\.norm", "attention.keys.0.norm"),
    (r"attn\.proj", "attention.output"),
    (r"mlp\.fc1", "feed_forward.0.1.widen"),
    (r"mlp\.dwconv", "feed_forward.0.1.depthwise"),
    (r"mlp\.fc2", "feed_forward.0.1.narrow"),
)


def _convert_weight(name: str, values: Tensor, head_width: int) -> Weight:
    if "key_value" in name:  # timm orders the rows by key or value first, and we by head first
        values = values.unflatten(0, (2, -1, head_width)).transpose(0, 1).flatten(0, 2)
    if name.endswith("depthwise.weight"):  # our layer adds its input
        values[..., 1, 1] -= 1
    return create_spatial_weight(values, "kernel") if values.ndim == 4 else Weight(values)


def read_pvt(file: Path) -> dict[str, Weight]:
    with reading(str(file)):
        tensors = load_file(file)
    if not {"patch_embed.proj.weight", "stages.0.blocks.0.attn.kv.weight"} <= tensors.keys():
        raise UserError(f"{file} is not a PVTv2 of timm's.")
    head_width = len(tensors["patch_embed.proj.weight"])  # the first stage has one head
    renamed = {rename_key(name, RENAME_RULES): values.float() for name, values in tensors.items()}
    return {name: _convert_weight(name, values, head_width) for name, values in renamed.items()}
