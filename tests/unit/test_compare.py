"""`nnUNetv2_msr compare`, and other tools' masks in a benchmark."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from datasets import read_csv, run_in_process, store_as, write_scan
from nnunetv2_msr import UserError
from nnunetv2_msr.benchmark.data import read_data
from nnunetv2_msr.benchmark.outside import prepare_report
from nnunetv2_msr.report import writer
from nnunetv2_msr.report.figures import CaptionedFigure, create_axes
from nnunetv2_msr.report.groups import read_groups
from nnunetv2_msr.report.options import ReportOptions
from nnunetv2_msr.report.ownership import check_output_directory
from nnunetv2_msr.report.tables import create_table

CASES = [f"patient{patient:02}_frame{frame}" for patient in range(6) for frame in (1, 2)]
LABELS = {"liver": 1, "tumor & <cyst>": 2}
TUMOR = "tumor & <cyst>"


def create_mask(index, shift=0):
    """Shifted by `shift` voxels, the liver has the Dice 1 - shift / (6 + index), and the tumor 1 - shift / 4."""
    mask = np.zeros((4, 12, 24), np.uint8)
    mask[1:3, 1:5, shift : shift + 6 + index], mask[1:3, 7:10, shift : shift + 4] = 1, 2
    return mask


def write_masks(directory, *, shift=0, values=(1, 2), labels=None, cases=CASES):
    for case in cases:
        mask = np.uint8([0, *values])[create_mask(CASES.index(case), shift)]
        write_scan(mask, directory / f"{case}.nii.gz", (1, 1, 3))
    if labels:
        (directory / "dataset.json").write_text(json.dumps({"labels": {"background": 0} | labels}))


def write_dataset(directory):
    write_masks(directory / "labelsTr")
    for index, case in enumerate(CASES):
        image = np.random.default_rng(index).integers(0, 50, (4, 12, 24), np.int16)
        write_scan(image, directory / f"imagesTr/{case}_0000.nii.gz", (1, 1, 3))
    description = {"labels": {"background": 0} | LABELS, "channel_names": {0: "CT"}, "file_ending": ".nii.gz"}
    (directory / "dataset.json").write_text(json.dumps(description | {"numTraining": len(CASES)}))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The output of a new process, for tools with equal values, with names of their own, and with a mapping."""
    root = tmp_path_factory.mktemp("compare é")
    write_dataset(root / "data")
    write_masks(root / "same", shift=2)
    write_masks(root / "named", shift=1, values=(7, 1), labels={"Liver": 7, TUMOR: 1, "spleen": 2})
    write_masks(root / "mapped", shift=3, values=(20, 10))
    store_as(root / f"named/{CASES[0]}.nii.gz", "IRA")
    (root / "mapping.csv").write_text(f"\ufeffStructure; +mapped\r\nLiver;20\r\n{TUMOR};10 + 11\r\n", "utf-8")
    (root / "groups.csv").write_text("case,phase\n" + "\n".join(f"{c},{'ED' if c[-1] == '1' else 'ES'}" for c in CASES))
    (root / "out/figures").mkdir(parents=True)
    (root / "out/report.html").write_text("<dd>Made by nnunetv2_msr 0.1")
    for name in ("masks_boxes_99.svg", "masks_boxes_1_edited.svg"):
        (root / "out/figures" / name).touch()
    flags = ["data/labelsTr", "same=same", "named_1=named", "+mapped=mapped", "-o", "out", "--baseline", "same"]
    flags += ["--mapping", "mapping.csv", "--groups", "groups.csv", "--paper_scoring", "--nsd_tolerance", "liver=1"]
    script = "import sys; from nnunetv2_msr.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "compare", *flags], cwd=root, check=True)
    return root / "out"


def compute_patient_dice(shift):
    liver = np.array([1 - shift / (6 + index) for index in range(len(CASES))]).reshape(-1, 2).mean(axis=1)
    return {"liver": liver, TUMOR: np.full(6, 1 - shift / 4), "Mean": (liver + 1 - shift / 4) / 2}


def test_the_main_table_has_each_tools_mean_and_deviation(report):
    rows = read_csv(report / "tables/masks_dice.csv")
    assert [row["model"] for row in rows] == ["named_1", "same", "'+mapped"]
    for shift, row in enumerate(rows, 1):
        for name, dice in compute_patient_dice(shift).items():
            assert [float(row[name]), float(row[f"{name} SD"])] == pytest.approx([dice.mean(), dice.std(ddof=1)])
    for metric in ("dice", "hd95", "nsd"):
        lines = (report / f"tables/masks_{metric}.tex").read_text().splitlines()
        assert lines[3] == r"Model & Mean & liver & tumor \& $<$cyst$>$ \\"
        assert lines[5].startswith(r"named\_1 & \textbf{") and "textbf" not in lines[7]
    assert r"\textbf{0.750 $\pm$ 0.000}" in (report / "tables/masks_dice.tex").read_text()


