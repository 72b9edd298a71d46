#!/usr/bin/env bash
# Builds, tests, sanitizes and benchmarks on a GPU, with no network. Usage: gpu_check.sh RESULTS_FOLDER [STEP...]
# $PYTHON must already have the dependencies: see docs/internals/gpu-checks.md.
set -uo pipefail
mkdir -p "$1" && results=$(realpath "$1") && cd "$(dirname "$0")/.." || exit 1
shift
checks=(doctor tests memcheck racecheck initcheck)
benchmarks=(benchmarks/test_gpu_*.py)
benchmarks=("${benchmarks[@]#benchmarks/test_gpu_}")
benchmarks=("${benchmarks[@]%.py}")
for name in "$@"; do
  [[ " ${checks[*]} ${benchmarks[*]} " == *" $name "* ]] && continue
  echo "There is no step '$name'. Choose from: ${checks[*]} ${benchmarks[*]}" >&2
  exit 2
done
chosen=" ${*:-${checks[*]} ${benchmarks[*]}} "

python=${PYTHON:-python3}
scratch=$(mktemp -d) && trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$PWD:$scratch/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
pytest=("$python" -m pytest --quiet --tb=short -rfEs -p no:cacheprovider)

run() {
  local name=$1 start=$SECONDS outcome=passed
  shift
  "$@" >"$results/$name.log" 2>&1 || { outcome=FAILED && touch "$scratch/failed"; }
  echo "$name $outcome in $((SECONDS - start)) s: $(tail -n 1 "$results/$name.log")" | tee -a "$results/summary.txt"
  [ $outcome = passed ]
}

# No step takes 8 minutes, not even one that hangs. An interrupted benchmark saves its figures.
step() {
  local name=$1
  shift
  if [[ $chosen == *" $name "* ]]; then run "$name" timeout --signal INT --kill-after 30 420 "$@"; fi
}

# Without torch's caching, every tensor is an allocation of its own and an overrun cannot land in another.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 step "$1" compute-sanitizer --error-exitcode 1 --print-limit 10 --tool "$@" \
    "${pytest[@]}" tests/ops/test_every_kernel.py
}

run card "$python" -c "import torch; print(torch.cuda.get_device_name(), torch.__version__)" || exit 1
# The build folder stays, so that a later call for other steps compiles nothing.
run build "$python" -m pip install --no-build-isolation --no-deps --no-index --target "$scratch/site" \
  --config-settings build-dir=build/gpu-check . || exit 1
step doctor "$python" -m dcasefast doctor &
OMP_NUM_THREADS=2 step tests "${pytest[@]}" --numprocesses 8 --dist loadfile tests &
sanitize memcheck --kernel-name kns=dcf &
sanitize racecheck --kernel-name kns=dcf &
sanitize initcheck &
wait
# A process for each file, so that one fault or hang costs no other's figures.
for name in "${benchmarks[@]}"; do
  step "$name" "${pytest[@]}" "benchmarks/test_gpu_$name.py" --benchmark-disable --save-results "$results"
done
run targets "$python" benchmarks/gpu_targets.py "$results"
[ ! -e "$scratch/failed" ]
