"""The user's label values, from `import` through `predict` and nnU-Net's commands to `evaluate` and the report."""

import json
import pickle
import shutil

import numpy as np
import pytest
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.postprocessing.remove_connected_components import (
    load_postprocess_save,
    remove_all_but_largest_component_from_segmentation,
)
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from PIL import Image

import stock_models
from datasets import read_array, read_csv, read_json, store_as, write_scan
from nnunetv2_msr import Predictor, UserError
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.benchmark.outside import ReportInputs
from nnunetv2_msr.benchmark.report.comparisons import create_comparisons
from nnunetv2_msr.benchmark.results import BenchmarkResults, ModelResult
from nnunetv2_msr.benchmark.scoring import Scorer
from nnunetv2_msr.cli import main
from nnunetv2_msr.phantoms import LABELS, SPACING_MM, phantom
from nnunetv2_msr.report import figures, overlays, score_tables

SOURCE_VALUES = np.array([0, 3, 1, 300])  # as in a preset, not in ascending order


@pytest.fixture(scope="module")
def model(stock_model, tmp_path_factory):
    directory = shutil.copytree(stock_model, tmp_path_factory.mktemp("renumbered") / "model")
    write_description(directory, **read_json(directory / "dataset.json"), source_values=SOURCE_VALUES.tolist())
    return directory


@pytest.fixture
def predict(ct, model, tmp_path):
    """On a scan with two of each organ."""
    scan = np.tile(read_array(ct.raw / "imagesTs/case_005_0000.nii.gz"), (1, 1, 2))
    write_scan(scan, tmp_path / "scans/a.nii.gz", SPACING_MM)

    def run_predict(output, *flags, exit_code=0):
        arguments = ["-i", tmp_path / "scans", "-o", tmp_path / output, "-m", model, "--disable_tta", *flags]
        assert main(["predict", *map(str, arguments)]) == exit_code
        return read_array(tmp_path / output / "a.nii.gz")

    return run_predict


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run_evaluate(reference, predicted, *flags):
        """Each structure's mean Dice, or the error."""
        arguments = [tmp_path / reference, tmp_path / predicted, "-o", tmp_path / "scores", *flags]
        shutil.rmtree(tmp_path / "scores", ignore_errors=True)
        capsys.readouterr()
        if main(["evaluate", *map(str, arguments)]):
            assert not (tmp_path / "scores").exists()
            return capsys.readouterr().err
        return {row["name"]: float(row["dice"] or "nan") for row in read_csv(tmp_path / "scores/summary.csv")}

    return run_evaluate


def write_description(directory, **description):
    (directory / "dataset.json").write_text(json.dumps(description))


def write_stripes(directory, values, **description):
    """One mask, with a plane of each value."""
    write_scan(np.tile(np.array(values, np.uint16)[:, None, None], (1, 4, 4)), directory / "a.nii.gz", (1, 1, 1))
    if description:
        write_description(directory, **description)


def test_masks_hold_source_values_and_score_as_consecutive_ones(model, predict, evaluate, tmp_path):
    consecutive = predict("consecutive", "--consecutive_labels")
    assert set(np.unique(consecutive)) == {0, 1, 2, 3}
    assert np.array_equal(predict("source"), SOURCE_VALUES[consecutive])
    volumes = [read_csv(tmp_path / name / "predictions.csv")[0]["liver_ml"] for name in ("source", "consecutive")]
    assert volumes[0] == volumes[1]
    array = Predictor(model, mirror=False).predict_array(
        read_array(tmp_path / "scans/a.nii.gz"), spacing=SPACING_MM[::-1], orientation="LPS"
    )
    assert np.array_equal(array, SOURCE_VALUES[consecutive])
    write_scan(array, tmp_path / "original/a.nii.gz", SPACING_MM)
    shutil.copy(tmp_path / "original/a.nii.gz", tmp_path / "original.nii.gz")
    perfect = dict.fromkeys(list(LABELS)[1:], 1)
    for reference in ("original", "original.nii.gz", "source", "consecutive"):
        for predicted in ("source", "consecutive"):
            file = "/a.nii.gz" if reference.endswith(".gz") else ""
            assert evaluate(reference, predicted + file) == perfect


