"""Masks that name their structures give the same labels in `import`, `evaluate` and `benchmark`."""

import json
import shutil

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis.extra.numpy import arrays

import dicoms
from datasets import read_array, read_json
from mask_files import (
    BODY,
    CASE_COUNT,
    EMPTY,
    LIVER,
    SHAPE,
    SPLEEN,
    TUMOR,
    Commands,
    assert_imported,
    create_image,
    write_slicer,
    write_volume,
)
from nnunetv2_msr import UserError
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.benchmark.outside import ReportInputs
from nnunetv2_msr.benchmark.report.comparisons import create_comparisons
from nnunetv2_msr.benchmark.results import BenchmarkResults, ModelResult
from nnunetv2_msr.evaluation.scoring import score_directories
from nnunetv2_msr.evaluation.summary import create_score_frame
from nnunetv2_msr.images.formats.raster import write_raster
from nnunetv2_msr.images.masks.names import group_spellings
from nnunetv2_msr.images.masks.segments import read_segment_map
from nnunetv2_msr.images.sources import find_images
from nnunetv2_msr.report.overlays import draw_overlays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:highdicom")
ORGANS = {"liver": LIVER, "spleen": SPLEEN}
NESTED = {"BODY": BODY, "liver": LIVER, "tumor": TUMOR}
RESOLVED = {"BODY": BODY & ~LIVER, "liver": LIVER & ~TUMOR, "tumor": TUMOR}


@pytest.fixture
def commands(tmp_path, monkeypatch, capsys):
    return Commands(tmp_path, monkeypatch, capsys)


def write_rtstruct(images, segments, file):
    """Each mask is a rectangle in each slice."""
    item, rois = dicoms.create_item, []
    for number, mask in enumerate(segments.values()):
        rois.append(item(ReferencedROINumber=number, ContourSequence=[]))
        for z in np.flatnonzero(mask.any(axis=(1, 2))):
            (top, bottom), (left, right) = (6.0 * axis[[0, -1]] + (-3, 3) for axis in np.nonzero(mask[z]))
            points = np.ravel([(x, y, 8 * z) for x, y in ((left, top), (right, top), (right, bottom), (left, bottom))])
            rois[-1].ContourSequence.append(item(ContourGeometricType="CLOSED_PLANAR", ContourData=points.tolist()))
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=images[0].SeriesInstanceUID)])
    item(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        SOPInstanceUID="1.7",
        ReferencedFrameOfReferenceSequence=[item(RTReferencedStudySequence=[study])],
        StructureSetROISequence=[item(ROINumber=number, ROIName=name) for number, name in enumerate(segments)],
        ROIContourSequence=rois,
    ).save_as(file, implicit_vr=True, enforce_file_format=True)


def write_seg(images, segments, file):
    code = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    items = [highdicom.seg.SegmentDescription(i, name, code, code, "MANUAL") for i, name in enumerate(segments, 1)]
    pixels = np.stack(list(segments.values()), -1).astype(np.uint8)
    highdicom.seg.Segmentation(images, pixels, "BINARY", items, "1.6", 1, "1.7", 1, "a", "b", "1", "1").save_as(file)


def write_cases(directory, kind, segments_by_case, first_seed=0):
    for index, segments in enumerate(segments_by_case):
        case, image = directory / f"s{first_seed + index}", create_image(first_seed + index)
        if kind in ("RTSTRUCT", "SEG"):
            tags = {"StudyInstanceUID": "1.3", "FrameOfReferenceUID": "1.4", "SliceThickness": 8}
            tags |= dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"), "")
            files = dicoms.write_series(image, case / "301", StudyDate="", StudyTime="", **tags)
            write = write_seg if kind == "SEG" else write_rtstruct
            write([pydicom.dcmread(file) for file in files], segments, case / "1-1.dcm")
            continue
        write_volume(image, case / "ct.nii.gz")
        if kind == "Slicer":
            write_slicer(segments, case / "Segmentation.seg.nrrd")
        for name, mask in segments.items() if kind == "files" else ():
            write_volume(mask, case / f"segmentations/{name}.nii.gz")


