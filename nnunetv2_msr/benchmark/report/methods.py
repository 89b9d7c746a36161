"""The methods paragraph on training and prediction. It states only what the stored results record."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from nnunetv2_msr.benchmark.outside import ReportInputs
from nnunetv2_msr.benchmark.results import BenchmarkResults, FoldResult, ModelResult
from nnunetv2_msr.report.comparison import Comparison
from nnunetv2_msr.report.methods import join_words

TRAINING_TIME_TOLERANCE = 0.1


def describe_budgets(results: BenchmarkResults) -> tuple[str, bool]:
    """Return a sentence about the training budgets, and whether they were equal for all folds."""
    folds = results.fold_results
    if not folds:
        return "", True
    budget, minutes = folds[0].budget, [fold.training_minutes for fold in folds if fold.training_minutes]
    if any(fold.budget != budget for fold in folds):
        budgets = (f"{model.name}: {_list_budgets(model)}" for model in results.trained_models)
        return f"The budgets differed, so this is no comparison at equal cost. {'; '.join(budgets)}.", False
    if folds[0].budget_unit == "epochs":
        return f"Every fold trained for {budget}. A step's cost depends on the model: see the training times.", True
    if not all(fold.device for fold in folds):
        return f"Each fold had {budget}, but not every fold's device was recorded.", False
    if len({fold.device for fold in folds}) > 1:
        return f"The budgets differed in effect: each fold had {budget}, but on different devices.", False
    if minutes and max(minutes) > (1 + TRAINING_TIME_TOLERANCE) * min(minutes):
        minute_range = f"{min(minutes):.3g} to {max(minutes):.3g}"
        return f"The budgets differed in effect: each fold had {budget}, but took {minute_range}.", False
    return f"Every fold trained for {budget} on the same kind of device.", True


def _list_budgets(model: ModelResult) -> str:
    return " or ".join(dict.fromkeys(fold.budget for fold in model.folds.values()))


def _describe_by_model(models: Sequence[ModelResult], describe_model: Callable[[ModelResult], str]) -> str:
    """Return the models' common description, or else each description with its models."""
    names = defaultdict(list)
    for model in models:
        names[describe_model(model)].append(model.name)
    return join_words(f"{text} ({', '.join(own)})" if len(names) > 1 else text for text, own in names.items())


def _describe_mirroring(model: ModelResult) -> str:
    counts = {None if fold.mirror_axes is None else len(fold.mirror_axes) for fold in model.folds.values()}
    if len(counts) > 1 or (count := counts.pop()) is None:
        return "mirroring that was not recorded"
    return f"mirroring along {count} {'axis' if count == 1 else 'axes'}" if count else "no mirroring"


def list_recorded(folds: Iterable[FoldResult], field_name: str) -> list[str]:
    return sorted({value for fold in folds if (value := getattr(fold, field_name))})


def _describe_training(results: BenchmarkResults, models: Sequence[ModelResult]) -> Iterator[str]:
    folds, cases = [fold for model in models for fold in model.folds.values()], results.training.cases
    grouping = "" if results.has_leak else " by patient"
    used = "" if len(results.splits) == results.fold_count else f", of which we used {len(results.splits)}"
    yield (
        f"The {len(cases)} training cases of {len(set(results.training.patients.values()))} patients were split"
        f"{grouping} into {results.fold_count} fold{'s' * (results.fold_count > 1)}{used}, the same for every model."
    )
    if results.has_leak:
        yield "Some patients were in both training and evaluation cases, which biases the scores."
    yield f"Each fold was trained for {_describe_by_model(models, _list_budgets)}."
    if cascades := [model.name for model in models if model.previous_stage_name]:
        yield f"For {join_words(cascades)}, that is the second stage of a cascade, which took the first stage's masks."
    for model in (model for model in models if model.fraction < 1):
        yield f"{model.name} was trained on {100 * model.fraction:g}% of each fold's training patients."
    adopted = [model.name for model in models if any(fold.is_adopted for fold in model.folds.values())]
    if adopted:
        yield f"For {join_words(adopted)}, previously trained folds were used with unchanged weights."
    for field_name, label in (("device", "Training hardware"), ("versions", "Software")):
        if values := list_recorded(folds, field_name):
            unknown = "" if all(getattr(fold, field_name) for fold in folds) else ", as far as recorded"
            yield f"{label}{unknown}: {'; '.join(values)}."
    yield f"Prediction used a sliding window with {_describe_by_model(models, _describe_mirroring)}."


def describe_benchmark(
    results: BenchmarkResults, comparisons: Sequence[Comparison], inputs: ReportInputs
) -> Iterator[str]:
    """Yield the sentences on the models that are in `comparisons`."""
    names = dict.fromkeys(entry.name for one in comparisons for entry in one.entries if not entry.is_automatic)
    if not names:
        return
    yield f"We {'compared' if len(names) > 1 else 'evaluated'} {join_words(names)} on {results.dataset_name}."
    if models := [model for model in results.trained_models if model.is_complete]:
        yield from _describe_training(results, models)
    for comparison in comparisons:
        cases, own = comparison.describe_cases(), [model for model in models if model.name in comparison.patient_scores]
        if not own:
            yield f"{comparison.title}: {cases}."
        elif comparison.key == "cv":
            yield f"In cross-validation ({cases}), the fold that held a case out predicted it, without post-processing."
        else:
            folds = (
                f"the ensemble of each model's {len(results.splits)} folds" if len(results.splits) > 1 else "each model"
            )
            yield f"The test set of {cases} was predicted by {folds}."
            tested = [model for model in results.models if model.name in comparison.patient_scores]
            if cleaned := [model.name for model in tested if model.postprocessing]:
                yield (
                    f"There, {join_words(cleaned)} kept only the largest connected component of the labels for which "
                    "that had raised the cross-validation Dice."
                )
    for model in (model for model in results.models if model.members):
        members = join_words(member.name for member in model.members)
        choice = ", the best in cross-validation" * (len(model.members) < sum(one.fraction == 1 for one in models))
        yield f"{model.name} averaged the probabilities of {members}{choice}."
    if outside := dict.fromkeys(entry.name for entries in inputs.outside_entries.values() for entry in entries):
        yield f"The masks of {join_words(outside)} were produced separately, and scored as supplied."