def test_each_tool_is_tested_against_the_baseline(report):
    for key, count in (("tests", 2 * 3), ("structure_tests", 2 * 2 * 3)):
        rows = read_csv(report / f"tables/masks_{key}.csv")
        assert len(rows) == count and {(row["second"], row["patients"]) for row in rows} == {("same", "6")}
        expected = multipletests([float(row["p"]) for row in rows], method="holm")[1]
        assert [float(row["p_holm"]) for row in rows] == pytest.approx(expected)
    (row,) = (row for row in rows if (row["name"], row["first"], row["metric"]) == ("liver", "named_1", "Dice"))
    interval = stats.ttest_rel(*(compute_patient_dice(shift)["liver"] for shift in (1, 2))).confidence_interval()
    assert [float(row[key]) for key in ("low", "high", "effect_size", "p")] == pytest.approx([*interval, 1, 2 / 2**6])


def test_subgroups_and_the_papers_table(report):
    rows = {(row["group"], row["model"]): row for row in read_csv(report / "tables/masks_groups.csv")}
    expected = np.mean([1 - 2 / (6 + index) for index in range(1, 12, 2)]) / 2 + 0.25
    assert (float(rows["ES", "same"]["dice"]), rows["ES", "same"]["cases"]) == (pytest.approx(expected), "6")
    best = read_csv(report / "tables/masks_paper.csv")[0]
    assert [float(best[key]) for key in ("DSC, %", "HD95, voxels", TUMOR)] == pytest.approx(
        [100 * compute_patient_dice(1)["Mean"].mean(), 1, 75]
    )


def test_the_methods_paragraph_states_what_was_done(report):
    methods = (report / "methods.txt").read_text("utf-8")
    for text in ("12 cases of 6 patients", f"1 mm for liver; 2 mm for {TUMOR}", "with same on", "by phase", "MSR-UNet"):
        assert text in methods
    assert not any(text in methods for text in ("trained", "ensemble", "diagonal", "ignore label"))
    assert "<cyst>" not in (report / "report.html").read_text("utf-8")


def test_every_figure_is_saved_and_only_earlier_ones_are_removed(report):
    stems = {file.stem for file in report.glob("figures/*.pdf") if file.read_bytes().startswith(b"%PDF")}
    assert len(stems) == (report / "report.html").read_text("utf-8").count("<img") == 3 + 5 + 1 + 2
    assert {file.stem for file in report.glob("figures/*.svg")} == {*stems, "masks_boxes_1_edited"}
    texts = {text.strip() for text in ElementTree.parse(report / "figures/masks_cases_1.svg").getroot().itertext()}
    assert {"Reference", "named_1", "same", "+mapped", TUMOR} <= texts


def has_booktabs():
    return shutil.which("kpsewhich") and subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).stdout