@pytest.mark.parametrize("kind", ["Slicer", "files", "RTSTRUCT", "SEG"])
def test_nested_structures_import_by_name_and_score_as_imported(tmp_path, commands, kind):
    respelled = {"Tumor": TUMOR, "body": BODY, "LIVER": LIVER}
    write_cases(tmp_path / "in", kind, [NESTED, respelled, NESTED, respelled, NESTED])
    raw = commands.run_import()
    assert_imported(raw, [RESOLVED] * CASE_COUNT)
    assert "tumor over liver" in commands.log

    shutil.copy(raw / "dataset.json", shutil.copytree(raw / "labelsTr", tmp_path / "predicted"))
    assert commands.run_evaluate("in", "predicted") == dict.fromkeys(NESTED, 1)
    assert commands.run_evaluate("in", "predicted", "--structures", "liver") == {"liver": 1}


def test_overlapping_structures_are_scored_as_drawn(tmp_path, commands):
    write_cases(tmp_path / "in", "files", [NESTED] * 2)
    write_cases(tmp_path / "other", "Slicer", [{"tumor": TUMOR, "liver": LIVER & ~TUMOR}] * 2)
    expected = {"liver": pytest.approx(2 * 136 / (144 + 136)), "tumor": 1}
    assert commands.run_evaluate("in", "other") == expected
    for index in range(2):
        write_volume(LIVER + TUMOR.astype(np.uint8), tmp_path / f"plain/s{index}.nii.gz")
    assert "--structures BODY=BODY:1" in commands.run_evaluate("in", "plain")
    assert commands.run_evaluate("in", "plain", "--structures", "organ=liver:1+2") == {"organ": 1}
    (tmp_path / "names.csv").write_text("1,liver\n2,tumor\n")
    assert commands.run_evaluate("in", "plain", "--labels", "names.csv") == expected
    assert "liver and tumor" in commands.log


def test_equal_values_never_match_different_names(tmp_path, commands):
    write_slicer(ORGANS, tmp_path / "reference/a.seg.nrrd")
    write_volume(LIVER + 2 * SPLEEN.astype(np.uint8), tmp_path / "predicted/a.nii.gz")
    (tmp_path / "predicted/dataset.json").write_text(json.dumps({"labels": {"Leber": 1, "Milz": 2}}))
    assert "Only the references have liver, spleen" in commands.run_evaluate("reference", "predicted")
    assert commands.run_evaluate("reference", "predicted", "--structures", "Milz=spleen") == {"Milz": 1}
    assert "names 2" in commands.run_evaluate("reference", "predicted", "--structures", "Milz=2")


def test_both_sides_may_have_one_file_for_each_structure(tmp_path, commands):
    for index, (name, mask) in ((index, item) for index in range(2) for item in ORGANS.items()):
        write_volume(mask, tmp_path / f"reference/s{index}/segmentations/{name}.nii.gz")
        write_volume(mask & (name == "liver"), tmp_path / f"predicted/s{index}/{name}.nii.gz")
    assert commands.run_evaluate("reference", "predicted") == {"liver": 1, "spleen": 0}


def test_masks_with_and_without_names_mix_once_the_values_are_named(tmp_path, commands):
    for index in range(CASE_COUNT):
        write_volume(create_image(index), tmp_path / f"in/images/c{index}.nrrd")
        write_volume(5 * LIVER + 9 * SPLEEN.astype(np.uint8), tmp_path / f"in/labels/c{index}.nrrd")
    shutil.copytree(tmp_path / "in/labels", tmp_path / "predicted")
    write_slicer({"Spleen": SPLEEN, "Liver": LIVER}, tmp_path / "in/labels/c2.nrrd")
    assert "--label_names" in commands.run_import()
    assert "never by value" in commands.run_import("--label_names", "5=liver", "9=kidney")
    assert_imported(commands.run_import("--label_names", "5=liver", "9=spleen"), [ORGANS] * CASE_COUNT)
    (tmp_path / "names.json").write_text('{"5": "liver", "9": "spleen"}')
    raw = commands.run_import("--label_names", "names.json", "--structures", "spleen")
    assert_imported(raw, [{"spleen": SPLEEN}] * CASE_COUNT)
    assert commands.run_evaluate("in/labels", "predicted", "--labels", "names.json") == {"liver": 1, "spleen": 1}