def test_stock_ensembling_and_postprocessing_keep_each_structure(predict, evaluate, tmp_path):
    consecutive, masks = predict("consecutive", "--consecutive_labels"), tmp_path / "masks"
    predict("masks", "--save_probabilities")
    plans = PlansManager(read_json(masks / "plans.json"))
    reader = pickle.loads(pickle.dumps(plans.image_reader_writer_class()))  # as for nnU-Net's workers
    (ensemble := tmp_path / "ensemble").mkdir()
    labels = plans.get_label_manager(read_json(shutil.copy(masks / "dataset.json", ensemble)))
    merge_files([str(masks / "a.npz")], str(ensemble / "a"), ".nii.gz", reader, labels)
    assert np.array_equal(read_array(ensemble / "a.nii.gz"), consecutive)
    assert set(evaluate("masks", "ensemble").values()) == {1}

    steps = ([remove_all_but_largest_component_from_segmentation], [{"labels_or_regions": 1}])
    expected = steps[0][0](consecutive, 1)
    assert not np.array_equal(expected, consecutive)
    for directory, values in ((masks, SOURCE_VALUES), (ensemble, np.arange(4))):
        load_postprocess_save(str(directory / "a.nii.gz"), str(tmp_path / "cleaned.nii.gz"), reader, *steps)
        assert np.array_equal(read_array(tmp_path / "cleaned.nii.gz"), values[expected])
    (tmp_path / "steps.pkl").write_bytes(pickle.dumps(steps))
    assert np.array_equal(predict("masks", "--postprocess", tmp_path / "steps.pkl"), SOURCE_VALUES[expected])


@pytest.mark.parametrize("reader", ["SimpleITKIO_LPS", "NibabelIO_LPS_LIP_IPR"])
def test_stock_postprocessing_takes_the_plans_of_an_orienting_model(ct, model, tmp_path, reader):
    model = shutil.copytree(model, tmp_path / "model")
    (model / "plans.json").write_text(json.dumps(read_json(model / "plans.json") | {"image_reader_writer": reader}))
    write_scan(np.tile(read_array(ct.raw / "imagesTs/case_005_0000.nii.gz"), 2), tmp_path / "a.nii.gz", SPACING_MM)
    store_as(tmp_path / "a.nii.gz", "SAR")
    for name in ("consecutive", "source"):
        predictor = Predictor(model, mirror=False, consecutive_labels=name == "consecutive")
        predictor.predict_folder(tmp_path / "a.nii.gz", tmp_path / name)
    steps = ([remove_all_but_largest_component_from_segmentation], [{"labels_or_regions": 1}])
    consecutive = read_array(tmp_path / "consecutive/a.nii.gz")
    expected = steps[0][0](consecutive, 1)
    assert not np.array_equal(expected, consecutive)
    for name, values in (("consecutive", np.arange(4)), ("source", SOURCE_VALUES)):
        for directory in (model, tmp_path / name):
            writer = PlansManager(read_json(directory / "plans.json")).image_reader_writer_class()
            load_postprocess_save(str(tmp_path / name / "a.nii.gz"), str(tmp_path / "cleaned.nii.gz"), writer, *steps)
            assert np.array_equal(read_array(tmp_path / "cleaned.nii.gz"), values[expected])


def test_one_directory_never_holds_both_numberings(predict, capsys):
    consecutive, source = predict("consecutive", "--consecutive_labels"), predict("source")
    for flags in ([], ["--continue_prediction"]):
        assert np.array_equal(predict("consecutive", *flags, exit_code=1), consecutive)
        assert "pass --consecutive_labels" in capsys.readouterr().err
        assert np.array_equal(predict("source", "--consecutive_labels", *flags, exit_code=1), source)
    for flags in (["source"], ["consecutive", "--consecutive_labels"]):
        predict(*flags, "--continue_prediction")
        assert "1 kept" in capsys.readouterr().out


