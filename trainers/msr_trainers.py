"""Our trainers, for installs that ignore start-up files."""

from nnunetv2_msr import register
from nnunetv2_msr.training.trainers import *  # noqa: F403

register()  # saved plans also name one of our readers
