"""Run by torchrun. Each rank takes its slice of one batch, and rank 0 saves the loss and gradients of each case."""

import sys
from pathlib import Path

import torch
from nnunetv2.run.run_training import get_trainer_from_args

from nnunetv2_msr.training import distributed


def compute_gradients(trainer, batch, samples):
    trainer.on_train_start()
    loss = trainer.loss(trainer.steps.network(batch["data"][samples]), [level[samples] for level in batch["target"]])
    loss.backward()
    return loss.detach(), [parameter.grad.clone() for parameter in trainer.network.parameters()]


if __name__ == "__main__":
    directory, results = Path(sys.argv[1]), []
    for arguments, batch in torch.load(directory / "cases.pt", weights_only=False):
        trainer = get_trainer_from_args(*arguments, device=torch.device("cpu"))
        results.append(
            compute_gradients(trainer, batch, slice(distributed.get_rank(), None, distributed.get_world_size()))
        )
    if distributed.get_rank() == 0:
        torch.save(results, directory / "gradients.pt")
