"""Models of every released format version open in nnU-Net's predictor, and give the same logits.

Each file in stored/ holds a model's plans, its weights' names and shapes in order, and some of its logits on seeded
weights. These files are never regenerated: a change that breaks them needs a migration.
"""

import json
from pathlib import Path

import msgspec
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from datasets import CPU, read_json
from nnunetv2_msr.benchmark.results import FoldResult
from nnunetv2_msr.inference.directory.records import Record
from nnunetv2_msr.model.directory import ModelDirectory
from nnunetv2_msr.model.loading import TrainedModel
from nnunetv2_msr.model.migrations import FORMAT_VERSION
from nnunetv2_msr.training.optim.muon import Muon
from seeded import seeded_image, seeded_weights

STORED = Path(__file__).parents[1] / "stored"


def open_model(stored, directory):
    (directory / "fold_0").mkdir()
    for name in ("plans", "dataset"):
        (directory / f"{name}.json").write_text(json.dumps(stored[name]))
    checkpoint = stored["checkpoint"] | {"network_weights": seeded_weights(stored["weights"])}
    torch.save(checkpoint, directory / "fold_0/checkpoint_final.pth")
    predictor = nnUNetPredictor(device=CPU, perform_everything_on_device=False)
    predictor.initialize_from_trained_model_folder(str(directory), [0])
    return predictor


def sample_logits(network):
    network.precision = "float32"
    with torch.inference_mode():
        logits = network.eval()(seeded_image((1, *network.input_shape))).flatten()
    return logits[torch.linspace(0, len(logits) - 1, 40).long()]


@pytest.mark.parametrize("file", sorted(STORED.glob("*/*.json")), ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_stored_model_gives_the_same_logits(file, tmp_path):
    stored = read_json(file)
    predictor = open_model(stored, tmp_path)
    assert list(predictor.network.state_dict()) == list(
        stored["weights"]
    )  # the optimizer's state depends on this order
    assert predictor.plans_manager.image_reader_writer_class.__name__ == stored["plans"]["image_reader_writer"]
    torch.testing.assert_close(sample_logits(predictor.network), torch.tensor(stored["logits"]), atol=2e-3, rtol=2e-3)
    (network,) = TrainedModel(ModelDirectory(tmp_path)).load_networks()
    torch.testing.assert_close(sample_logits(network), torch.tensor(stored["logits"]), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("version", "name"), [(1, "msr_unet_2d"), (1, "unest_3d"), (1, "control"), (2, "msr_unet_no_attention")]
)
def test_an_older_model_trains_its_next_fold_as_it_trained_the_first(ct, version, name):
    stored = read_json(STORED / f"v{version}/{name}.json")
    ((configuration, saved),) = stored["plans"]["configurations"].items()
    trainer_name = stored["checkpoint"]["trainer_name"].removeprefix("nnUNetTrainer")
    model = ct.get_model_directory(trainer_name, name, configuration)
    model.mkdir(parents=True)
    for part in ("plans", "dataset"):
        (model / f"{part}.json").write_text(json.dumps(stored[part]))
    (ct.preprocessed / f"{name}.json").write_text(json.dumps(stored["plans"]))
    trainer = ct.trainer(trainer_name, configuration, name, fold=1)
    trainer.on_train_start()
    assert trainer.train_step(next(trainer.dataloader_train))["loss"].isfinite()
    assert (type(trainer.optimizer), trainer.recipe.dice_batches) == ({1: torch.optim.AdamW, 2: Muon}[version], 1)
    assert {key: list(value.shape) for key, value in trainer.network.state_dict().items()} == stored["weights"]
    assert saved["msr"]["recipe"].items() <= trainer.recipe.to_json().items()
    assert read_json(model / "plans.json") == stored["plans"]


def test_the_current_format_version_has_stored_models():
    assert any((STORED / f"v{FORMAT_VERSION}").glob("*.json"))


@pytest.mark.parametrize("file", sorted(STORED.glob("results_*.json")), ids=lambda file: file.stem)
def test_stored_records_of_benchmark_and_predict_keep_every_field(file):
    stored = read_json(file)
    fold = msgspec.to_builtins(msgspec.convert(stored["fold"]["result"], FoldResult))
    case = msgspec.to_builtins(msgspec.convert(stored["case"], Record).result)
    assert stored["fold"]["result"].items() <= fold.items()
    assert stored["case"]["result"].items() <= case.items()