@pytest.mark.skipif(not has_booktabs(), reason="needs LaTeX with booktabs")
def test_the_latex_tables_compile_and_fit_a_page(report, tmp_path):
    data = pd.DataFrame({"model": [r"[1] *\x{ 5% ~^#$|"] * 60} | {f"structure {index}": 0.5 for index in range(30)})
    tables = [file.read_text("utf-8") for file in report.glob("tables/*.tex")]
    body = "\n".join([*tables, create_table("large", "A\ntitle", "", data).format_latex()])
    preamble = r"\documentclass[a4paper]{article}\usepackage{booktabs}\textwidth=16cm\textheight=24.7cm"
    (tmp_path / "all.tex").write_text(f"{preamble}\\begin{{document}}\n{body}\n\\end{{document}}", "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0 and "Overfull" not in result.stdout, result.stdout


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Compare the directories a and b with ref, on the first three cases. Figures are tested above."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writer, "_save_galleries", lambda *_: [])
    write_masks(tmp_path / "ref", labels=LABELS, cases=CASES[:3])
    write_masks(tmp_path / "a", shift=1, cases=CASES[:3])

    def run_compare(*flags, succeeds=True):
        output = run_in_process("nnUNetv2_msr", "compare", "ref", "a=a", "b=b", "-o", "out", *flags, succeeds=succeeds)
        return {row["model"]: row for row in read_csv(tmp_path / "out/tables/masks_dice.csv")} if succeeds else output

    return run_compare


def test_a_missing_case_is_an_error_or_counts_as_missed(tmp_path, compare):
    write_masks(tmp_path / "b", cases=CASES[:2])
    assert f"b: No mean is given, because of 1 problem:\n- {CASES[2]} has no prediction" in compare(succeeds=False)
    assert [(name, row["Mean"]) for name, row in compare("--missing_as_empty").items()][1] == ("b", "0.5")
    for name in ("report.html", "methods.txt"):
        assert f"b has no mask for {CASES[2]}" in (tmp_path / "out" / name).read_text("utf-8")


def test_a_structure_that_one_tool_lacks_is_in_no_tools_mean(tmp_path, compare):
    write_masks(tmp_path / "b", shift=2, values=(5, 0), labels={"liver": 5}, cases=CASES[:3])
    rows = compare("--baseline", "b", "--paper_scoring")
    assert list(rows) == ["a", "b"] and (rows["a"][TUMOR], rows["b"][TUMOR]) == ("0.75", "")
    assert all(row["Mean"] == row["liver"] for row in rows.values())
    assert "b has no label for tumor" in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize(("values", "expected"), [((2, 1), "numbered differently"), ((1, 9), "the values [9]")])
def test_other_label_values_are_rejected_until_they_are_mapped(tmp_path, compare, values, expected):
    write_masks(tmp_path / "b", values=values, cases=CASES[:3])
    message = compare(succeeds=False)
    assert expected in message and "--mapping" in message
    (tmp_path / "mapping.csv").write_text(f"structure,b\nliver,{values[0]}\n{TUMOR},{values[1]}")
    assert compare("--mapping", "mapping.csv")["b"]["Mean"] == "1"
    assert compare("--mapping", "mapping.csv", "--structures", "liver")["b"] == {
        "model": "b",
        "liver": "1",
        "liver SD": "0",
    }


@pytest.mark.parametrize("selection", ["liver", "liver=1:1"])
def test_a_value_that_is_an_unselected_structure_is_rejected(tmp_path, compare, selection):
    write_masks(tmp_path / "b", values=(2, 1), cases=CASES[:3])
    expected = "b: its value 1 was taken for liver, but is the references' value 2"
    assert expected in compare("--structures", selection, succeeds=False)


def test_a_value_that_overlaps_no_structure_gets_a_warning(tmp_path, compare):
    write_masks(tmp_path / "b", shift=10, cases=CASES[:3])
    output = run_in_process("nnUNetv2_msr", "compare", "ref", "b=b", "-o", "out", "--structures", "liver")
    assert "b: its value 1 was taken for liver, but has a Dice below 0.1" in output


@pytest.mark.parametrize("name", ["report.html", "methods.txt", "tables/models.csv"])
def test_a_users_file_is_not_replaced(tmp_path, compare, name):
    (file := tmp_path / "out" / name).parent.mkdir(parents=True)
    file.write_text("notes")
    assert f"{file.name} would be replaced" in compare(succeeds=False) and file.read_text() == "notes"
    arguments = ["benchmark", "-d", "1", "-o", "out", "--models", "nnUNetTrainer:2d"]
    assert f"{file.name} would be replaced" in run_in_process("nnUNetv2_msr", *arguments, succeeds=False)


def test_a_report_replaces_only_one_of_the_same_command(tmp_path, compare):
    write_masks(tmp_path / "b", cases=CASES[:3])
    compare()
    check_output_directory(tmp_path / "out", is_benchmark=False)
    with pytest.raises(UserError, match=r"masks_cases\.csv would be replaced"):
        check_output_directory(tmp_path / "out", is_benchmark=True)
    (tmp_path / "out/report.html").unlink()  # as after an interruption
    check_output_directory(tmp_path / "out", is_benchmark=False)
    (tmp_path / "out/tables/cv_dice.csv").touch()
    assert "cv_dice.csv would be replaced" in compare(succeeds=False)


def test_a_mapping_joins_the_files_of_named_structures(tmp_path, compare):
    for index, case in enumerate(CASES[:3]):
        mask, is_left = create_mask(index), np.arange(24) < 2
        parts = {"lobe_left": (mask == 1) & is_left, "lobe_right": (mask == 1) & ~is_left, "mass": mask == 2}
        for name, part in parts.items():
            write_scan(part.astype(np.uint8), tmp_path / f"b/{case}/{name}.nii.gz", (1, 1, 3))
    shutil.rmtree(tmp_path / "b" / CASES[1])
    (tmp_path / "mapping.csv").write_text(f"structure,b\nliver,lobe_left+lobe_right\n{TUMOR},Mass")
    assert compare("--mapping", "mapping.csv", "--missing_as_empty")["b"]["Mean"] == "0.75"


def test_references_without_names_take_the_tools_names_if_those_agree(tmp_path, compare):
    (tmp_path / "ref/dataset.json").unlink()
    write_masks(tmp_path / "b", labels=LABELS, cases=CASES[:3])
    assert compare()["a"][TUMOR] == "0.75"
    write_masks(tmp_path / "a", values=(2, 1), labels={"liver": 2, TUMOR: 1}, cases=CASES[:3])
    assert "--labels FILE" in compare(succeeds=False)


@pytest.mark.parametrize(
    ("flags", "table", "expected"),
    [
        (["--baseline", "c"], "", "--baseline 'c' is none of 'a', 'b'"),
        (["--images", "a/none"], "", "is not a directory"),
        (["--mapping", "t.csv"], "structure,c\nliver,1", "has the column c"),
        (["--mapping", "t.csv"], "structure,b\nlung,1", "a row for lung"),
        (["--mapping", "t.csv"], "structure,b\nliver,1\nLiver,2", "each once"),
        (["--mapping", "t.csv"], "structure,b\nliver,1,2", "has no heading"),
        (["--mapping", "t.csv"], "structure,b\nliver,liver", "have only values"),
        (["--mapping", "t.csv"], "a,b\n1,1", "starts with the column a"),
        (["--groups", "t.csv"], "patient,site\npatient00,A", f"no row for {CASES[2]}"),
        (["--groups", "t.csv"], "patient,site\npatient00,A\npatient01,A\npatient01,B", "two groups"),
    ],
)
def test_invalid_options_are_rejected_before_scoring(tmp_path, compare, flags, table, expected):
    write_masks(tmp_path / "b", cases=CASES[:3])
    (tmp_path / "t.csv").write_text(table)
    message = compare(*flags, succeeds=False)
    assert expected in message and "Scoring" not in message


@pytest.mark.parametrize(
    "text",
    [
        "case,site\n001_a,A\n001_b,A\n002_a,B\nother,C",
        "\ufeffMy sites\r\n\r\nsite; Patient ID;\r\n A ;1;\r\nB;2;\r\n;;",
        "file\tsite\n001_a.nii.gz\tA\n001_B_0000.NII.GZ\ta\n002_a.nrrd\tB",
    ],
)
def test_groups_are_read_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "groups.csv").write_bytes(text.encode())
    groups = read_groups(tmp_path / "groups.csv", {"001_a": "001", "001_b": "001", "002_a": "002"})
    assert groups == {"site": {"001_a": "A", "001_b": "A", "002_a": "B"}}


