"""Reads the code blocks of the README and the docs, and runs their commands with the smallest budgets."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import chdir
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

from datasets import get_program_path, run_in_process

CHECKOUT = Path(__file__).parents[1]
COMMANDS = [entry.name for entry in entry_points(group="console_scripts") if entry.name.startswith("nnUNetv2_")]
PRINT_CALL = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
# Bash expands each line, and these functions print the resulting calls instead of executing them.
# test_install.py runs pip, and make starts the tests.
SHELL_FUNCTIONS = [
    f'print_call() {{ {shlex.join([sys.executable, "-I", "-S", "-c", PRINT_CALL])} "$@"; }}',
    *(f'{name}() {{ print_call {name} "$@"; }}' for name in COMMANDS),
    "pip() { :; }",
    "make() { :; }",
]
# By command or subcommand. A later flag overrides an earlier one.
EXTRA_FLAGS = {
    "nnUNetv2_plan_and_preprocess": "-npfp 1 -np 1",
    "nnUNetv2_export_model_to_zip": "-f 0",
    "nnUNetv2_train": "-device cpu",
    "benchmark": "-f 0 --minutes 0.02",
}
TRAINING_VARIABLES = {"nnUNet_msr_epochs": "1", "nnUNet_msr_iterations": "2", "nnUNet_msr_batch_size": "2"}


def read_examples(page, language="bash"):
    text = (CHECKOUT / page if page == "README.md" else CHECKOUT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def split_command(example):
    """Return the arguments of a one-command example, with the full paths of its programs."""
    arguments = shlex.split(example.replace("\\\n", ""))
    return [get_program_path(argument) if argument in ("torchrun", *COMMANDS) else argument for argument in arguments]


def _expand_line(line, environment):
    """Return the arguments and environment of each command in `line`, and the shell's environment after it."""
    script = "\n".join([*SHELL_FUNCTIONS, line, "print_call"])
    output = subprocess.check_output(["bash", "-ec", script], env=environment, text=True)
    *calls, (_, environment) = map(json.loads, output.splitlines())
    return calls, environment


def run_examples(blocks, working_directory, **variables):
    """Run the lines of bash `blocks` in order, each nnU-Net command in this process. Return their output."""
    environment, outputs = os.environ | variables, []
    with chdir(working_directory):
        for line in "".join(blocks).replace("\\\n", "").splitlines():
            calls, environment = _expand_line(line, environment)
            for (name, *arguments), call_environment in calls:
                arguments += EXTRA_FLAGS.get(arguments[0] if name == "nnUNetv2_msr" else name, "").split()
                call_environment |= TRAINING_VARIABLES if name == "nnUNetv2_train" else {}
                with mock.patch.dict(os.environ, call_environment, clear=True):
                    outputs.append(run_in_process(name, *arguments))
    return "".join(outputs)