def test_a_structure_that_some_cases_do_not_name_needs_a_decision(tmp_path, commands):
    write_cases(tmp_path / "in", "Slicer", [ORGANS] * 5 + [{"liver": LIVER, "Milz": SPLEEN}])
    message = commands.run_import()
    assert "spleen is not named in 1 of 6 cases: s5_ct" in message and "--structures liver" in message
    assert_imported(commands.run_import("--structures", "liver", "spleen=spleen+Milz"), [ORGANS] * 6)
    flags = ["--structures", "liver", "spleen", "--missing_structures"]
    assert_imported(commands.run_import(*flags, "skip"), [ORGANS] * 5)
    assert_imported(commands.run_import(*flags, "background"), [ORGANS] * 5 + [ORGANS | {"spleen": EMPTY}])


@pytest.mark.parametrize(("shift", "is_clear"), [((0, 5, 5), True), ((0, 0, 3), False), ((0, 0, 0), False)])
def test_only_a_shared_border_or_nesting_is_resolved_unasked(tmp_path, commands, shift, is_clear):
    other = np.roll(LIVER, shift, (0, 1, 2))
    other[:, 0] = False
    write_cases(tmp_path / "in", "Slicer", [{"liver": LIVER, "target": other}] * CASE_COUNT)
    if is_clear:
        assert_imported(commands.run_import(), [{"liver": LIVER & ~other, "target": other}] * CASE_COUNT)
    else:
        assert "--overlap_priority" in commands.run_import()
    raw = commands.run_import("--overlap_priority", "liver")
    assert_imported(raw, [{"liver": LIVER, "target": other & ~LIVER}] * CASE_COUNT)


def test_a_structure_file_must_be_binary_unless_it_is_left_out(tmp_path, commands):
    write_cases(tmp_path / "in", "files", [ORGANS | {"all": LIVER + 2 * SPLEEN.astype(np.uint8)}] * CASE_COUNT)
    assert "all.nii.gz holds several foreground values" in commands.run_import()
    assert_imported(commands.run_import("--structures", *ORGANS), [ORGANS] * CASE_COUNT)


def test_a_single_structure_keeps_its_name(tmp_path, commands):
    write_cases(tmp_path / "in", "files", [{"spleen": SPLEEN}] * CASE_COUNT)
    assert_imported(commands.run_import(), [{"spleen": SPLEEN}] * CASE_COUNT)


def test_spellings_merge_only_where_they_cannot_mean_two_structures():
    masks = [["Kidney_L", "rib_1_2", "CD4+", "Lung-GTV", "PTV a", "PTVa"], ["kidney l", "rib_12", "CD4-", "GTV-Lung"]]
    groups = group_spellings([*masks, ["KidneyL"], ["kidney l", "Background", "CD4"]])
    assert groups.pop("kidney l") == ["kidney l", "KidneyL", "Kidney_L"]
    assert groups == {name: [name] for name in (*masks[0][1:], *masks[1][1:], "CD4")}


def test_a_segment_map_keeps_every_overlap(tmp_path):
    write_volume(create_image(0), tmp_path / "ct.nrrd")
    target = find_images(tmp_path / "ct.nrrd")[0].open()

    @given(arrays(bool, (4, *SHAPE)))
    def check_overlaps(masks):
        masks &= BODY
        write_slicer(dict(zip("abcd", masks, strict=True)), tmp_path / "a.seg.nrrd")
        scan = target.__class__(tmp_path / "a.seg.nrrd", "a", ".nrrd")
        segments = read_segment_map(scan, target, {"a": 0, "b": 1, "c": 2, "d": 3})
        for first, second in zip(*np.triu_indices(4), strict=True):
            assert np.array_equal(np.isin(segments.codes, segments.get_codes([first])), masks[first])
            assert segments.count_pairs()[first, second] == np.count_nonzero(masks[first] & masks[second])

    check_overlaps()


