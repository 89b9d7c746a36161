import math
import zlib

import numpy as np
import torch


def seeded_weights(shapes):
    """Return weights that depend only on their names, and not on torch's generator."""
    weights = {}
    for key, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        if key.endswith("pos_embed"):
            values *= 0.2
        elif len(shape) > 1:
            values /= math.sqrt(math.prod(shape[1:]))
        else:
            values = key.endswith("weight") + 0.1 * values
        weights[key] = torch.from_numpy(values).float()
    return weights


def seeded_image(shape):
    return torch.from_numpy(np.random.RandomState(0).standard_normal(shape)).float()
