"""Dice at equal training time, through `nnUNetv2_msr benchmark` on fold 0. It does only what is missing.

The parts `default-*` give no length, and need a GPU.
"""

import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common import describe_machine, format_shape, parser, prepare, print_header, print_row, run
from nnunetv2_msr.planning.request import merge_requests
from nnunetv2_msr.utils.files import read_json, write_json


class Row(NamedTuple):
    data: str
    configuration: str
    minutes: float | None  # None for the trainer's default length
    trainer: str  # without nnUNetTrainer
    seeds: int = 1
    change: str = ""
    plans: str = "nnUNetPlans"

    @property
    def model(self) -> str:
        return f"nnUNetTrainer{self.trainer}"

    def iterate_variants(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for seed in range(self.seeds):
            label = f"{self.trainer or 'stock'}-{self.minutes or 'default'}-{self.change}{seed}"
            settings = {
                "model": f"{self.model}:{self.configuration}:{self.plans}",
                "recipe": {"seed": seed} | ({"minutes": self.minutes} if self.minutes else {}),
            }
            yield label.replace(" ", "-"), merge_requests(settings, CHANGES.get(self.change, {}))


MSR_UNET_ABLATIONS = {
    "attention off": {"network": {"attention": "none"}},
    "bridge off": {"network": {"bridge_depth": 0}},
    # The size that the budget chooses anyway, since these lists are for its levels.
    "no dilation": {"size": "tiny", "network": {"dilations": [[1] * 3, [1] * 4], "bridge_dilations": [[1, 1]] * 2}},
    "mean fusion": {"network": {"fusion": "mean"}},
}
CHANGES = MSR_UNET_ABLATIONS | {
    "no aggregation": {"network": {"aggregation": False}},
    "planned widths": {"network": {"width_factor": 1}},
    "ResEnc M": {"network": {"width_factor": 1}},
    "no attention or bridge": {"network": {"attention": "none", "bridge_depth": 0}},
    # In a block of one token, attention mixes no positions.
    "no blocks or aggregation": {"network": {"windows": [[1, 1, 1]] * 3, "aggregation": False}},
    "unpooled Dice": {"recipe": {"dice_batches": 1}},
}
ACDC, ACDC_3D = ("acdc", "2d"), ("acdc", "3d_fullres")
HIPPOCAMPUS_2D, HIPPOCAMPUS_3D = ("hippocampus", "2d"), ("hippocampus", "3d_fullres")
OPENKBP_2D, OPENKBP_3D = ("openkbp", "2d"), ("openkbp", "3d_fullres")


def list_comparison(data: tuple[str, str], minutes: float | None, seeds: int, *changes: str) -> list[Row]:
    """Return the rows of the default network, of each of its `changes`, and of both controls."""
    network = "MSRUNet" if data[1] == "2d" else "UNesT"
    rows = [Row(*data, minutes, network, seeds, change) for change in ("", *changes)]
    return [*rows, Row(*data, minutes, "UNetControl", seeds), Row(*data, minutes, "UNetControl", 1, "planned widths")]


def list_default_comparison(data: tuple[str, str]) -> list[Row]:
    resenc = Row(*data, None, "UNetControl", change="ResEnc M", plans="nnUNetResEncUNetMPlans")
    return [*list_comparison(data, None, 1), resenc]


# A variant's name leaves out the configuration, so a part holds only one.
CPU_PARTS = {
    "openkbp-2d": list_comparison(OPENKBP_2D, 8, 3, "no attention or bridge"),
    "openkbp-3d": list_comparison(OPENKBP_3D, 8, 3, "no blocks or aggregation", "unpooled Dice"),
    "hippocampus-2d": list_comparison(HIPPOCAMPUS_2D, 3, 3),
    "hippocampus-3d": list_comparison(HIPPOCAMPUS_3D, 3, 3),
    "acdc": list_comparison(ACDC, 8, 3),
    "acdc-24": list_comparison(ACDC, 24, 1),
    "stock-hippocampus-2d": [Row(*HIPPOCAMPUS_2D, 12, "")],
    "stock-hippocampus-3d": [Row(*HIPPOCAMPUS_3D, 12, "")],
    "long-hippocampus": [Row(*HIPPOCAMPUS_3D, 30, "UNesT")],
    "long-acdc": [Row(*ACDC, 60, "MSRUNet")],
    "ablations-acdc": [Row(*ACDC, 8, "MSRUNet", change=change) for change in MSR_UNET_ABLATIONS],
    "ablations-hippocampus": [
        Row(*HIPPOCAMPUS_3D, 3, "UNesT", change="no aggregation"),
        Row(*HIPPOCAMPUS_3D, 3, "UNesTBridge"),
        Row(*HIPPOCAMPUS_3D, 3, "MSRUNet"),
    ],
}
GPU_PARTS = {
    "default-acdc": list_default_comparison(ACDC),
    "default-acdc-3d": list_default_comparison(ACDC_3D),
    "default-hippocampus": list_default_comparison(HIPPOCAMPUS_3D),
}
PARTS = CPU_PARTS | GPU_PARTS


def print_result(row: Row, dataset: str) -> None:
    results = Path(os.environ["nnUNet_results"], dataset)
    folds = [
        results / f"{row.model}__{row.plans}_{label}__{row.configuration}/fold_0" for label, _ in row.iterate_variants()
    ]
    dice = [100 * read_json(fold / "validation/summary.json")["foreground_mean"]["Dice"] for fold in folds]
    result = read_json(folds[0] / "benchmark.json")["result"]
    scale = f"{result['parameters'] / 1e6:.1f} M, {format_shape(result['patch_size'])}, {result['batch_size']}"
    spread = f" ± {statistics.stdev(dice):.2f} ({', '.join(f'{x:.2f}' for x in dice)})" if row.seeds > 1 else ""
    name = ", ".join(filter(None, [f"`{row.model}`", row.change]))
    print_row(
        f"{row.data} {row.configuration}",
        row.minutes or f"{result['training_minutes']:.1f}",
        name,
        scale,
        f"**{statistics.mean(dice):.2f}**{spread}",
    )


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, help="default: those for the device")
    options.add_argument("--seeds", type=int, default=3, help="the most seeds for a row")
    options.add_argument("--rows", type=int, nargs="+", help="the indices of each part's rows (default: all)")
    arguments = options.parse_args()
    describe_machine(arguments.device)
    print_header("Data", "Minutes", "Trainer", "Parameters, patch, batch", "Dice")
    for part in arguments.parts or (CPU_PARTS if arguments.device.type == "cpu" else GPU_PARTS):
        rows = [PARTS[part][index] for index in arguments.rows] if arguments.rows else PARTS[part]
        rows = [row._replace(seeds=min(row.seeds, arguments.seeds)) for row in rows]
        directory, dataset = arguments.work / "accuracy" / part, prepare(rows[0].data, arguments)
        directory.mkdir(parents=True, exist_ok=True)
        # Seed by seed, so that a drift in the machine's speed reaches all models alike.
        variants = sorted(
            (pair for row in rows for pair in row.iterate_variants()), key=lambda pair: pair[1]["recipe"]["seed"]
        )
        write_json(directory / "variants.json", dict(variants))
        flags = ("--variants", directory / "variants.json", "-f", 0, "-device", arguments.device.type)
        run("nnUNetv2_msr", "benchmark", "-d", dataset, "-o", directory, *flags)
        for row in rows:
            print_result(row, dataset)


if __name__ == "__main__":
    main()