def test_a_cascade_reads_either_numbering(ct, predict, tmp_path):
    plans, description = read_json(ct.preprocessed / "nnUNetPlans.json"), read_json(ct.raw / "dataset.json")
    stock_models.narrow(plans)
    configuration = plans["configurations"]["3d_fullres"]
    configuration["previous_stage"] = "3d_lowres"
    weights = [stock_models.random_unet(configuration["architecture"], 4, 4).state_dict()]
    description["source_values"] = SOURCE_VALUES.tolist()
    cascade = Predictor(
        stock_models.save(tmp_path / "cascade", plans, description, "3d_fullres", weights), mirror=False
    )
    predict("consecutive", "--consecutive_labels")
    write_scan(source := predict("source"), tmp_path / "bare/a.nii.gz", SPACING_MM)
    write_scan(source % 300, tmp_path / "ambiguous/a.nii.gz", SPACING_MM)
    scan = read_array(tmp_path / "scans/a.nii.gz")
    expected = cascade.predict_array(scan, spacing=SPACING_MM[::-1], orientation="LPS", previous_stage=source)
    for name in ("consecutive", "source", "bare"):
        cascade.predict_folder(tmp_path / "scans", tmp_path / f"{name}_refined", previous_stage=tmp_path / name)
        assert np.array_equal(read_array(tmp_path / f"{name}_refined/a.nii.gz"), expected)
    (result,) = cascade.predict_folder(tmp_path / "scans", tmp_path / "out", previous_stage=tmp_path / "ambiguous")
    assert (result.status, "source values or consecutive" in result.message) == ("failed", True)


@pytest.mark.parametrize("source_values", [[0, 5, 6], [0, 5, 6, 7, 8], [0, 5, 5, 6], [1, 2, 3, 4]])
def test_source_values_that_do_not_fit_the_labels_are_rejected(ct, tmp_path, source_values):
    with pytest.raises(UserError, match="source_values"):
        Predictor(stock_models.untrained(ct, "2d", tmp_path, source_values=source_values))


IMPORTED = {"labels": {"background": 0, "liver": 1, "kidney_left": 2}, "source_values": [0, 2, 5]}
REGIONS = {"labels": {"whole": [1, 2], "core": 2, "ignore": 3}, "source_values": [0, 2, 4, 9]}
BOTH = {"liver": 1, "kidney_left": 1}


@pytest.mark.parametrize(
    ("references", "names", "description", "flags", "expected"),
    [
        ([2, 5, 0], None, IMPORTED, "", BOTH),
        ([1, 2, 0], None, IMPORTED, "", BOTH),
        ([2, 5, 7], None, IMPORTED | {"dropped_values": [7]}, "", BOTH),
        ([2, 5, 7], None, IMPORTED, "", "--structures liver=2 kidney_left=5"),
        ([2, 5, 7], None, IMPORTED, "--structures liver=2 kidney_left=5", BOTH),
        ([2, 0, 0], None, IMPORTED, "", "may be the source values"),
        ([2, 0, 0], None, IMPORTED, "--structures liver=2", {"liver": 1}),
        ([2, 5, 0], None, IMPORTED, "--structures kidney_left", {"kidney_left": 1}),
        ([2, 5, 0], None, IMPORTED, "--structures organs=2+5:1+2", {"organs": 1}),
        ([2, 5, 0], None, IMPORTED, "--structures spleen", "names spleen"),
        ([2, 5, 0], None, IMPORTED, "--structures liver liver=2", "each NAME once"),
        ([6, 1, 2], {"Liver": 6, "left kidney": 1, "spleen": 2}, IMPORTED, "", {"Liver": 1, "left kidney": 1}),
        ([2, 5, 0], {"Leber": 2, "Niere": 5}, IMPORTED, "", {"Leber": 1, "Niere": 1}),
        ([0, 5, 2], {"spleen": 2, "kidney_left": 5}, IMPORTED, "", "may be different structures"),
        ([6, 5, 0], {"liver": 6, "Niere": 5}, IMPORTED, "", "Only the references have Niere"),
        ([6, 5, 0], {"liver": 6, "Niere": 5}, IMPORTED, "--structures liver kidney_left=5", BOTH),
        ([2, 4, 9], None, REGIONS, "", {"whole": 1, "core": 1}),
        ([2, 9, 0], None, REGIONS, "--structures whole", {"whole": 1}),
        ([128, 255, 0], None, {}, "", "numbered differently"),
        ([128, 255, 0], None, {}, "--structures disc=128:1 cup=255:2", {"disc": 1, "cup": 1}),
    ],
)
def test_structures_are_matched_by_meaning(tmp_path, evaluate, references, names, description, flags, expected):
    write_stripes(tmp_path / "reference", references, **({"labels": names} if names else {}))
    write_stripes(tmp_path / "predicted", [1, 2, 0], **description)
    result = evaluate("reference", "predicted", *flags.split())
    assert expected in result if isinstance(expected, str) else result == expected


