"""The device's work in a training step and in a validation step."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nnunetv2_msr import ops
from nnunetv2_msr.networks.unet import has_plain_heads
from nnunetv2_msr.training.acceleration import compile_network, recompute_activations
from nnunetv2_msr.training.loss import DiceCrossEntropy, Head, Outputs, as_list, get_target_format
from nnunetv2_msr.training.optim.update import step_if_finite, use_device_rates

if TYPE_CHECKING:
    from nnunetv2_msr.training.base import Trainer


def move_batch(batch: dict[str, Any], device: torch.device) -> tuple[Tensor, Outputs]:
    """Return the data and the target of `batch` on `device`, without blocking."""
    data, target = batch["data"].to(device, non_blocking=True), batch["target"]
    if isinstance(target, list):
        return data, [level.to(device, non_blocking=True) for level in target]
    return data, target.to(device, non_blocking=True)


class Steps:
    """Runs training and validation steps on the device.

    It reads the loss and the optimizer from `trainer` on each call, because a subclass may replace them.

    Args:
        trainer: An initialized trainer.
        use_graphs: Whether to replay both steps as graphs, which run no Python.
    """

    def __init__(self, trainer: "Trainer", *, use_graphs: bool) -> None:
        self.trainer = trainer
        self.can_fuse_heads = ops.uses_kernels(trainer.device) and has_plain_heads(trainer.network)
        self.network: Callable[..., Outputs] = trainer.network
        if trainer.memory_plan.recomputes_activations:
            recompute_activations(trainer.network)
        if trainer._do_i_compile():
            self.network = compile_network(
                trainer.network, trainer.batch_size, self._get_options(), trainer.print_to_log_file
            )
        if trainer.is_ddp:
            self.network = DistributedDataParallel(self.network, broadcast_buffers=False, gradient_as_bucket_view=True)
        # Both graphs share their memory.
        self.graphs = trainer.backend.capture(self._train_at_rates, self._validate) if use_graphs else []
        self.step_count = 0

    def train(self, data: Tensor, target: Outputs) -> Tensor:
        """Update the weights. Return the loss, or NaN if a non-finite loss or gradient skipped the step."""
        self.step_count += 1
        if not self.graphs:
            return self._train(data, target)
        if self.step_count == 2:  # the eager call of validation then reuses the first step's memory
            self.validate(data, target)
        rates = [data.new_full((), group["lr"]) for group in self.trainer.optimizer.param_groups]
        return self.graphs[0](data, target, rates)

    def validate(self, data: Tensor, target: Outputs) -> tuple[Tensor, Tensor]:
        """Return the loss, and each foreground class's true positives, false positives and false negatives."""
        return (self.graphs[1] if self.graphs else self._validate)(data, target)

    def _train_at_rates(self, data: Tensor, target: Outputs, rates: list[Tensor]) -> Tensor:
        with use_device_rates(self.trainer.optimizer, rates):
            return self._train(data, target)

    def _get_options(self) -> dict[str, Any]:
        """Return the network's keyword arguments. A subclass's own network gets none."""
        options: dict[str, Any] = {"dtype": torch.float16} if self.trainer.grad_scaler else {}
        fuses_heads = self.can_fuse_heads and type(self.trainer.loss) is DiceCrossEntropy
        return options | {"return_features": True} if fuses_heads else options

    def _compute_loss(
        self, network: Callable[..., Outputs], data: Tensor, target: Outputs
    ) -> tuple[Tensor, Tensor, Head | None]:
        """Return the loss, and the finest output: either logits, or features and their head."""
        options = self._get_options()
        loss: Any = self.trainer.loss
        outputs = network(data, **options)
        if "return_features" not in options:
            return loss(outputs, target), as_list(outputs)[0], None
        heads = [(head.weight.flatten(1), head.bias) for head in self.trainer.network.decoder.get_heads()]
        return loss.compute_from_features(outputs, heads[: len(outputs)], target), outputs[0], heads[0]

    def _train(self, data: Tensor, target: Outputs) -> Tensor:
        optimizer, scaler = self.trainer.optimizer, self.trainer.grad_scaler
        optimizer.zero_grad()
        loss = self._compute_loss(self.network, data, target)[0]
        (scaler.scale(loss) if scaler else loss).backward()
        return step_if_finite(optimizer, loss.detach(), self.trainer.recipe.clip_norm, scaler)

    @torch.no_grad()
    def _validate(self, data: Tensor, target: Outputs) -> tuple[Tensor, Tensor]:
        network, target_format = self.trainer.network, get_target_format(self.trainer.label_manager)
        was_training = network.training
        loss, output, head = self._compute_loss(network.eval(), data, target)
        network.train(was_training)
        if head is None:
            counts = ops.count_logit_confusion(output, as_list(target)[0], target_format)
        else:
            counts = ops.count_confusion(output, *head, as_list(target)[0], target_format)
        true_positives, predicted, reference = counts[:, 0 if target_format.has_regions else 1 :]
        return loss, torch.stack([true_positives, predicted - true_positives, reference - true_positives])
