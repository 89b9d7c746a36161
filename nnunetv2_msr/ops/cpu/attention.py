"""Attention by plain products, which beat the fused kernel on a few hundred keys if the scores stay in the cache."""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nnunetv2_msr.ops.cpu import layers
from nnunetv2_msr.ops.layout import concatenate

MAX_SAVED_SCORES = 2**24  # above this, the backward pass recomputes a batch's scores in chunks


def _attend_by_products(queries: Tensor, keys: Tensor, values: Tensor, key_mask: Tensor | None = None) -> Tensor:
    scores = keys @ queries.mT
    if key_mask is not None:
        scores += torch.where(key_mask.mT, 0, -math.inf).to(scores.dtype)
    return (scores.softmax(-2).mT @ values).transpose(1, 2)


def attend(queries: Tensor, keys: Tensor, values: Tensor, key_mask: Tensor | None = None) -> Tensor:
    score_count = queries[0, ..., 0].numel() * keys.shape[2]
    if torch.is_grad_enabled() and score_count > layers.CACHED_VALUES:
        return NotImplemented
    inputs = [queries, keys * keys.shape[-1] ** -0.5, values, *([] if key_mask is None else [key_mask])]
    if torch.is_grad_enabled() and score_count * len(queries) > MAX_SAVED_SCORES:
        chunks = zip(*(x.split(MAX_SAVED_SCORES // 4 // score_count) for x in inputs), strict=True)
        return torch.cat([checkpoint(_attend_by_products, *chunk, use_reentrant=False) for chunk in chunks])

    def attend_in_chunks(queries: Tensor, *others: Tensor) -> Tensor:
        chunks = queries.chunk(max(score_count // layers.CACHED_VALUES, 1), dim=2)  # one sample may exceed the cache
        return concatenate([_attend_by_products(chunk, *others) for chunk in chunks], dim=1)

    return layers.map_samples(*inputs, function=attend_in_chunks, sample_size=score_count)
