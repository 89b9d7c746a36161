"""Estimates a step's memory, and decides whether to recompute activations."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nnunetv2_msr.backends import Backend
from nnunetv2_msr.model.plans import get_planned_family
from nnunetv2_msr.networks.families import CONTROL_FAMILY
from nnunetv2_msr.planning.cost import GIB, measure_cost
from nnunetv2_msr.planning.task import ModelScale, PlanningTask

if TYPE_CHECKING:
    from nnunetv2_msr.training.base import Trainer

# On a CPU, attention keeps its scores and the heap fragments. The estimate counts neither.
CPU_OVERHEAD_FACTOR = 1.8
# The fraction of the GPU memory beyond a step's that training cases may occupy. Other folds may start later.
CASE_MEMORY_FRACTION = 0.5


@dataclass(frozen=True)
class MemoryPlan:
    parameter_count: int
    estimated_bytes: float  # of one step on a GPU
    recomputes_activations: bool

    def get_case_bytes(self, backend: Backend) -> int:
        """Return the device memory that resident cases may occupy."""
        return max(int(CASE_MEMORY_FRACTION * (backend.get_free_bytes() - self.estimated_bytes)), 0)


def plan_memory(trainer: "Trainer") -> MemoryPlan:
    """Recompute activations if a step exceeds the GPU's memory or, on a CPU, nnU-Net's need for the same plans."""
    cost, activation_bytes = measure_cost(trainer._build_network), trainer.dtype.itemsize
    estimated_bytes = cost.estimate_gpu_gib(trainer.batch_size, activation_bytes) * GIB
    if total_bytes := trainer.backend.get_total_bytes():
        return MemoryPlan(cost.parameters, estimated_bytes, estimated_bytes > total_bytes)
    host_bytes = CPU_OVERHEAD_FACTOR * cost.estimate_tensor_bytes(trainer.batch_size, activation_bytes)
    return MemoryPlan(cost.parameters, estimated_bytes, host_bytes > _estimate_stock_bytes(trainer))


def _estimate_stock_bytes(trainer: "Trainer") -> float:
    """Return the memory of nnUNetTrainer on the same plans, or infinity if there is no other U-Net to compare with."""
    planned = trainer.configuration_manager.configuration | trainer.model_settings.planned
    if trainer.family == CONTROL_FAMILY or get_planned_family(planned):
        return float("inf")
    task = PlanningTask(
        CONTROL_FAMILY, None, planned, trainer.num_input_channels, trainer.label_manager.num_segmentation_heads
    )
    cost = task.measure_cost(ModelScale("base", tuple(planned["patch_size"]), planned["batch_size"]), {})
    return max(cost.estimate_tensor_bytes(planned["batch_size"], activation_bytes=4), GIB)
