import shutil

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms
from monai.data import MetaTensor
from nibabel.orientations import axcodes2ornt, ornt_transform
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from nnunetv2.model_sharing.model_export import export_pretrained_model
from nnunetv2.model_sharing.model_import import install_model_from_zip_file

from datasets import read_json, run, run_in_process
from doc_examples import read_examples, run_examples
from nnunetv2_msr import Predictor, UserError, load_unest
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.phantoms import phantom
from nnunetv2_msr.weights.convert import convert_checkpoint
from seeded import seeded_weights

PATCH = (96, 96, 96)
MNI305 = nibabel.affines.from_matvec(np.eye(3), (-86, -126, -68))


def save_checkpoint(shared, file, classes):
    shapes = read_json(shared / "reference/unest_s_keys.json")
    shapes |= {key: [classes, *shape[1:]] for key, shape in shapes.items() if key.startswith("out.")}
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": seeded_weights(shapes)}, file)
    return file


def save_scan(voxels, affine, file, orientation):
    file.parent.mkdir(exist_ok=True)
    transform = ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(orientation))
    nibabel.save(nibabel.Nifti1Image(voxels, affine).as_reoriented(transform), file)


def predict_with_monai(checkpoint, file):
    """Return the mask of MONAI's own transforms around the network, on nnU-Net's tiles."""
    spacing = transforms.Spacing((1.5, 1.5, 2.0), mode="bilinear")
    image = spacing(transforms.LoadImage(ensure_channel_first=True)(file))
    scaled = transforms.ScaleIntensityRange(-175, 250, 0.0, 1.0, clip=True)(image).as_tensor()
    assert scaled.shape == (1, 96, 96, 107)
    network, weights = load_unest(checkpoint), compute_gaussian(PATCH, dtype=torch.float32, device=scaled.device)
    logits, total = torch.zeros(14, *scaled.shape[1:]), torch.zeros(scaled.shape[1:])
    for start in compute_steps_for_sliding_window(scaled.shape[1:], PATCH, 0.5)[2]:
        with torch.no_grad():
            logits[..., start : start + 96] += weights * network(scaled[None, ..., start : start + 96])[0]
        total[..., start : start + 96] += weights
    return spacing.inverse(MetaTensor(logits / total).copy_meta_from(image)).argmax(0).numpy()


def test_both_commands_agree_with_the_published_pipeline_in_two_orientations(shared, tmp_path):
    checkpoint = save_checkpoint(shared, tmp_path / "btcv.pt", 14)
    voxels = phantom(np.random.default_rng(0), (41, 85, 76))[0].T
    for orientation in ("RAS", "PIL"):
        save_scan(voxels, np.diag([1.9, 1.7, 5.3, 1]), tmp_path / f"scans/{orientation}_0000.nii.gz", orientation)
    expected = predict_with_monai(checkpoint, tmp_path / "scans/RAS_0000.nii.gz")
    assert (expected == expected[::-1]).mean() < 0.7

    assert "BTCV" in run_in_process("nnUNetv2_msr", "convert", checkpoint, "-d", 501)
    flags = ("-i", tmp_path / "scans", "-d", 501, "-c", "3d_fullres", "-tr", "nnUNetTrainerUNesT", "-device", "cpu")
    run_in_process("nnUNetv2_predict", *flags, "-o", tmp_path / "stock", "-f", 0, "-npp", 0, "-nps", 0)
    run_in_process("nnUNetv2_msr", "predict", *flags, "-o", tmp_path / "ours")
    agreements = {}
    for name in ("stock/RAS", "stock/PIL", "ours/RAS", "ours/PIL"):
        mask = nibabel.load(tmp_path / f"{name}.nii.gz")
        assert "".join(nibabel.aff2axcodes(mask.affine)) == name[-3:]
        agreements[name] = (nibabel.as_closest_canonical(mask).get_fdata() == expected).mean()
    assert min(agreements.values()) >= 0.99, agreements
    assert "kidney_right_ml" in (tmp_path / "ours/predictions.csv").read_text()


@pytest.fixture(scope="module")
def brain_model(shared, tmp_path_factory):
    bundle = tmp_path_factory.mktemp("bundle")
    save_checkpoint(shared, bundle / "models/model.pt", 133)
    return convert_checkpoint(str(bundle), bundle / "converted")[0]


