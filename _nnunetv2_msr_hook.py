"""Adds a lazy module with our classes to each directory in which nnU-Net searches for classes.

Every interpreter of the environment runs this at its start, so it imports only `sys` until nnU-Net is in use.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from importlib.machinery import ModuleSpec
    from types import ModuleType, TracebackType
    from typing import Any

TRAINERS = (
    "nnUNetTrainerMSRUNet",
    "nnUNetTrainerMSRUNet_paper",
    "nnUNetTrainerMISSFormer",
    "nnUNetTrainerUNesT",
    "nnUNetTrainerUNesT_paper",
    "nnUNetTrainerUNesTBridge",
    "nnUNetTrainerUNetControl",
    "nnUNetTrainerUNETR",
    "nnUNetTrainerSwinUNETR",
    "nnUNetTrainerSegResNet",
)
PLANNERS = ("nnUNetPlannerMSRUNet", "nnUNetPlannerUNesT")
_ORIENTATION = "_[RLAPSI][RLAPSI][RLAPSI]"
# The directory that nnU-Net scans -> our module, and the names (or patterns) that it exports there.
EXPORTS = {
    "nnunetv2/training/nnUNetTrainer": ("nnunetv2_msr.training.trainers", TRAINERS),
    "nnunetv2/experiment_planning": ("nnunetv2_msr.planning.planners", PLANNERS),
    "nnunetv2/experiment_planning/dataset_fingerprint": (
        "nnunetv2_msr.preprocessing.fingerprint",
        ("MSRFingerprintExtractor",),
    ),
    "nnunetv2/preprocessing/preprocessors": ("nnunetv2_msr.preprocessing.training_data", ("MSRPreprocessor",)),
    "nnunetv2/preprocessing": ("nnunetv2_msr.preprocessing.published", ("PublishedPreprocessor", "MNIPreprocessor")),
    "nnunetv2/preprocessing/resampling": ("nnunetv2_msr.preprocessing.resampling", ("resample_from_first_voxel",)),
    "nnunetv2/imageio": (
        "nnunetv2_msr.images.readers",
        (
            *(reader + _ORIENTATION * count for reader in ("SimpleITKIO", "NibabelIO") for count in (1, 3)),
            "SourceValues_*",
        ),
    ),
}
LAZY_MODULE = "nnunetv2_msr_exports"


class _DirectoryFinder:
    """Python's own finder for a directory, plus the lazy module, for which it is also the loader."""

    def __init__(self, finder: "Any", source: str, names: tuple[str, ...]) -> None:
        self._finder, self._source, self._names = finder, source, names

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._finder, name)

    def iter_modules(self, prefix: str = "") -> "Iterator[tuple[str, bool]]":
        import pkgutil

        yield from pkgutil.iter_importer_modules(self._finder, prefix)  # type: ignore[attr-defined]
        yield prefix + LAZY_MODULE, False

    def find_spec(self, fullname: str, target: "ModuleType | None" = None) -> "ModuleSpec | None":
        if fullname.rpartition(".")[2] != LAZY_MODULE:
            return self._finder.find_spec(fullname, target)
        from importlib.machinery import ModuleSpec

        return ModuleSpec(fullname, self)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        vars(module)["__getattr__"] = self._load_attribute

    def _load_attribute(self, name: str) -> "Any":
        from fnmatch import fnmatchcase
        from importlib import import_module

        if not any(fnmatchcase(name, pattern) for pattern in self._names):
            raise AttributeError(name)
        try:
            return getattr(import_module(self._source), name)
        except AttributeError as error:
            # The scan asks with hasattr, and would report a broken install as "not found".
            raise ImportError(f"nnunetv2_msr could not load {name}: {error}") from error


def _get_exports(path: str) -> "tuple[str, tuple[str, ...]] | None":
    tail = "/" + str(path).replace("\\", "/").rstrip("/")
    return next((exports for directory, exports in EXPORTS.items() if tail.endswith("/" + directory)), None)


def _create_finder(path: str) -> "Any":
    exports = _get_exports(path)
    if exports is not None:
        for hook in sys.path_hooks:
            if hook is not _create_finder:
                try:
                    return _DirectoryFinder(hook(path), *exports)
                except ImportError:
                    continue
    raise ImportError("not a directory that nnU-Net scans")


def _describe_exception(error: BaseException) -> str | None:
    """Return the message for a user error. A run that does not use the plugin keeps nnU-Net's tracebacks."""
    if "nnunetv2_msr" in sys.modules:
        from nnunetv2_msr.runtime.error_reporting import describe_user_error

        if message := describe_user_error(error):
            return message
    # A misspelt name never imports our package. nnU-Net raises these for a trainer, its model directory and a planner.
    if type(error) in (RuntimeError, FileNotFoundError, TypeError) and {"-tr", "-pl"} & set(sys.argv):
        from nnunetv2_msr.model.class_lookup import describe_unknown_class

        return describe_unknown_class(sys.argv)
    return None


def install_exception_hook() -> None:
    """Report user errors without a traceback if the program is one of nnU-Net's commands. Safe to call again."""
    program = "".join(sys.argv[:1]).replace("\\", "/").rpartition("/")[2].removesuffix(".exe")
    previous_hook = sys.excepthook

    def report_exception(kind: "type[BaseException]", error: BaseException, trace: "TracebackType | None") -> None:
        if message := _describe_exception(error):
            print(f"{program}: {message}", file=sys.stderr)
        elif kind is not KeyboardInterrupt or "nnunetv2_msr" not in sys.modules:
            previous_hook(kind, error, trace)

    if program.startswith("nnUNetv2_") and getattr(previous_hook, "__module__", None) != __name__:
        sys.excepthook = report_exception


def register() -> None:
    """Make our trainers, planners, readers and preprocessors visible to nnU-Net in this process. Safe to call again."""
    if _create_finder not in sys.path_hooks:
        sys.path_hooks.insert(0, _create_finder)
        install_exception_hook()
        for path in [path for path in sys.path_importer_cache if _get_exports(path)]:
            del sys.path_importer_cache[path]
