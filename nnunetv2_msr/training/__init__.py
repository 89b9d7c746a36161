"""Training. `trainers` has the classes that users name, and `base.Trainer` adapts these modules to nnU-Net's hooks:

- `loop` runs the epochs until `clock` reaches the step or time limit, and `monitor` logs and checks their results.
- `forecast` announces the run's length and its expected finish.
- `data` produces batches, and `steps` runs them through the network, `loss` and `optim`.
- `memory` and `acceleration` decide on activation checkpointing and compilation.
- `pretrained` loads initial weights, and `checkpointing` saves and resumes a run.
- `validation` and `summary` write the final validation.
"""