def test_the_whole_brain_model_has_its_labels_and_its_z_score(shared, brain_model, tmp_path):
    metadata = read_json(shared / "reference/wholeBrainSeg_Large_UNEST_segmentation_metadata.json")
    names = metadata["network_data_format"]["outputs"]["pred"]["channel_def"]
    model = TrainedModel(ModelDirectory(brain_model))
    assert model.context.dataset["labels"] == {name.strip(): int(value) for value, name in names.items()}
    assert model.mirror_axes == ()
    voxels = np.pad(np.random.default_rng(0).integers(0, 5, (152, 200, 136), dtype=np.int16), 10)  # with holes
    save_scan(voxels, MNI305, tmp_path / "brain.nii", "LAS")
    context = model.context
    image, _, _ = context.configuration.preprocessor_class().run_case(
        [str(tmp_path / "brain.nii")], None, context.plans, context.configuration, context.dataset
    )
    expected = transforms.NormalizeIntensity(nonzero=True, channel_wise=True)(voxels[None].astype(np.float32))
    np.testing.assert_allclose(image, expected, atol=1e-3)


def test_both_commands_reject_a_scan_outside_mni_space(brain_model, tmp_path):
    save_scan(np.ones((172, 220, 156), np.uint8), np.eye(4), tmp_path / "scans/native_0000.nii.gz", "RAS")
    (result,) = Predictor(brain_model, device="cpu").predict_folder(tmp_path / "scans", tmp_path / "ours")
    assert "needs a scan in MNI space" in result.message
    flags = (
        "-i",
        tmp_path / "scans",
        "-o",
        tmp_path / "stock",
        "-m",
        brain_model,
        "-f",
        0,
        "-device",
        "cpu",
        "-npp",
        1,
    )
    assert "its center lies" in run("nnUNetv2_predict_from_modelfolder", *flags, "-nps", 1, succeeds=False)
    assert not list(tmp_path.glob("*/native.nii.gz"))


def test_the_docs_commands_with_a_bundle_in_the_hubs_cache(shared, ct, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--MONAI--renalStructures_UNEST_segmentation", "0" * 40
    save_checkpoint(shared, repository / f"snapshots/{commit}/models/model.pt", 4)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    save_scan(
        phantom(np.random.default_rng(0), (30, 30, 30))[0], np.diag([3, 3, 3, 1]), tmp_path / "scans/a.nii", "RAS"
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    output = run_examples(read_examples("weights.md")[:-1], tmp_path)
    assert all(text in output for text in ("1x1x1 mm", "1 done", "of the weights from"))
    assert read_json(tmp_path / "renal/dataset.json")["labels"]["medulla"] == 2
    shutil.rmtree(repository)
    output = run_in_process("nnUNetv2_msr", "convert", "MONAI/renal", "-o", tmp_path / "other", succeeds=False)
    assert "download the file and give its path" in output


def test_a_converted_model_survives_zip_export_and_install(shared, tmp_path):
    model_directory, _ = convert_checkpoint(str(save_checkpoint(shared, tmp_path / "renal.pt", 4)), 77)
    export_pretrained_model(77, tmp_path / "model.zip", ("3d_fullres",), "nnUNetTrainerUNesT", folds=(0,))
    shutil.rmtree(model_directory.parent)
    install_model_from_zip_file(tmp_path / "model.zip")
    assert TrainedModel(ModelDirectory(model_directory)).context.dataset["labels"]["medulla"] == 2


def test_invalid_input_writes_nothing(shared, brain_model, tmp_path):
    with pytest.raises(UserError, match="5 classes, so its preprocessing is not known"):
        convert_checkpoint(str(save_checkpoint(shared, tmp_path / "own.pt", 5)), tmp_path / "model")
    with pytest.raises(UserError, match="does not exist"):
        convert_checkpoint("models/typo.pt", tmp_path / "model")
    assert not (tmp_path / "model").exists()
    with pytest.raises(UserError, match="exists already"):
        convert_checkpoint(str(brain_model.parent), brain_model)


def test_a_converted_model_is_fine_tuned_with_its_architecture(brain_model, ct):
    trainer = ct.trainer("UNesT", "3d_fullres", ct.plans({"pretrained": str(brain_model), "batch_size": 2}))
    trainer.on_train_start()
    assert trainer.model_settings.preset == "unest-s"
    source = torch.load(brain_model / "fold_0/checkpoint_final.pth", weights_only=True)["network_weights"]
    key = "encoder.levels.2.layers.7.qkv.weight"
    assert torch.equal(trainer.network.state_dict()[key], source[key])
    assert trainer.train_step(next(trainer.dataloader_train))["loss"].isfinite()
