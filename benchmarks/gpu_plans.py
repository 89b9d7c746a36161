"""On a GPU: peak memory against the planners' estimate, and the length of the MSR-UNet paper's schedule."""

from common import describe_machine, parser, prepare, print_header, print_row, run
from steps import Job, measure_steps

TARGET_GB = 8
CONTEXT_GIB = 0.5  # CUDA's own, which torch does not count


def main() -> None:
    options = parser(__doc__)
    arguments = options.parse_args()
    describe_machine(arguments.device)
    dataset, jobs = prepare("phantoms", arguments), []
    for name, configuration in (("MSRUNet", "2d"), ("UNesT", "3d_fullres")):
        planner = ("-pl", f"nnUNetPlanner{name}", "-gpu_memory_target", TARGET_GB)
        run("nnUNetv2_plan_and_preprocess", "-d", dataset[7:10], "-c", configuration, *planner)
        jobs.append(Job(dataset, configuration, f"nnUNetTrainer{name}", f"nnUNet{name}Plans"))
    paper = Job(dataset, "2d", "nnUNetTrainerMSRUNet_paper", epochs="")
    *planned, timing = (measure_steps(job, arguments.device, 5) for job in (*jobs, paper))
    print_header("Trainer", "Configuration", "Estimate, GiB", "Peak, GiB", f"Target {TARGET_GB} GiB")
    for job, measured in zip(jobs, planned, strict=True):
        peak = measured.peak_gib + CONTEXT_GIB
        verdict = "kept" if peak <= TARGET_GB else "BROKEN"
        print_row(job.trainer, job.configuration, f"{measured.estimated_gib:.2f}", f"{peak:.2f}", verdict)
    minutes = timing.total_steps * timing.step_seconds[0] / 60
    print(f"\nThe paper's {timing.total_steps} steps would take {minutes:.1f} minutes, without validation.")


if __name__ == "__main__":
    main()