@pytest.mark.parametrize("kind", ["files", "RTSTRUCT"])
def test_a_benchmark_takes_the_test_set_as_import_does(tmp_path, commands, kind):
    write_cases(tmp_path / "in", "Slicer", [NESTED] * CASE_COUNT)
    raw = commands.run_import()
    write_cases(tmp_path / "test", kind, [{"Tumor": TUMOR, "spleen": SPLEEN, "Liver": LIVER, "Body": BODY}] * 2, 10)
    data = read_data("7", None, [tmp_path / "test"] * 2)
    test = data.test
    for case in test.cases:
        write_volume(read_array(raw / "labelsTr/s0_ct.nii.gz"), tmp_path / f"predicted/{case}.nii.gz")
    scores = score_directories(test.labels, tmp_path / "predicted", test.matching, {}, list(test.cases))
    assert [(score.name, score.metrics.dice) for score in scores] == [(name, 1) for name in NESTED] * 2
    assert test.distance_unit == "mm"

    frame = create_score_frame(scores).assign(patient="a")
    result = ModelResult("model", "model", test_scores={"ensemble, post-processed": frame})
    result.test_mask_directory, result.prediction_costs = tmp_path / "predicted", {"seconds_per_case": 1, "gb": 1}
    results = BenchmarkResults(data.name, data.description, [result], data.training, test, {}, [])
    assert "Dice 1.000" in next(draw_overlays(*create_comparisons(results, ReportInputs()))).caption


def test_a_benchmark_rejects_training_masks_that_number_a_name_differently(tmp_path, commands):
    write_cases(tmp_path / "in", "files", [ORGANS] * CASE_COUNT)
    raw = commands.run_import()
    assert read_json(raw / "dataset.json")["labels"]["spleen"] == 2
    image = sitk.ReadImage(raw / "labelsTr/s0_ct.nii.gz")
    for index, name in enumerate(["spleen", "liver"]):
        image.SetMetaData(f"Segment{index}_Name", name)
        image.SetMetaData(f"Segment{index}_LabelValue", str(index + 1))
    sitk.WriteImage(image, raw / "labelsTr/s0_ct.nrrd")
    (raw / "labelsTr/s0_ct.nii.gz").unlink()
    with pytest.raises(UserError, match="stores spleen as 1"):
        read_data("7", None, None)


@pytest.mark.parametrize("large_count", [1, 3])
def test_large_tumors_in_other_cases_never_erase_small_ones(tmp_path, commands, large_count):
    large = [{"liver": LIVER, "tumor": ~LIVER}] * large_count
    write_cases(tmp_path / "in", "files", large + [{"liver": LIVER, "tumor": TUMOR}] * (CASE_COUNT - large_count))
    flags = ["--overlap_priority", "tumor"] if large_count == 3 else []
    if flags:
        assert "--overlap_priority" in commands.run_import()
    nested = [{"liver": LIVER & ~TUMOR, "tumor": TUMOR}] * (CASE_COUNT - large_count)
    assert_imported(commands.run_import(*flags), large + nested)


def test_evaluate_never_pairs_two_modalities_and_reports_similar_names(tmp_path, commands):
    for name in ("reference/ct_1", "reference/ct_2", "a/ct_1", "a/mr_2", "b/ct_1_post", "b/ct_2_post"):
        write_volume(LIVER, tmp_path / f"{name}.nii")
    assert "ct_2 has no prediction" in commands.run_evaluate("reference", "a")
    assert commands.run_evaluate("reference", "b") == {"label_1": 1}
    assert "ct_1_post.nii with ct_1.nii" in commands.log


def test_the_masks_of_two_raters_are_not_two_structures(tmp_path, commands):
    for index in range(CASE_COUNT):
        write_volume(create_image(index), tmp_path / f"in/images/c{index}.nii")
        for rater, mask in (("raterA", LIVER), ("raterB", TUMOR)):
            write_volume(mask, tmp_path / f"in/labels/c{index}_{rater}.nii")
    assert "c0 has several masks" in commands.run_import()
    raw = commands.run_import("--pattern", "images/{case}.nii", "labels/{case}_raterA.nii")
    assert_imported(raw, [{"label_1": LIVER}] * CASE_COUNT)


def test_a_reference_without_a_voxel_size_is_scored_with_the_predictions(tmp_path, commands):
    write_volume(LIVER, tmp_path / "predicted.nii")
    write_raster(LIVER.astype(np.uint8), tmp_path / "reference.tif")
    assert commands.run_evaluate("reference.tif", "predicted.nii") == {"label_1": 1}
    assert "hd95_mm" in (tmp_path / "scores/metrics.csv").read_text()
