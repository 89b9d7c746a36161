"""Distributed training, started by nnU-Net's -num_gpus or by torchrun. All functions also work in one process."""

import atexit
import os
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def is_primary() -> bool:
    return get_rank() == 0


def get_world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def get_local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", get_world_size()))


def init_distributed_device(device: torch.device) -> torch.device:
    """Initialize the process group if torchrun started this process, and return this rank's device."""
    is_torchrun = dist.is_available() and dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if is_torchrun else get_rank())
        torch.cuda.set_device(device)
    if is_torchrun and not is_distributed():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    return device


@cache
def _get_host_group(_world: object) -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))  # ranks may finish a validation hours apart


def all_reduce_max(*values: float) -> list[float]:
    """Return each host value's maximum over all ranks, without synchronizing with the device."""
    if not is_distributed():
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_get_host_group(dist.group.WORLD))
    return tensor.tolist()


def all_gather[Value](value: Value) -> list[Value]:
    """Return the host `value` of each rank, once all ranks have called this function."""
    values = [value] * get_world_size()
    if is_distributed():
        dist.all_gather_object(values, value, group=_get_host_group(dist.group.WORLD))
    return values


def wait_for_ranks() -> None:
    """Block until every rank calls this function: a barrier on the host."""
    all_reduce_max(0)


def all_reduce_sum(local: Tensor) -> Tensor:
    """Return the sum over all ranks. Its gradient is scaled by the world size, which cancels DDP's averaging."""
    if not is_distributed():
        return local
    total = local.detach().clone()
    dist.all_reduce(total)
    return total + get_world_size() * (local - local.detach())
