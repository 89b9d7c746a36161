"""Writes a benchmark's report: the comparisons, with what is known of the models' training."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nnunetv2_msr.benchmark.outside import ReportInputs
from nnunetv2_msr.benchmark.report import figures, tables
from nnunetv2_msr.benchmark.report.comparisons import create_comparisons
from nnunetv2_msr.benchmark.report.methods import describe_benchmark, describe_budgets, list_recorded
from nnunetv2_msr.benchmark.results import BenchmarkResults
from nnunetv2_msr.report.comparison import Comparison
from nnunetv2_msr.report.writer import Gallery, Notice, Report, Section, save_report

DEFINITIONS = {
    "Ensembles": "Folds average their logits, and models their probabilities. Out of fold, an ensemble of models uses "
    "only the folds that held a case out. The best two were chosen on the cross-validation, which flatters their "
    "score there.",
    "Costs": "Means over folds; for an ensemble of models, sums, and the largest memory. GFLOPs are those of one "
    "forward pass of one patch, with a multiply-add as two. Memory is the peak of the GPU or, on a CPU, of the main "
    "process. Out of fold, prediction time is one fold's on preprocessed cases. On the test set it is all folds', "
    "with reading and writing. A dash is a cost that was not recorded.",
}


def _list_notices(results: BenchmarkResults) -> Iterator[Notice]:
    if results.failures:
        text = "This report is incomplete. A model that lacks a fold is in no ranking or ensemble."
        yield Notice("missing", text, True, results.failures)
    budget_text, are_budgets_equal = describe_budgets(results)
    yield Notice("budget", budget_text, not are_budgets_equal)
    if not results.test:
        yield Notice("untested", "There is no labelled test set, so all models' scores are out of fold.", False)


def _create_sections(results: BenchmarkResults, comparisons: Sequence[Comparison]) -> Iterator[Section]:
    for one in comparisons:
        gallery = Gallery("fractions", "Data efficiency", figures.draw_data_efficiency(results, one))
        yield Section(one.key, one.title, "", [tables.create_fold_table(results, one.key)], [gallery])
    setup_tables = [tables.create_model_table(results), tables.create_split_table(results)]
    if not any(one.key == "cv" for one in comparisons):  # without a complete model, the finished folds are still shown
        setup_tables.append(tables.create_fold_table(results, "cv"))
    gallery = Gallery("curves", "Learning curves", figures.draw_learning_curves(results))
    yield Section("setup", "Set-up", "", setup_tables, [gallery])


def write_report(results: BenchmarkResults, output_directory: Path, inputs: ReportInputs) -> str:
    """Write the report in place of an earlier one, and return the rankings as text for the console.

    Args:
        results: The return value of `run_benchmark`.
        output_directory: Receives report.html, methods.txt, tables/ and figures/.
        inputs: The return value of `prepare_report`.
    """
    comparisons = create_comparisons(results, inputs)
    case_lists: dict[str, Iterable[str]] = {
        f"Fold {fold} validates on": one.val for fold, one in results.splits.items()
    }
    recorded = {
        term: "; ".join(list_recorded(results.fold_results, field_name)) or "-"
        for term, field_name in (("Trained with", "versions"), ("Trained on", "device"))
    }
    report = Report(
        results.dataset_name,
        comparisons,
        inputs.options,
        methods=list(describe_benchmark(results, comparisons, inputs)),
        notices=list(_list_notices(results)),
        further_sections=list(_create_sections(results, comparisons)),
        definitions=DEFINITIONS | recorded,
        case_lists=case_lists | ({"The test set is": results.test.cases} if results.test else {}),
    )
    return save_report(report, output_directory)