@pytest.mark.parametrize("extension", [".nii.gz", ".png"])
def test_a_benchmark_checks_and_scores_test_labels_with_source_values(
    tmp_path, monkeypatch, capsys, results, extension
):
    for name in ("raw", "preprocessed"):
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))

    def write_image(array, file):
        file.parent.mkdir(parents=True, exist_ok=True)
        if extension == ".png":
            Image.fromarray(array[2].clip(0, 255).astype(np.uint8)).save(file)
        else:
            write_scan(array, file, SPACING_MM)

    rng = np.random.default_rng(0)
    for index in range(10):
        image, labels = phantom(rng, (6, 16, 16))
        part, file = "training" if index < 5 else "test", f"c{index}{extension}"
        write_image(image, tmp_path / part / "images" / file)
        write_image(np.uint8([0, 7, 128, 255])[labels], tmp_path / part / "labels" / file)
        write_image(np.uint8([0, 0, 1, 2])[labels], tmp_path / "perfect" / file)
    names = ["--label_names", "7=background", "128=right", "255=left"]
    assert main(["import", str(tmp_path / "training"), "-d", "7", "--channels", "CT", *names]) == 0
    test = [tmp_path / "test/images", tmp_path / "test/labels"]
    data = read_data("7", None, test)
    scores = Scorer(data, [0], {"left": 3}, tmp_path).score_masks(
        tmp_path / "perfect", [], data.test, list(data.test.cases)
    )
    assert set(zip(scores["name"], scores["dice"], scores["nsd_tolerance_mm"], strict=True)) == {
        ("right", 1, 2),
        ("left", 1, 3),
    }

    entry = ModelResult("model", "model", test_scores={"ensemble, post-processed": scores})
    entry.test_mask_directory, entry.prediction_costs = tmp_path / "perfect", {"seconds_per_case": 1, "gb": 1}
    benchmark_results = BenchmarkResults(data.name, data.description, [entry], data.training, data.test, {}, [])
    (comparison,) = create_comparisons(benchmark_results, ReportInputs())
    assert len(list(overlays.draw_overlays(comparison))) == 3
    assert f"HD95, {'px' if extension == '.png' else 'mm'}" in score_tables.create_ranking_table(
        comparison
    ).format_text(4)
    captions = [figure.caption for figure in figures.draw_bland_altman_plots(comparison)]
    agreement = "model: bias +0 mL, limits of agreement +0 to +0 mL"
    assert captions == ([] if extension == ".png" else [f"right. {agreement}", f"left. {agreement}"])

    write_image(np.full((6, 16, 16), 9, np.uint8), tmp_path / f"test/labels/c9{extension}")
    flags = ["-d", "7", "--models", "nnUNetTrainer:2d", "-o", str(tmp_path / "out"), "--test", *map(str, test)]
    assert main(["benchmark", *flags]) == 1
    assert "--structures right=128 left=255" in capsys.readouterr().err
    assert not any(results.iterdir())
    assert [one[:3] for one in read_data("7", None, test, ["left=255"]).test.matching.structures] == [
        ("left", (255,), (2,))
    ]
