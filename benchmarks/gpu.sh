#!/usr/bin/env bash
# Every check that needs a GPU. The package and its dev extra must be installed.
#   [DATA=DIRECTORY] benchmarks/gpu.sh WORK_DIRECTORY [tests|losses|training|predict|forward|plans|dice]...
# DATA holds acdc/, hippocampus/ and openkbp/. Without it, generated scans replace ACDC in `training`, and `losses` and
# `dice` (which trains twelve folds) cannot run.
# Stock prediction takes most of the time. STOCK_TIMEOUT=SECONDS stops it, and gives lower bounds.
set -euo pipefail
cd "$(dirname "$0")/.."
work=${1:?usage: gpu.sh WORK_DIRECTORY [PART...]}
shift
parts=${*:-tests ${DATA:+losses} training predict}
options=(-device "${DEVICE:-cuda}" --work "$work" ${DATA:+--data "$DATA"})
workloads=("$([ -n "${DATA:-}" ] && echo acdc || echo phantoms):2d" ct14:3d_fullres ct118:3d_fullres)
predictions=(${DATA:+acdc-16 acdc-200} ct14 ct118 --minutes 0.4)

# What is not timed runs concurrently.
jobs=()
for part in $parts; do
  case $part in
    tests) pytest -q --numprocesses 5 tests/gpu & jobs+=($!) ;;
    losses) python3 benchmarks/kernel_losses.py "${options[@]}" & jobs+=($!) ;;
    training) python3 benchmarks/training.py "${workloads[@]}" "${options[@]}" --precompile & jobs+=($!) ;;
    predict) python3 benchmarks/predict_gpu.py "${predictions[@]}" "${options[@]}" --prepare & jobs+=($!) ;;
    forward | plans | dice) ;;
    *) echo "There is no part $part." >&2; exit 2 ;;
  esac
done
status=0
for job in "${jobs[@]}"; do wait "$job" || status=1; done

for part in $parts; do
  case $part in
    training) python3 benchmarks/training.py "${workloads[@]}" "${options[@]}" --cores 16 2 --seconds 3 ;;
    forward) python3 benchmarks/forward.py -device "${DEVICE:-cuda}" ;;
    predict) python3 benchmarks/predict_gpu.py "${predictions[@]}" "${options[@]}" --stock_timeout "${STOCK_TIMEOUT:-inf}" ;;
    dice) python3 benchmarks/accuracy.py "${options[@]}" --parts default-acdc default-acdc-3d default-hippocampus ;;
    plans) python3 benchmarks/gpu_plans.py "${options[@]}" ;;
  esac
done
exit $status
