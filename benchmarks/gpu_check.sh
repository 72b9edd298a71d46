#!/usr/bin/env bash
# Builds, tests, sanitizes and benchmarks on a card, with no network. Usage: gpu_check.sh RESULTS_FOLDER
# $PYTHON must already have the dependencies: see docs/gpu.md.
set -uo pipefail
mkdir -p "$1" && results=$(realpath "$1") && cd "$(dirname "$0")/.." || exit 1
python=${PYTHON:-python3}
site=$(mktemp -d) && trap 'rm -rf "$site"' EXIT
export PYTHONPATH=$PWD:$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
pytest=("$python" -m pytest --quiet --tb=short -p no:cacheprovider)
: >"$results/summary.txt"

step() {
  local name=$1 start=$SECONDS outcome=passed
  shift
  "$@" >"$results/$name.log" 2>&1 || outcome=FAILED
  echo "$name $outcome in $((SECONDS - start)) s: $(tail -n 1 "$results/$name.log")" | tee -a "$results/summary.txt"
  [ $outcome = passed ]
}

# Without torch's caching, every tensor is an allocation of its own and an overrun cannot land in another.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 120 compute-sanitizer --error-exitcode 1 --print-limit 10 --tool "$@" \
    "${pytest[@]}" tests/test_every_kernel.py
}

step card "$python" -c "import torch; print(torch.cuda.get_device_name(), torch.__version__)" || exit 1
step build "$python" -m pip install --no-build-isolation --no-deps --no-index --target "$site" . || exit 1
step doctor "$python" -m dcasefast doctor &
OMP_NUM_THREADS=2 step tests "${pytest[@]}" --numprocesses 8 --dist loadfile tests &
step memcheck sanitize memcheck --kernel-name kns=dcf &
step racecheck sanitize racecheck --kernel-name kns=dcf &
step initcheck sanitize initcheck &
wait
# An interrupted run still saves what it has measured.
step benchmarks timeout --signal INT 300 "${pytest[@]}" benchmarks/test_gpu_*.py --benchmark-disable --save-results "$results"
! grep -q FAILED "$results/summary.txt"
