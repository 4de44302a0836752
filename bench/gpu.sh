#!/usr/bin/env bash
# Builds the extension, runs the CUDA tests and every benchmark suite, in under 10 minutes and with no network.
#
#   bench/gpu.sh [OUTPUT_DIR]         on a Hopper GPU
#   bench/gpu.sh --toy [OUTPUT_DIR]   the same steps at toy sizes on the CPU, with the extension as installed
#
# OUTPUT_DIR (default runs/gpu) gets a log per step, results/*.json and report.md. A step that fails or runs
# out of time does not stop the others, but makes the exit status 1. PYTHON names the interpreter.
set -uo pipefail

options=(--device=cuda)
tests=(tests/ops tests/kernels tests/decode)
toy=false
patience=1
if [[ ${1:-} == --toy ]]; then
  shift
  toy=true
  patience=4 # A shared CI machine can be slow, and nobody is paying for a GPU.
  options=(--device=cpu --toy)
  tests=(tests/ops/test_stats.py) # The rest belong to `make test`.
fi

output=${1:-runs/gpu}
mkdir -p -- "$output" && output=$(cd -- "$output" && pwd) || exit 1
cd "$(dirname "$0")/.." || exit 1
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
export HF_HUB_OFFLINE=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

if ! $toy && ! "$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then
  echo "torch sees no CUDA device; bench/gpu.sh --toy runs the same steps on the CPU" >&2
  exit 1
fi

# Each step has until a fixed second of the run, so one that ends early leaves its time to the next.
failed=()
step() {
  local name=$1 deadline=$(($2 * patience)) started=$SECONDS
  shift 2
  if timeout --kill-after=3 $((deadline > SECONDS ? deadline - SECONDS : 1)) "$@" >"$output/$name.log" 2>&1; then
    echo "$name: ok in $((SECONDS - started)) s"
  else
    echo "$name: FAILED with status $? after $((SECONDS - started)) s; the end of $output/$name.log:"
    tail -n 20 "$output/$name.log"
    failed+=("$name")
  fi
}

suite() {
  local name=$1 deadline=$2
  shift 2
  step "$name" "$deadline" "$python" -m pytest -q -rs "$@" "${options[@]}" --results="$output/results"
}

$toy || step build 90 "$python" setup.py build_ext --inplace
step tests 215 "$python" -m pytest -q "${tests[@]}"
suite operators 280 bench/test_quantiser.py bench/test_head.py
suite tokenizer 330 bench/test_tokenizer.py
suite decoder 420 bench/test_decoder.py
suite forecast 460 bench/test_forecast.py
suite slow 570 bench/test_slow.py bench/test_training.py
step report 580 "$python" -m bench.report --print --results="$output/results"
mv "$output/report.log" "$output/report.md"
cat "$output/report.md"

if ((${#failed[@]})); then
  echo "failed: ${failed[*]}" >&2
  exit 1
fi
