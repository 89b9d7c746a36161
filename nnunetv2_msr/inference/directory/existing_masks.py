"""Decides whether the mask that a case already has is kept, and creates its row of the table."""

from nnunetv2_msr.errors import UserError
from nnunetv2_msr.inference.directory.mask_files import MaskState
from nnunetv2_msr.inference.directory.outputs import OutputDirectory
from nnunetv2_msr.inference.directory.records import NO_MASK_FIELDS, CaseResult, is_stock_directory
from nnunetv2_msr.inference.directory.tasks import CaseTask


class ExistingMask:
    def __init__(self, output: OutputDirectory, task: CaseTask) -> None:
        self.output, self.task, self.record = output, task, output.records.load(task.name)
        mask_files = self.record.mask_files if task.mask_name in self.record.mask_files else [task.mask_name]
        self.stat_keys = output.masks.get_stat_keys(mask_files)  # first, so that a later edit is noticed
        self.state = output.masks.get_state(self.record, task.mask_name)
        self.row = output.masks.describe_mask(self.record, task.mask_name, self.state)
        self.is_as_predicted = self.row is self.record.prediction
        self.is_outdated = self.state is not MaskState.UNRECORDED and self.record.signature != task.signature

    def is_replaceable(self) -> bool:
        """Return whether a new mask is required, and replaces nothing but an unchanged prediction."""
        if self.state is MaskState.UNCHANGED:
            return self.is_outdated or not (self.output.resume and all(self.stat_keys))
        return self.state is MaskState.ABSENT

    def may_back_up(self) -> bool:
        """Return whether a mask without a matching checksum is moved to the backup directory and predicted again."""
        if self.state in (MaskState.ABSENT, MaskState.UNCHANGED):
            return False
        if self.is_as_predicted:  # by its volumes, which a 2D image does not have
            return self.is_outdated and (bool(self.row.volumes_ml) or self.output.back_up_conflicts)
        is_truncated = self.state is MaskState.UNRECORDED and self.row.status == "failed"
        return self.output.back_up_conflicts or (is_truncated and is_stock_directory(self.output.path))

    def find_grid_difference(self) -> str | None:
        if self.is_as_predicted:
            return None
        return self.output.masks.find_grid_difference(self.task.mask_name, self.task.inputs.grid)

    def create_kept_result(self) -> CaseResult:
        """Return the kept mask's row. Raise UserError if it is unreadable, or is unrecorded and on another grid."""
        task, output, message = self.task, self.output, self.row.message
        if self.row.status == "failed":
            raise UserError(message)
        if difference := self.find_grid_difference():
            if self.state is MaskState.UNRECORDED:
                raise UserError(
                    f"{output.path / task.mask_name} is not a mask of this scan ({difference}), and is kept. "
                    "Move it away, or choose another `output`."
                )
            message += f" It is not on the grid of its scan: {difference}."
        elif self.is_outdated and self.is_as_predicted:
            message = f"{task.mask_name} may have been edited, and is kept. Remove it to predict this case again."
        elif output.resume and is_stock_directory(output.path) and not (self.is_outdated or self.record.prediction):
            message = ""
        if self.is_outdated:
            message += " The scan, the model or the settings have changed since."
        fields = {name: getattr(self.row, name) for name in NO_MASK_FIELDS} | {"mask": task.mask_name}
        return task.create_result("kept", seconds=self.row.seconds, message=message, **fields)
