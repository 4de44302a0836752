PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt $(PIP_OPTIONS)
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard csrc/*)

.PHONY: demo serve test test-avx2 lint bench package clean

demo: .venv/installed
	$(BIN)/dualcast demo

serve: .venv/installed-serve
	$(BIN)/dualcast serve

# The tests' models are too small to gain from threads, so each of two workers takes one.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -p no:benchmark -n 2 --dist loadfile --no-loadscope-reorder

# The tests that lean on rounding, with every library held to AVX2. It needs an x86 processor.
test-avx2: .venv/installed-dev
	DUALCAST_ISA=avx2 ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 \
		$(BIN)/pytest -m processor tests/train

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror csrc/*

bench: .venv/installed-peers
	$(BIN)/pytest bench --results=bench/results
	$(BIN)/python -m bench.report

# Builds a wheel from the sdist, and uses it in a new environment that has no torch.
package: .venv/installed-dev
	PYTHON=$(abspath $(BIN))/python .ci/check-package

clean:
	rm -rf .venv build dist *.egg-info dualcast/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

# An editable install, which also compiles the extension.
.venv/installed: $(SOURCES) | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/installed-serve: $(SOURCES) | $(BIN)/python
	$(PIP) --editable '.[serve]'
	touch .venv/installed $@

.venv/installed-dev: $(SOURCES) | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch .venv/installed .venv/installed-serve $@

.venv/installed-peers: $(SOURCES) | $(BIN)/python
	$(PIP) --editable '.[dev,peers]'
	touch .venv/installed .venv/installed-serve .venv/installed-dev $@
