"""Builds a trainer's batch streams."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunetv2_msr.training.data.arena import CaseArena
from nnunetv2_msr.training.data.batch_stream import BatchStream
from nnunetv2_msr.training.data.cases import CaseReader
from nnunetv2_msr.training.data.reference_stream import ReferenceStream
from nnunetv2_msr.training.data.sampler import Sampler
from nnunetv2_msr.training.data.spec import Augmentation, BatchSpec
from nnunetv2_msr.training.fallback import report_fallback

HOST_CACHE_BYTES = 2**30
MAX_PREFETCH_THREADS, MAX_UPLOAD_THREADS = 8, 4


def _create_specs(trainer: nnUNetTrainer, target_sizes: Sequence[Sequence[int]] | None) -> list[BatchSpec]:
    rotation, in_plane, crop_size, axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    configuration = trainer.configuration_manager
    validation = BatchSpec(
        batch_size=int(trainer.batch_size),
        channel_count=len(configuration.use_mask_for_norm),
        patch_size=configuration.patch_size,
        crop_size=configuration.patch_size,
        label_manager=trainer.label_manager,
        target_sizes=target_sizes,
        is_cascaded=trainer.is_cascaded,
        foreground_fraction=trainer.oversample_foreground_percent,
        probabilistic_oversampling=trainer.probabilistic_oversampling,
    )
    augmentation = Augmentation(
        rotation, in_plane, axes or (), np.flatnonzero(configuration.use_mask_for_norm).tolist()
    )
    return [replace(validation, crop_size=crop_size, augmentation=augmentation), validation]


def _verify_kernels(trainer: nnUNetTrainer) -> bool:
    try:
        from nnunetv2_msr.training.data.kernel_check import check_kernels  # imports Triton, which may be missing

        check_kernels(trainer.device)
    except Exception as error:
        report_fallback("The data kernels failed, so batches use torch operators.", error, trainer.print_to_log_file)
        return False
    return True


def create_batch_streams(
    trainer: nnUNetTrainer,
    *,
    seeds: Sequence[Sequence[int]],
    first_indices: Sequence[int],
    target_sizes: Sequence[Sequence[int]] | None,
    worker_count: int,
    device_bytes: int,
    use_kernels: bool,
) -> tuple[BatchStream, BatchStream]:
    """Return the training stream and the validation stream.

    Args:
        trainer: Supplies the cases, the batch size, the plans and the device.
        seeds: The seed of each stream.
        first_indices: The index of each stream's first batch.
        target_sizes: The size of each deep-supervision target, or None for a single target.
        worker_count: The number of loader workers: threads with the kernels, otherwise processes.
        device_bytes: The device memory that the cases of both streams may occupy. Training cases come first.
        use_kernels: Whether to run the Triton kernels instead of the reference transforms.
    """
    specs, datasets = _create_specs(trainer, target_sizes), trainer.get_tr_and_val_datasets()
    worker_counts = (worker_count, worker_count // 3)

    def create_sampler(stream: int, reader: CaseReader) -> Sampler:
        return Sampler(specs[stream], reader, datasets[stream].identifiers, seeds[stream])

    def create_reference_stream(stream: int) -> BatchStream:
        count = worker_counts[stream]
        reader = CaseReader(datasets[stream], cache_bytes=HOST_CACHE_BYTES // max(count, 1), cache_volumes=True)
        sampler = create_sampler(stream, reader)
        return ReferenceStream(sampler, trainer.device, first_index=first_indices[stream], worker_count=count)

    if not (use_kernels and _verify_kernels(trainer)):
        return create_reference_stream(0), create_reference_stream(1)

    from nnunetv2_msr.training.data.kernel_stream import KernelStream

    shared_reader = CaseReader(datasets[0], cache_bytes=HOST_CACHE_BYTES, cache_volumes=False)
    arena = CaseArena(
        shared_reader,
        [case for dataset in datasets for case in dataset.identifiers],
        specs[0],
        trainer.device,
        capacity_bytes=device_bytes,
        thread_count=min(max(worker_count // 2, 1), MAX_UPLOAD_THREADS),
        log=trainer.print_to_log_file,
    )

    def create_kernel_stream(stream: int) -> BatchStream:
        count = min(max(worker_counts[stream], 1), MAX_PREFETCH_THREADS)
        sampler = create_sampler(stream, shared_reader)
        return KernelStream(sampler, arena, first_index=first_indices[stream], thread_count=count)

    return create_kernel_stream(0), create_kernel_stream(1)
