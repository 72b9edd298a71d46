#!/usr/bin/env bash
# Builds with other compilers and for another processor, and checks what can run here. Usage: portability.sh [STEP...]
# docs/internals/development.md says what each step needs.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 1
root=$PWD
steps=(clang no_openmp neon old_nvcc pypi_nvcc)
for name in "$@"; do
  [[ " ${steps[*]} " == *" $name "* ]] && continue
  echo "There is no step '$name'. Choose from: ${steps[*]}" >&2
  exit 2
done
[ $# -gt 0 ] && steps=("$@")

python=$("${PYTHON:-python3}" -c "import sys; print(sys.executable)") || exit 1
export CMAKE_BUILD_PARALLEL_LEVEL=${JOBS:-$(nproc)}
# The baseline module is always built: it picks the instruction set and counts the threads.
instruction_sets=$(printf '%s\n' baseline ${ISAS:-} | sort -u)

configure() {
  cmake -S . -B "$folder" -G Ninja -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$python" \
    -Dpybind11_DIR="$("$python" -m pybind11 --cmakedir)" -DDCASEFAST_QUICK_BINDINGS=ON "$@"
}

# Leaves the package, with only these modules, in $folder/site.
build() {
  cmake --build "$folder" --target "$@" -- -k 0
  rm -rf "$folder/site" && mkdir "$folder/site"
  tar -c --exclude '*.so' --exclude __pycache__ dcasefast | tar -x -C "$folder/site"
  for module in "$@"; do cp "$folder/$module".*.so "$folder/site/dcasefast"; done
}

# Without -S, the import hook of an editable install would put its own modules before these.
built_python() {
  local libraries
  libraries=$("$python" -I -c "import sys; print(*sys.path, sep=':')")
  (cd "$folder/site" && PYTHONPATH=$PWD:$libraries "$python" -S "$@")
}

check_cpu_kernels() {
  build $(printf '_cpu_%s ' $instruction_sets)
  for set in $instruction_sets; do
    DCASEFAST_ISA=$set built_python -m dcasefast doctor
    DCASEFAST_ISA=$set built_python "$root/tools/check_with_numpy.py"
  done
}

# Without a GPU, all that can be shown is that the module loads and answers.
check_cuda_module() {
  ls "$folder"/site/dcasefast/_cuda.*.so  # or an installed copy would answer
  built_python -c "from dcasefast import _native; print('GPU 0:', _native.load('cuda').device_problem(0) or 'ok')"
}

step_clang() {
  configure -DCMAKE_CXX_COMPILER="${CLANG:-clang++}" -DDCASEFAST_CUDA=OFF
  check_cpu_kernels
}

step_no_openmp() {
  configure -DDCASEFAST_OPENMP=OFF -DDCASEFAST_CUDA=OFF
  check_cpu_kernels
  (
    unset OMP_NUM_THREADS
    DCASEFAST_ISA=baseline built_python -c "
import os, dcasefast
from dcasefast.cli.doctor import describe_cpu
assert 'without OpenMP' in describe_cpu()
assert dcasefast.get_num_threads() == len(os.sched_getaffinity(0))
dcasefast.set_num_threads(3)
assert dcasefast.get_num_threads() == 3
print('File workers get every core.')"
  )
}

step_neon() {
  local arm=${ARM_PYTHON:-$root/build/arm-python}
  [ -d "$arm" ] || micromamba create -y -q -p "$arm" --platform linux-aarch64 -c conda-forge python=3.11 --no-pyc
  [ -d "$arm/wheels" ] || "$python" -m pip install --quiet --no-compile --target "$arm/wheels" --only-binary :all: \
    --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 numpy soxr
  printf '#!/bin/sh\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu "%s" "$@"\n' "$arm/bin/python3.11" >"$arm/run"
  chmod +x "$arm/run"
  configure -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
    -DCMAKE_CROSSCOMPILING_EMULATOR=env -DCMAKE_POLICY_DEFAULT_CMP0190=NEW -DPython_EXECUTABLE="$arm/run" \
    -DDCASEFAST_CUDA=OFF
  build _cpu_baseline
  PYTHONPATH=$root/$folder/site:$arm/wheels "$arm/run" tools/check_with_numpy.py
}

step_old_nvcc() {
  local toolkit=${OLD_CUDA:-$root/build/cuda-12.0}
  [ -d "$toolkit" ] || micromamba create -y -q -p "$toolkit" -c conda-forge \
    cuda-version=12.0 cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static
  configure -DCMAKE_CUDA_COMPILER="$toolkit/bin/nvcc"
  build _cuda
  check_cuda_module
}

# The install of a user who has a new driver and no toolkit. It takes the newest nvcc that we allow.
step_pypi_nvcc() {
  local links=$root/$folder/path
  rm -rf "$folder/site" "$folder/CMakeCache.txt" "$links" && mkdir -p "$links"
  # Every program on PATH but nvcc, each name once.
  (IFS=:; find -L $PATH -maxdepth 1 -type f -executable ! -name nvcc 2>/dev/null || true) |
    awk -F/ '!seen[$NF]++' | xargs -d '\n' ln -s -t "$links"
  env -u CUDACXX -u CUDA_HOME -u CUDA_PATH PATH="$links" DCASEFAST_DRIVER_CUDA=99.0 "$python" -m pip install \
    --verbose --no-deps --no-compile --target "$folder/site" --config-settings build-dir="$folder" .
  grep '^CMAKE_CUDA_COMPILER:.*/nvidia/cu[0-9]*/bin/nvcc$' "$folder/CMakeCache.txt"
  check_cuda_module
  built_python -m dcasefast doctor
}

status=0
for name in "${steps[@]}"; do
  folder=build/portability-$name start=$SECONDS outcome=passed
  mkdir -p "$folder"
  # Not part of a condition, where bash would ignore -e.
  (set -e; "step_$name") >"$folder/log.txt" 2>&1
  [ $? = 0 ] || { outcome=FAILED status=1; }
  echo "$name $outcome in $((SECONDS - start)) s: $folder/log.txt"
done
exit $status
