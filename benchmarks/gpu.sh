#!/usr/bin/env bash
# The CUDA tests and benchmarks, in pieces that each stop within eight minutes:
#
#     benchmarks/gpu.sh [PIECE ...]
#
# With no argument it runs them all, the most informative first. `tests` stands for the four pieces
# of tests. Each piece writes to $OUT/PIECE.txt as it goes, and goes on after a failure, a crash or
# a hang. It needs no network, no weights and no install of boostr.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/benchmarks${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
python=${PYTHON:-python3} out=${OUT:-build/gpu} limit=${LIMIT:-460} status=0
all=(new-kernels graphs generation training models old-kernels serving experts speculation formats
  kernels compiled transformers ranks)

pieces=()
for piece in "${@:-all}"; do
  case $piece in
    all) pieces+=("${all[@]}") ;;
    tests) pieces+=(new-kernels graphs models old-kernels) ;;
    *) pieces+=("$piece") ;;
  esac
done
for piece in "${pieces[@]}"; do
  if [[ " ${all[*]} " != *" $piece "* ]]; then
    echo "There is no piece named $piece. The pieces are: ${all[*]}" >&2
    exit 2
  fi
done

mkdir -p "$out"
for piece in "${pieces[@]}"; do
  case $piece in
    new-kernels | graphs | models | old-kernels) # most of their time goes on compiling
      # NVIDIA's containers turn TF32 on, with which no fp32 result is close enough to the CPU's.
      command=(env -u TORCH_ALLOW_TF32_CUBLAS_OVERRIDE OMP_NUM_THREADS=1
        "$python" -m pytest -q -p gpu_report --piece "$piece"
        -n "${WORKERS:-logical}" --maxprocesses 15 --dist worksteal --max-worker-restart 999
        --continue-on-collection-errors --no-summary -m "not toolchain" "${TESTS:-tests/ops/cuda}") ;;
    generation | training | serving | experts)
      command=("$python" benchmarks/gpu_models.py "$piece" --profile) ;;
    kernels | ranks) command=("$python" "benchmarks/gpu_$piece.py") ;;
    *) command=("$python" benchmarks/gpu_models.py "$piece") ;;
  esac
  # By the deadline a piece ends by itself, and names what it has not reached.
  GPU_DEADLINE=$(($(date +%s) + limit - 15)) timeout --kill-after=10 "$limit" "${command[@]}" 2>&1 |
    tee "$out/$piece.txt" || { status=$? && echo "ENDED with status $status" | tee -a "$out/$piece.txt"; }
done

echo "Finished in $SECONDS s, with status $status"
for piece in "${pieces[@]}"; do
  grep -aE '^(FAILED|NOT REACHED|ENDED)' "$out/$piece.txt" | cut -c 1-240 | sed "s/^/$piece: /"
done
exit $status
