"""How often the report's 95% intervals cover the true mean, for simulated Dice scores."""

from collections.abc import Sequence

import numpy as np

from nnunetv2_msr.evaluation.statistics import compute_mean_interval, compute_score_interval

Mixture = Sequence[tuple[float, float, float]]  # each beta distribution's weight and parameters
DISTRIBUTIONS: dict[str, Mixture] = {
    "Beta(8, 1.5)": [(1, 8, 1.5)],
    "Beta(40, 4)": [(1, 40, 4)],
    "Beta(5, 2)": [(1, 5, 2)],
    "Beta(2, 2)": [(1, 2, 2)],
    "Beta(3, 0.8)": [(1, 3, 0.8)],
    "Beta(30, 4), with 5% failures from Beta(1, 3)": [(0.95, 30, 4), (0.05, 1, 3)],
}
PATIENT_COUNTS = (5, 8, 12, 30, 100)


def simulate_coverage(mixture: Mixture, patient_count: int, trial_count: int = 10_000) -> tuple[float, float]:
    """Return the coverage for a mean Dice, and for its difference from scores lowered by a Beta(1, 20) fraction."""
    rng, (weights, alphas, betas) = np.random.default_rng(0), np.transpose(mixture)
    components = rng.choice(len(mixture), (2, trial_count, patient_count), p=weights)
    first, second = rng.beta(alphas[components], betas[components])
    second *= 1 - rng.beta(1, 20, second.shape)
    mean = weights @ (alphas / (alphas + betas))
    scores = np.mean([low <= mean <= high for low, high in map(compute_score_interval, first)])
    differences = np.mean([low <= mean / 21 <= high for low, high in map(compute_mean_interval, first - second)])
    return float(scores), float(differences)


def main() -> None:
    print("Coverage in % of the mean / of a difference, by the number of patients\n")
    print("| Scores |", " | ".join(map(str, PATIENT_COUNTS)), "|")
    print("|---" * (len(PATIENT_COUNTS) + 1) + "|")
    for name, mixture in DISTRIBUTIONS.items():
        coverages = (simulate_coverage(mixture, count) for count in PATIENT_COUNTS)
        print(f"| {name} |", " | ".join(f"{100 * mean:.1f} / {100 * other:.1f}" for mean, other in coverages), "|")


if __name__ == "__main__":
    main()