def test_numbered_groups_are_not_taken_for_case_names(tmp_path):
    (tmp_path / "groups.csv").write_text("scan,site,sex\n001,1,F\n002,1,M\n003,2,F")
    groups = read_groups(tmp_path / "groups.csv", {case: case for case in ("001", "002", "003")})
    assert list(groups) == ["site", "sex"] and groups["site"] == {"001": "1", "002": "1", "003": "2"}


def test_a_benchmark_scores_outside_masks_on_the_chosen_folds(tmp_path, monkeypatch):
    for name in ("raw", "preprocessed"):
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    write_dataset(tmp_path / "raw/Dataset001_Liver")
    data = read_data("1", None, None)
    cases = data.splits[0].val
    write_masks(tmp_path / "tool", shift=1, values=(9, 4), labels={TUMOR: 4, "liver": 9}, cases=cases)

    def score_masks(folds, **options):
        inputs = prepare_report(data, folds, ["model"], {"tool": tmp_path / "tool"}, ReportOptions(**options), {})
        (entry,) = inputs.outside_entries["cv"]
        return entry.scores[entry.scores["name"] == TUMOR].set_index("case")["dice"].to_dict()

    assert score_masks([0]) == dict.fromkeys(cases, 0.75)
    assert score_masks([0, 1], missing_as_empty=True) == dict.fromkeys(data.splits[1].val, 0) | score_masks([0])
    with pytest.raises(UserError, match=f"(?s)tool: .*{data.splits[1].val[0]} has no prediction"):
        score_masks([0, 1])
    with pytest.raises(UserError, match="no mask of a compared case"):
        score_masks([1], missing_as_empty=True)


def test_figures_ignore_the_style_of_the_process(tmp_path):
    def draw_figures():
        figure, axes = create_axes()
        font_sizes.append(axes.get_xticklabels()[0].get_fontsize())
        yield CaptionedFigure(figure, "")

    font_sizes = []
    with matplotlib.rc_context({"xtick.labelsize": 30}):
        writer._save_galleries(
            writer.Section("cv", "", "", [], [writer.Gallery("boxes", "", draw_figures())]), tmp_path
        )
    assert font_sizes == [writer.STYLE["font.size"]]
