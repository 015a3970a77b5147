#!/usr/bin/env bash
# The CUDA tests, then the benchmarks. It needs no network, no weights and no install of boostr.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
export TORCHINDUCTOR_COMPILE_THREADS=1
python=${PYTHON:-python3}
status=0

# Most of the time goes on compiling, so the benchmarks' share of that is done meanwhile.
for third in 1 2 3; do
  "$python" benchmarks/gpu_kernels.py --only-compile $third &
done
OMP_NUM_THREADS=1 "$python" -m pytest -q -n logical --maxprocesses 14 --dist worksteal \
  tests/ops/cuda || status=$?
wait

"$python" benchmarks/gpu_models.py "$@" || status=$?
"$python" benchmarks/gpu_kernels.py || status=$?
echo "Finished in $SECONDS s, with status $status"
exit $status
