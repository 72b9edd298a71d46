#!/usr/bin/env bash
# Builds, tests, sanitizes and benchmarks on a card, with no network. Usage: gpu_check.sh RESULTS_FOLDER [STEP...]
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

step() {
  if [[ $chosen == *" $1 "* ]]; then run "$@"; fi
}

# Without torch's caching, every tensor is an allocation of its own and an overrun cannot land in another.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 300 compute-sanitizer --error-exitcode 1 --print-limit 10 --tool "$@" \
    "${pytest[@]}" tests/ops/test_every_kernel.py
}

run card "$python" -c "import torch; print(torch.cuda.get_device_name(), torch.__version__)" || exit 1
run build "$python" -m pip install --no-build-isolation --no-deps --no-index --target "$scratch/site" . || exit 1
step doctor "$python" -m dcasefast doctor &
OMP_NUM_THREADS=2 step tests "${pytest[@]}" --numprocesses 8 --dist loadfile tests &
step memcheck sanitize memcheck --kernel-name kns=dcf &
step racecheck sanitize racecheck --kernel-name kns=dcf &
step initcheck sanitize initcheck &
wait
# A process for each file, so that one fault or hang costs no other's figures. An interrupted one saves its own.
for name in "${benchmarks[@]}"; do
  step "$name" timeout --signal INT --kill-after 30 600 \
    "${pytest[@]}" "benchmarks/test_gpu_$name.py" --benchmark-disable --save-results "$results"
done
run targets "$python" benchmarks/gpu_targets.py "$results"
[ ! -e "$scratch/failed" ]
