"""`nnUNetv2_msr predict` on realistic input directories, beside the stock command."""

import os
import re
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from PIL import Image

import dicoms
from datasets import (
    get_program_path,
    read_array,
    read_csv,
    run,
    run_in_process,
    write_scan,
)
from nnunetv2_msr.cli import main
from predictions import (
    SPACING,
    get_statuses,
)

# The command must not import these to predict NIfTI scans.
SLOW_PACKAGES = {"torch._dynamo", "sympy", "timm", "torchvision", "monai", "pandas", "matplotlib", "scipy.ndimage"}
SLOW_PACKAGES |= {"skimage.io", "skimage.transform", "SimpleITK", "pydicom", "tifffile", "blosc2", "nnunetv2.training"}


def test_a_directory_with_mixed_formats_and_damaged_scans(ct, stock_model, scans, scan, expected, tmp_path):
    for name in ("=b é.nrrd", "sub/c.mha", "cut.nii.gz"):
        write_scan(scan, scans / name, SPACING)
    os.truncate(scans / "cut.nii.gz", 5000)
    write_scan(scan + 1024, scans / "offset.nii", SPACING)
    dicoms.write_series(scan, scans / "export/1")
    dicoms.write_series(scan, scans / "gap")[4].unlink()
    for name in ("._a.nii.gz", "a.json", "notes.txt"):
        (scans / name).write_text("no scan")
    command = ("nnUNetv2_msr", "predict", "-i", scans, "-o", scans / "masks", "-d", ct.id, "-c", "3d_fullres")
    variables = {"nnUNet_results": str(stock_model.parents[1])}
    output = run(*command, "--overlays", "--verbose", "-device", "cpu", succeeds=False, **variables)
    assert "passed over: 3" in output
    assert output.strip().endswith("These cases failed: cut, gap, offset")
    rows = {row["case"]: row for row in read_csv(scans / "masks/predictions.csv")}
    assert rows["offset"]["message"].endswith("pass --skip_intensity_check.")
    assert f"offset failed: {rows['offset']['message']}" in output
    assert [name for name, row in rows.items() if row["status"] == "done"] == ["'=b é", "a", "export_1", "sub_c"]
    for name in ("=b é.nrrd", "a.nii.gz", "export_1.nii.gz", "sub_c.mha"):
        assert np.array_equal(read_array(scans / "masks" / name), expected)
    assert float(rows["a"]["liver_ml"]) == pytest.approx((expected == 1).sum() * 0.288)
    assert Image.open(scans / "masks/overlays/export_1.png").width > 1000
    written = [file.read_bytes() for file in (scans / "masks").rglob("*") if file.is_file()]
    assert not any(b"Secret" in content for content in [*written, output.encode()])

    for name in ("cut.nii.gz", "offset.nii"):
        (scans / name).unlink()
    shutil.rmtree(scans / "gap")
    assert "0 done, 4 kept, 0 failed" in run_in_process(
        *command, "--continue_prediction", "-device", "cpu", **variables
    )


def test_it_agrees_with_the_stock_command_whose_masks_it_continues(ct, stock_model, predictor, tmp_path):
    for index, spacing in enumerate([(6, 6, 8), (5, 7, 9)]):
        write_scan(
            read_array(ct.raw / f"imagesTr/case_00{index}_0000.nii.gz"), tmp_path / f"in/c{index}_0000.nii.gz", spacing
        )
    flags = (
        "-i",
        tmp_path / "in",
        "-m",
        stock_model,
        "-f",
        0,
        "--save_probabilities",
        "-npp",
        1,
        "-nps",
        1,
        "-device",
        "cpu",
    )
    run_in_process("nnUNetv2_predict_from_modelfolder", *flags, "-o", tmp_path / "stock")
    assert main(["predict", *map(str, flags), "-o", str(tmp_path / "ours")]) == 0
    for name in ("c0", "c1"):
        ours, stock = (read_array(tmp_path / program_name / f"{name}.nii.gz") for program_name in ("ours", "stock"))
        assert np.mean(ours == stock) > 0.999
        ours, stock = (
            np.load(tmp_path / program_name / f"{name}.npz")["probabilities"] for program_name in ("ours", "stock")
        )
        assert (ours.dtype, np.abs(ours - stock).mean() < 1e-3) == (stock.dtype, True)
    os.truncate(tmp_path / "stock/c1.nii.gz", 100)
    results = predictor.predict_folder(tmp_path / "in", tmp_path / "stock", resume=True)
    assert get_statuses(results) == {"c0": "kept", "c1": "done"}
    assert not (tmp_path / "stock/c1.npz").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_run_imports_little_and_leaves_only_complete_masks_if_interrupted(
    stock_model, predictor, scans, expected, tmp_path, signal_number
):
    for index in range(60):
        shutil.copy(scans / "a.nii.gz", scans / f"{index}.nii.gz")
    command = [
        get_program_path("nnUNetv2_msr"),
        "predict",
        "-i",
        scans,
        "-o",
        tmp_path / "out",
        "-m",
        stock_model,
        "-device",
        "cpu",
        "--orientation=LPS",
    ]
    with (
        (log_file := tmp_path / "log").open("w") as log,
        subprocess.Popen(
            command,
            stderr=log,
            env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1", "nnUNet_raw": str(tmp_path)},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        while process.poll() is None and len(list(tmp_path.glob("out/*.nii.gz"))) < 3:
            time.sleep(0.005)
        process.send_signal(signal_number)
    assert "Traceback" not in log_file.read_text()
    imported = re.findall(r"import time:.*\| +(\S+)\.\w+\n", log_file.read_text())  # the parent of each module
    assert ("torch.nn" in imported, SLOW_PACKAGES & set(imported)) == (True, set())
    assert all(np.array_equal(read_array(file), expected) for file in tmp_path.glob("out/*.nii.gz"))
    assert set(get_statuses(predictor.predict_folder(scans, tmp_path / "out", resume=True)).values()) == {
        "kept",
        "done",
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-m {model} -i {empty}", "holds no scans"),
        ("-m {model} -i {empty}/none", "does not exist"),
        ("-m {empty}", "not a model directory"),
        ("-m {model} -f 0 3", "checkpoint_final.pth: 0."),
        ("-m {model} -step_size 2", "Invalid -step_size 2"),
        ("-m {model} -num_parts 2 -part_id 2", "-part_id 2 must be less than -num_parts 2"),
        ("-m {model} --orientation RRS", "--orientation RRS is invalid"),
        ("-m {model} --mirror_axes 5", "--mirror_axes has the axes [5], and this model allows only [0, 1, 2]"),
        ("-m {model} -npp -1", "Invalid -npp -1"),
        ("-m {model} -prev_stage_predictions {empty}", "Omit -prev_stage_predictions."),
        ("-m {model} -device cuda:99", "-device cuda:99 is not among the GPUs"),
        ("-d 1", "-c CONFIGURATION"),
        ("-d 77 -c 2d", "no data sets named or numbered 77"),
    ],
)
def test_an_invalid_flag_is_named_in_the_error(
    stock_model, scans, results, tmp_path, capsys, monkeypatch, flags, message
):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # -device cuda:N sets a variable
    flags = [flag.format(model=stock_model, empty=results) for flag in flags.split()]
    assert main(["predict", "-i", str(scans), "-o", str(tmp_path / "out"), *flags]) == 1
    assert message in capsys.readouterr().err
