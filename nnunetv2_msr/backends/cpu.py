"""The CPU backend."""

import ctypes
import platform

import torch

from nnunetv2_msr.backends.base import Backend
from nnunetv2_msr.backends.cpu_rewrites import merge_up_stages, pack_convolutions
from nnunetv2_msr.networks.base import SegmentationNetwork
from nnunetv2_msr.runtime.threads import count_allocated_cores, get_count_env

# Cropping is a small part of a step, and a worker takes a whole core from the network.
CORES_PER_WORKER = 8
# A larger batch exceeds the cache.
MAX_VOXELS_PER_THREAD, MAX_BATCH_VOXELS = 2**17, 2**21


class CpuBackend(Backend):
    def select_stock_dtype(self, is_tuned: bool) -> torch.dtype:
        return self.select_dtype("auto") if is_tuned else torch.float32

    def configure_training(self, core_count: int) -> int:
        worker_count = get_count_env("nnUNet_n_proc_DA", core_count // CORES_PER_WORKER)
        torch.set_num_threads(max(get_count_env("OMP_NUM_THREADS", max(core_count - worker_count, 1)), 1))
        self.keep_freed_memory()
        return worker_count

    def get_batch_voxels(self) -> int:
        return min(MAX_VOXELS_PER_THREAD * min(torch.get_num_threads(), count_allocated_cores()), MAX_BATCH_VOXELS)

    def keep_freed_memory(self, enabled: bool = True) -> None:
        """By default glibc returns large blocks to the system, and every step pays to fault them in again."""
        if platform.libc_ver()[0] == "glibc":
            trim_threshold, mmap_threshold, mmap_max = -1, -3, -4  # from malloc.h
            libc = ctypes.CDLL(None)
            libc.mallopt(mmap_max, 0 if enabled else 2**16)
            libc.mallopt(trim_threshold, -1 if enabled else 2**26)
            if not enabled:  # the thresholds that glibc reaches by itself
                libc.mallopt(mmap_threshold, 2**25)
                libc.malloc_trim(0)

    def _rewrite_modules(self, network: SegmentationNetwork) -> None:
        merge_up_stages(network)
        pack_convolutions(network)
