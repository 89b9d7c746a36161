"""A stock model whose mask is known exactly, and depends on the direction of the x axis."""

import json

import numpy as np
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

THRESHOLD = 100


def compute_expected_mask(voxels):
    """Label 1 where the first channel exceeds THRESHOLD, shifted by one voxel along x."""
    return np.roll(voxels > THRESHOLD, 1, -1).astype(np.uint8)


def create_shift_model(directory, reader, extension, spacing=(8, 6, 6), channel_names=("intensity",)):
    """`spacing` is z, y, x, or y, x for a model of 2D images."""
    rank, channel_count = len(spacing), len(channel_names)
    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": {
            "n_stages": 2,
            "features_per_stage": [1, 1],
            "conv_op": f"torch.nn.Conv{rank}d",
            "kernel_sizes": [[3] * rank] * 2,
            "strides": [[1] * rank, [2] * rank],
            "n_conv_per_stage": [1, 1],
            "n_conv_per_stage_decoder": [1],
        },
        "_kw_requires_import": ["conv_op"],
    }
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "patch_size": [8, 16, 16][-rank:],
        "spacing": spacing,
        "normalization_schemes": ["NoNormalization"] * channel_count,
        "use_mask_for_norm": [False] * channel_count,
        "architecture": architecture,
    }
    for kind in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg", "order": 1}
    plans = {
        "dataset_name": "Dataset900_Shift",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "original_median_spacing_after_transp": [999, *spacing][-3:],
        "original_median_shape_after_transp": [8 if rank == 3 else 1, 16, 16],
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "configurations": {"shift": configuration},
        "foreground_intensity_properties_per_channel": {str(index): {} for index in range(channel_count)},
    }
    network, center = (
        get_network_from_plans(*architecture.values(), channel_count, 2, deep_supervision=False),
        [1] * rank,
    )
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.zero_()
        network.encoder.stages[0][0].convs[0].conv.weight[0, 0, *center[1:], 0] = 1
        network.decoder.stages[0].convs[0].conv.weight[0, 1, *center] = 1
        network.decoder.seg_layers[0].weight[1, 0] = 1
        network.decoder.seg_layers[0].bias[1] = -THRESHOLD
    checkpoint = {
        "network_weights": network.state_dict(),
        "trainer_name": "nnUNetTrainer",
        "inference_allowed_mirroring_axes": None,
        "init_args": {"configuration": "shift"},
    }
    description = {
        "channel_names": dict(enumerate(channel_names)),
        "labels": {"background": 0, "object": 1},
        "file_ending": extension,
    }
    (directory / "fold_0").mkdir(parents=True)
    torch.save(checkpoint, directory / "fold_0/checkpoint_final.pth")
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(description))
    return directory
