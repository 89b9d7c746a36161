"""Converts checkpoints of the authors' UNesT, and of MONAI's bundles of it, to our network."""

import math
import pickle
import re
from os import PathLike

import torch
from torch import Tensor

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.networks.presets import create_network, find_preset
from nnunetv2_msr.networks.unest import unblockify
from nnunetv2_msr.ops.precision import Precision
from nnunetv2_msr.weights.keys import rename_key

PRESETS = ("unest-s", "unest-b", "unest-l")
PATCH_SIZE = (96, 96, 96)
WINDOW = (6, 6, 6)

RENAME_RULES = (
    (r"^module\.", ""),
    (r"^nestViT\.patch_embed\.proj", "encoder.embedding"),
    (r"^nestViT\.levels\.(\d)\.pool", lambda match: f"encoder.aggregations.{int(match[1]) - 1}"),
    (r"^nestViT\.levels", "encoder.levels"),
    (r"^nestViT\.norm", "encoder.bottleneck.0.0"),
    (r"^encoder10\.conv", "encoder.bottleneck.1"),
    (r"^encoder10\.adn\.A", "encoder.bottleneck.2"),
    (r"^encoder1\.layer", "encoder.image_skip"),
    (r"^encoder2\.transp_conv_init\.conv", "encoder.embedding_skips.0.0"),
    (r"^encoder2\.blocks\.0\.conv", "encoder.embedding_skips.0.1"),
    (r"^encoder([34])\.layer", lambda match: f"encoder.level_skips.{int(match[1]) - 3}"),
    (r"^decoder(\d)", lambda match: f"decoder.stages.{int(match[1]) - 1}"),
    (r"^out\.conv\.conv", "decoder.seg_layers.0"),
    (r"transp_conv\.conv", "upsample"),
    (r"conv_block", "body"),
    (r"conv3\.conv", "shortcut.0"),
    (r"(conv[12])\.conv", r"\1"),
    (r"pos_embed", "positions"),
    (r"transformer_encoder", "layers"),
    (r"attn\.qkv", "qkv"),
    (r"attn\.proj", "output"),
    (r"mlp\.fc1", "widen"),
    (r"mlp\.fc2", "narrow"),
)


def _convert_tensor(key: str, tensor: Tensor, heads: list[int]) -> Tensor:
    if key.endswith("positions"):
        blocks = round(tensor.shape[1] ** (1 / 3))
        return unblockify(tensor, WINDOW, tuple(blocks * length for length in WINDOW))[0].movedim(0, -1)
    if key.endswith("output.weight"):
        # The authors merge the heads as (head width, heads). Reordered columns let us merge them the usual way.
        return tensor.unflatten(1, (-1, heads[int(key.split(".")[2])])).mT.flatten(1)
    if "upsample" in key or "embedding_skips" in key:
        return tensor.permute(2, 3, 4, 1, 0).flatten(0, -2)
    if "shortcut" in key or key == "decoder.seg_layers.0.weight":
        return tensor.flatten(1)
    return tensor


def _read_weights(path: str | PathLike[str]) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values and is not safe to open."
        ) from error
    weights = content.get("model", content.get("state_dict", content)) if isinstance(content, dict) else None
    if not isinstance(weights, dict):
        return {}
    return {rename_key(str(key), RENAME_RULES): value for key, value in weights.items() if isinstance(value, Tensor)}


def read_unest(path: str | PathLike[str], precision: Precision = "auto") -> tuple[str, SegmentationNetwork]:
    """Return the name of the checkpoint's preset, and the network with its weights."""
    weights = _read_weights(path)
    if not {"encoder.embedding.weight", "decoder.seg_layers.0.bias"} <= weights.keys():
        raise UserError(f"{path} is not a checkpoint of the authors' UNesT: it has no patch embedding or no head.")
    width, input_channels = weights["encoder.embedding.weight"].shape[:2]
    presets = {find_preset(name).options["widths"][0]: name for name in PRESETS}
    if width not in presets:
        raise UserError(f"{path} has an embedding of width {width}, and sizes S, B and L have {list(presets)}.")
    network = create_network(
        presets[width],
        input_channels=input_channels,
        num_classes=len(weights["decoder.seg_layers.0.bias"]),
        patch_size=PATCH_SIZE,
        outputs=1,
        precision=precision,
    )
    expected = network.state_dict()
    # An old MONAI gave blocks of equal width a shortcut that it never ran.
    weights = {key: tensor for key, tensor in weights.items() if not re.match(r"encoder\.level_skips.*shortcut", key)}
    mismatches = expected.keys() ^ weights.keys()
    mismatches |= {
        key for key in expected.keys() & weights.keys() if weights[key].numel() != math.prod(expected[key].shape)
    }
    if mismatches:
        raise UserError(
            f"{path} does not match {presets[width]} at 96x96x96: {len(mismatches)} tensors, such as {min(mismatches)}."
        )
    heads = find_preset(presets[width]).options["heads"]
    network.load_state_dict({key: _convert_tensor(key, tensor, heads) for key, tensor in weights.items()})
    return presets[width], network.eval()


def load_unest(path: str | PathLike[str], *, precision: Precision = "auto") -> SegmentationNetwork:
    """Load a checkpoint of the UNesT authors' code as a network in eval mode, for 96³ patches in x, y, z order.

    Args:
        path: The checkpoint file, of size S, B or L. It is opened with `weights_only=True`.
        precision: "auto", "bfloat16" or "float32".
    """
    return read_unest(path, precision)[1]
