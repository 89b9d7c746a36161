import pytest
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from datasets import CPU, SHORT
from nnunetv2_msr import Predictor

pytest.importorskip("monai")
NARROW_OPTIONS = {
    "UNETR": {"feature_size": 4, "hidden_size": 24, "mlp_dim": 24, "num_heads": 2},
    "SwinUNETR": {"feature_size": 12},
    "SegResNet": {"init_filters": 8},
}


@pytest.mark.parametrize("configuration", ["2d", "3d_fullres"])
@pytest.mark.parametrize("name", NARROW_OPTIONS)
def test_a_baseline_trains_on_stock_plans_and_predicts(ct, tmp_path, name, configuration):
    plans = ct.plans(SHORT, {"network": NARROW_OPTIONS[name], "recipe": {"minutes": 1, "mirror_axes": []}})
    trainer = ct.trainer(name, configuration, plans)
    trainer.initialize()
    before = {key: value.clone() for key, value in trainer.network.named_parameters()}
    trainer.run_training()
    trained = {key: value for key, value in trainer.network.named_parameters() if value.requires_grad}
    assert [key for key, value in trained.items() if value.equal(before[key])] == []
    nnUNetPredictor(device=CPU).initialize_from_trained_model_folder(trainer.output_folder_base, [0])
    (result,) = Predictor(trainer.output_folder_base, device=CPU).predict_folder(ct.raw / "imagesTs", tmp_path / "out")
    assert result.status == "done", result.message
