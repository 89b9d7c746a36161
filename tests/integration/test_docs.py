import json
import re
import runpy

import pytest

from doc_examples import CHECKOUT, read_examples
from nnunetv2_msr.benchmark.models import parse_variant_request
from nnunetv2_msr.benchmark.variants import read_variants
from nnunetv2_msr.model.settings import Recipe
from nnunetv2_msr.networks.options import MSRUNetOptions, UNesTOptions

DOCS = CHECKOUT / "docs"


def read_single_example(page, language):
    (example,) = read_examples(page, language)
    return example


def test_the_python_example_runs():
    names = {}
    exec(read_single_example("networks.md", "python"), names)
    assert names["logits"].isfinite().all()


def test_the_plans_example_is_accepted(ct):
    added = json.loads("{" + read_single_example("settings.md", "json") + "}")
    trainer = ct.trainer("MSRUNet", "2d_small", ct.plans(edit=lambda plans: plans["configurations"].update(added)))
    assert (trainer.num_epochs, trainer.model_settings.network["fusion"]) == (200, "mean")


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings.md", Recipe.__struct_fields__),
        ("networks.md", [*MSRUNetOptions.__struct_fields__, *UNesTOptions.__struct_fields__]),
    ],
)
def test_every_setting_is_documented(page, names):
    text = (DOCS / page).read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_evaluation_and_benchmarking_examples_are_accepted(tmp_path):
    exec(read_single_example("evaluation.md", "python"), {})
    (tmp_path / "variants.json").write_text(read_single_example("benchmarking.md", "json"))
    variants = read_variants([], tmp_path / "variants.json", {"minutes": 1}, [])
    assert [parse_variant_request(variant)[1] for variant in variants] == [True, True, False]


@pytest.mark.parametrize("page", ["cli.md", "api.md"])
def test_the_generated_reference_is_current(page):
    format_page = runpy.run_path(str(DOCS / "generate_reference.py"))["PAGES"][page]
    assert (DOCS / page).read_text(encoding="utf-8") == format_page(), "Run `make reference`."


def test_every_link_has_a_target():
    def read_anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in (*CHECKOUT.glob("*.md"), *DOCS.glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in read_anchors(target)), (page.name, path, anchor)
