import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch.nn import functional as F

from nnunetv2_msr import ops
from nnunetv2_msr.model.settings import Recipe
from nnunetv2_msr.training.loss import DiceCrossEntropy
from nnunetv2_msr.utils.settings import parse_value, read_presets

sizes = st.lists(st.integers(1, 7), min_size=2, max_size=3)


def create_recipe(name="default", **changes):
    presets = read_presets("recipes")
    unset_fields = {"minutes": None, "seed": None, "mirror_axes": [], "max_rotation_degrees": 0}
    return parse_value(
        presets["default"]["recipe"] | presets[name]["recipe"] | unset_fields | changes, Recipe, "recipe"
    )


def create_label_manager(class_count, ignore=False):
    names = {"background": 0} | {f"organ{label}": label for label in range(1, class_count)}
    return LabelManager(names | ({"ignore": class_count} if ignore else {}), None)


def assert_same_loss(ours, reference, logits, target):
    logits.requires_grad_()
    values = [loss(logits, target) for loss in (ours, reference)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits) for value in values))


@given(size=sizes, class_count=st.integers(2, 6), ignore=st.booleans(), batch_dice=st.booleans())
def test_equals_nnunets_loss_on_labels(size, class_count, ignore, batch_dice):
    torch.manual_seed(0)
    options = {"batch_dice": batch_dice, "smooth": 1e-5, "do_bg": False, "ddp": False}
    stock = DC_and_CE_loss(
        options, {}, ignore_label=class_count if ignore else None, dice_class=MemoryEfficientSoftDiceLoss
    )
    target = torch.randint(class_count + ignore, (3, 1, *size), dtype=torch.int16)
    ours = DiceCrossEntropy(create_recipe(), create_label_manager(class_count, ignore), batch_dice)
    assert_same_loss(ours, stock, 3 * torch.randn(3, class_count, *size), target)


@given(size=sizes, ignore=st.booleans(), batch_dice=st.booleans())
def test_equals_nnunets_loss_on_regions(size, ignore, batch_dice):
    torch.manual_seed(0)
    manager = LabelManager({"background": 0, "whole": [1, 2], "core": 2} | ({"ignore": 3} if ignore else {}), [1, 2])
    stock = DC_and_BCE_loss({}, {"batch_dice": batch_dice, "smooth": 1e-5, "ddp": False}, use_ignore_label=ignore)
    target = torch.rand(3, 2 + ignore, *size) < 0.4
    assert_same_loss(
        DiceCrossEntropy(create_recipe(), manager, batch_dice), stock, 3 * torch.randn(3, 2, *size), target
    )


def test_the_papers_loss_follows_its_equations():
    def compute_paper_loss(logits, target):
        p, g = logits.softmax(1), F.one_hot(target[:, 0], 4).movedim(-1, 1)
        dice = 2 * (p * g).sum((0, 2, 3)) / (p.square() + g.square()).sum((0, 2, 3))
        # Like nnU-Net, we leave out the constant 1.
        return 0.6 * -dice.mean() + 0.4 * F.cross_entropy(logits, target[:, 0])

    ours = DiceCrossEntropy(create_recipe("msr-unet-paper"), create_label_manager(4), batch_dice=False)
    assert_same_loss(ours, compute_paper_loss, torch.randn(2, 4, 9, 8), torch.randint(4, (2, 1, 9, 8)))


def compute_gradient(loss, logits, target):
    logits = logits.clone().requires_grad_()
    return torch.autograd.grad(loss(logits, target), logits)[0]


def create_pooled_dice(batch_count):
    recipe = create_recipe(dice_batches=batch_count, cross_entropy_weight=0)
    return DiceCrossEntropy(recipe, create_label_manager(2), batch_dice=True)


@given(batch_count=st.integers(2, 4))
def test_pooled_dice_of_a_repeated_batch_converges_to_that_of_the_batch(batch_count):
    logits, target, loss = torch.randn(2, 2, 5, 5), torch.randint(2, (2, 1, 5, 5)), create_pooled_dice(batch_count)
    gradients = [compute_gradient(loss, logits, target) for _ in range(40)]
    torch.testing.assert_close(gradients[-1], compute_gradient(create_pooled_dice(1), logits, target))


def test_only_pooled_dice_penalizes_false_positives_of_an_absent_class():
    logits, present, absent = torch.zeros(1, 2, 4, 4), torch.ones(1, 1, 4, 4), torch.zeros(1, 1, 4, 4)
    gradients = []
    for loss in map(create_pooled_dice, (1, 2)):
        compute_gradient(loss, logits, present)
        gradients.append(compute_gradient(loss, logits, absent)[0, 1, 0, 0].item())
    # Half of the first batch remains: an overlap of 4 and a volume of 12, to which the second adds 8.
    assert gradients == pytest.approx([0, 2 * (2 * 4 / 20**2) * 0.25], abs=1e-6)


def test_validation_and_non_finite_batches_do_not_enter_the_pooled_dice():
    logits, target, loss = torch.randn(1, 2, 4, 4), torch.randint(2, (1, 1, 4, 4)), create_pooled_dice(4)
    compute_gradient(loss, logits, target)
    expected = loss.earlier_sums.clone()
    compute_gradient(loss, logits * torch.nan, 1 - target)
    with torch.no_grad():
        torch.testing.assert_close(loss(-logits, target), create_pooled_dice(1)(-logits, target))
    assert torch.equal(loss.earlier_sums, expected)


def test_a_batch_without_annotation_has_no_gradient():
    logits = torch.randn(1, 2, 4, 4, requires_grad=True)
    DiceCrossEntropy(create_recipe(), create_label_manager(2, ignore=True), True)(
        logits, torch.full((1, 1, 4, 4), 2)
    ).backward()
    assert not logits.grad.any()


def test_keeps_one_tensor_of_the_logits_size_at_133_classes():
    logits, saved_bytes = torch.randn(1, 133, 8, 8, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_bytes.append(x.nbytes) or x, lambda x: x):
        DiceCrossEntropy(create_recipe(), create_label_manager(133), True)(logits, torch.randint(133, (1, 1, 8, 8, 8)))
    assert sum(saved_bytes) == pytest.approx(logits.nbytes, rel=0.05)


def test_counts_true_positives_and_volumes_by_hand():
    target = torch.tensor([[[[0, 1, 1, 2, 3]]]])
    logits = F.one_hot(torch.tensor([[[1, 1, 2, 2, 1]]]), 3).movedim(-1, 1).float()
    assert ops.count_logit_confusion(logits, target, ops.TargetFormat(False, 3)).tolist() == [
        [0, 1, 1],
        [0, 2, 2],
        [1, 2, 1],
    ]


def test_each_coarser_output_counts_half_as_much():
    logits, targets = (
        [create(2, size) for size in (8, 4, 2)]
        for create in (
            lambda count, size: torch.randn(count, 3, size, size),
            lambda count, size: torch.randint(3, (count, 1, size, size)),
        )
    )
    losses = [
        DiceCrossEntropy(create_recipe(), create_label_manager(3), False)(*pair)
        for pair in zip(logits, targets, strict=True)
    ]
    expected = (4 * losses[0] + 2 * losses[1] + losses[2]) / 7
    torch.testing.assert_close(
        DiceCrossEntropy(create_recipe(), create_label_manager(3), False, 3)(logits, targets), expected
    )
