#!/usr/bin/env bash
# The CUDA tests and benchmarks, in pieces that each stop within eight minutes:
#
#     benchmarks/gpu.sh [tests] [generation] [training] [transformers] [compiled] [kernels]
#
# With no argument it runs them all in that order, the most informative first. Each piece writes to
# $OUT/PIECE.txt as it goes. It needs no network, no weights and no install of boostr.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/benchmarks${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
python=${PYTHON:-python3} out=${OUT:-build/gpu} status=0
mkdir -p "$out"
[ $# -gt 0 ] || set -- tests generation training transformers compiled kernels

for piece in "$@"; do
  case $piece in
    tests) # most of their time goes on compiling, so they use every core
      command=(env OMP_NUM_THREADS=1 "$python" -m pytest -q -p gpu_report -n logical
        --maxprocesses 15 --dist worksteal -m "not toolchain" tests/ops/cuda) ;;
    generation) command=("$python" benchmarks/gpu_models.py generation --profile) ;;
    training) command=("$python" benchmarks/gpu_models.py training --profile) ;;
    transformers) command=("$python" benchmarks/gpu_models.py transformers) ;;
    compiled) command=("$python" benchmarks/gpu_models.py compiled --models llama-8b) ;;
    kernels) command=("$python" benchmarks/gpu_kernels.py) ;;
    *) echo "There is no piece named $piece. The top of $0 lists them." >&2; exit 2 ;;
  esac
  timeout --kill-after=10 460 "${command[@]}" 2>&1 | tee "$out/$piece.txt" || status=$?
done
echo "Finished in $SECONDS s, with status $status"
exit $status
