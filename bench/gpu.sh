#!/usr/bin/env bash
# Builds the extension, and runs the benchmarks and the CUDA tests, with no network.
#
#   bench/gpu.sh [OUTPUT_DIR [STEP...]]         on a Hopper GPU
#   bench/gpu.sh --toy [OUTPUT_DIR [STEP...]]   at toy sizes on the CPU, with the extension as installed
#
# The steps are forecasts, tests, operators and training. All run unless some are named. OUTPUT_DIR (default
# runs/gpu) gets three files: log.txt, report.md and results/GPU.json. Each figure is saved as it is measured.
# A step that fails or runs out of time does not stop the others, but makes the exit status 1. PYTHON names
# the interpreter.
set -uo pipefail

options=(--device=cuda)
tests=(-n 12 tests/gpu tests/kernels/test_decoder_kernels.py tests/decode tests/ops)
others=()
toy=false
patience=1
if [[ ${1:-} == --toy ]]; then
  shift
  toy=true
  patience=4 # A shared CI machine can be slow, and nobody is paying for a GPU.
  options=(--device=cpu --toy)
  tests=(tests/ops/test_stats.py) # The rest belong to `make test`.
  others=(bench/test_{forecast,features,jobs,moe}.py) # Also the CPU's suites, to see that they run.
fi

output=${1:-runs/gpu}
steps=("${@:2}")
((${#steps[@]})) || steps=(forecasts tests operators training)
for name in "${steps[@]}"; do
  if [[ ! $name =~ ^(forecasts|tests|operators|training)$ ]]; then
    echo "there is no step $name; choose from forecasts, tests, operators, training" >&2
    exit 2
  fi
done
mkdir -p -- "$output" && output=$(cd -- "$output" && pwd) || exit 1
cd "$(dirname "$0")/.." || exit 1
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
export HF_HUB_OFFLINE=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

$toy || "$python" - <<'END' || exit 1
import re, sys, tomllib
from importlib.metadata import distributions

with open("pyproject.toml", "rb") as file:
    needed = {re.match(r"[\w-]+", line)[0] for line in tomllib.load(file)["project"]["dependencies"]}
needed -= {"arch"}  # Only the demo and the CPU's peers use it.
needed |= {"psutil", "pybind11", "pytest", "pytest-xdist", "setuptools", "triton"}
if missing := needed - {own.name.lower().replace("_", "-") for own in distributions()}:
    sys.exit(f"packages are missing: pip install {' '.join(sorted(missing))}")

import torch

if not torch.cuda.is_available():
    sys.exit("torch sees no CUDA device; bench/gpu.sh --toy runs the same steps on the CPU")
END

# Each step gets its own seconds, and what earlier steps left over.
log=$output/log.txt
: >"$log"
failed=()
deadline=$SECONDS
step() {
  local name=$1 started=$SECONDS
  ((deadline += $2 * patience))
  shift 2
  echo "== $name" >>"$log"
  if timeout --kill-after=2 $((deadline > SECONDS ? deadline - SECONDS : 1)) "$@" >>"$log" 2>&1; then
    echo "$name: ok in $((SECONDS - started)) s"
  else
    echo "$name: FAILED with status $? after $((SECONDS - started)) s; the end of $log:"
    tail -n 20 "$log"
    failed+=("$name")
  fi
}

pytest=("$python" -u -m pytest -q -rsfE --tb=short --durations=5)
suite() { step "$name" "$1" "${pytest[@]}" "${@:2}" "${options[@]}" --results="$output/results"; }

$toy || step build 90 "$python" setup.py build_ext --inplace
for name in "${steps[@]}"; do
  case $name in
    forecasts) suite 240 bench/test_decoder.py::TestGreedy bench/test_qwen3.py ;;
    tests) step tests 180 env OMP_NUM_THREADS=1 "${pytest[@]}" -p no:benchmark "${tests[@]}" ;;
    operators) suite 180 bench/test_{operators,tokenizer}.py bench/test_decoder.py::TestSampling "${others[@]}" ;;
    training) suite 55 bench/test_training.py ;;
  esac
done
timeout 15 "$python" -m bench.report --print --results="$output/results" | tee "$output/report.md" || failed+=(report)

if ((${#failed[@]})); then
  echo "failed: ${failed[*]}" >&2
  exit 1
fi
