from pathlib import Path

import numpy as np
import pytest
import torch

from datasets import read_json
from nnunetv2_msr import UserError, load_unest
from seeded import seeded_image, seeded_weights


@pytest.mark.parametrize("size", ["s", "b"])
def test_reproduces_the_authors_outputs(shared, tmp_path, size):
    weights = seeded_weights(read_json(shared / f"reference/unest_{size}_keys.json"))
    torch.save({"model": weights}, tmp_path / "model.pt")
    with torch.inference_mode():
        logits = load_unest(tmp_path / "model.pt", precision="float32")(seeded_image((1, 1, 96, 96, 96)))
    expected = np.load(shared / f"reference/unest_{size}_logits.npy")
    assert np.linalg.norm(logits[0, :, 3::8, 4::8, 5::8].numpy() - expected) / np.linalg.norm(expected) < 1e-4


def test_unused_shortcuts_are_dropped_and_missing_tensors_are_reported(shared, tmp_path):
    weights = seeded_weights(read_json(shared / "reference/unest_s_keys.json"))
    weights["encoder3.layer.conv3.conv.weight"] = torch.zeros(64, 64, 1, 1, 1)
    torch.save({f"module.{key}": value for key, value in weights.items()}, tmp_path / "old.pt")
    assert torch.equal(load_unest(tmp_path / "old.pt").decoder.seg_layers[0].bias, weights["out.conv.conv.bias"])
    del weights["nestViT.norm.bias"]
    torch.save({"model": weights}, tmp_path / "short.pt")
    with pytest.raises(UserError, match=r"does not match unest-s.*bottleneck"):
        load_unest(tmp_path / "short.pt")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_text("<html>Not found</html>"), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: torch.save({"model": Path("an object")}, path), "not safe"),
        (lambda path: torch.save({"fc.weight": torch.zeros(1)}, path), "not a checkpoint of the authors"),
        (lambda path: torch.save({"model": 3}, path), "not a checkpoint of the authors"),
    ],
)
def test_other_files_are_rejected(tmp_path, write, message):
    write(tmp_path / "model.pt")
    with pytest.raises(UserError, match=message):
        load_unest(tmp_path / "model.pt")
