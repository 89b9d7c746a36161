"""Adds what pyproject.toml cannot: the start-up files, and two top-level directories installed inside the package."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# Python 3.15 runs the .start file in place of the .pth file, whose imports it deprecates.
START_UP = {
    "nnunetv2_msr.start": "_nnunetv2_msr_hook:register\n",
    "nnunetv2_msr.pth": "import _nnunetv2_msr_hook; _nnunetv2_msr_hook.register()\n",
}


class BuildWithStartUp(build_py):
    def run(self) -> None:
        super().run()
        # An editable build discards build_lib; its wheel is packed from install_lib.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        for name, line in START_UP.items():
            Path(root, name).write_text(line, encoding="ascii")


setup(
    packages=[*find_packages(include=["nnunetv2_msr*"]), "nnunetv2_msr.plans", "nnunetv2_msr.trainers"],
    package_dir={"nnunetv2_msr.plans": "plans", "nnunetv2_msr.trainers": "trainers"},
    package_data={
        "nnunetv2_msr": ["py.typed"],
        "nnunetv2_msr.inference.directory": ["*.html"],
        "nnunetv2_msr.report": ["*.html"],
        "nnunetv2_msr.plans": ["*.json"],
    },
    py_modules=["_nnunetv2_msr_hook"],
    cmdclass={"build_py": BuildWithStartUp},
)
