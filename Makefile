PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-long test-floors lint bench docs gpu-test gpu-record record-instructions record-sweeps record-launches

demo: $(VENV)/has-base
	$(BIN)/emu demo

test: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m 'not long'

test-long: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m long

# These use every dependency. Casts are not held to ml_dtypes here, since before 0.7 it rounds a float64 twice.
CORE_TESTS = tests/cli tests/dtypes tests/kernels tests/testing tests/host/test_files.py tests/isa/test_targets.py \
	tests/suite/test_suite_encodings.py tests/suite/test_suite_reports.py tests/test_stored_formats.py \
	-k 'not every_midpoint_as_ml_dtypes' --ignore tests/testing/test_tiling_faults.py
FLOORS = $(VENV)/floors

test-floors: $(FLOORS)/has-floors
	EMU_FORBID_SKIPS=0 $(FLOORS)/bin/pytest -q -rfE -n auto --maxprocesses 8 $(CORE_TESTS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.speed

docs: $(VENV)/has-base
	$(BIN)/python -m scripts.reference_pages
	$(BIN)/python -m scripts.transcripts

gpu-test: export EMU_RECORDINGS = build/recordings
gpu-test: $(VENV)/has-test $(VENV)/has-triton
	$(BIN)/pytest -q -n 8 tests/triton/test_gpu.py

# For Hopper only. It needs nvcc and CuPy. With `-j 8 -k`, its parts run side by side, and a failure stops no other.
KERNEL_GROUPS = triton cuda choices scalars more-forms fragments matrix-forms random-programs \
	collisions corners more-products copy-engine
LIBRARY_GROUPS = products operators transformer flash
RECORDERS = record-instructions record-sweeps record-launches \
	$(KERNEL_GROUPS:%=record-kernels-%) $(LIBRARY_GROUPS:%=record-libraries-%)

gpu-record: export EMU_RECORDINGS = build/recordings
gpu-record: gpu-test $(RECORDERS)
	$(BIN)/pytest -q -n 8 tests/isa/test_h100_recordings.py

record-instructions: $(VENV)/has-test $(VENV)/has-triton
	$(BIN)/python -m scripts.nvidia.record build/recordings

record-launches: $(VENV)/has-triton
	rm -rf build/recordings/triton
	$(BIN)/python -m scripts.nvidia.triton_cases build/recordings/triton
	$(BIN)/emu replay build/recordings/triton

record-sweeps: $(VENV)/has-triton
	$(BIN)/python -m scripts.nvidia.sweeps build/recordings

record-kernels-%: $(VENV)/has-triton
	$(BIN)/python -m scripts.nvidia.plans $* build/plans/$*.npz
	$(BIN)/python -m scripts.nvidia.run build/plans/$*.npz build/recordings/kernels/$*.npz
	$(BIN)/python -m scripts.nvidia.compare build/recordings/kernels/$*.npz

record-libraries-%: $(VENV)/has-triton
	$(BIN)/python -m scripts.nvidia.libraries $* build/recordings/libraries/$*.npz

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(FLOORS)/has-floors: pyproject.toml
	$(PYTHON) -m venv --clear $(FLOORS)
	$(PYTHON) -m scripts.floors > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install -q -e . -r $(FLOORS)/floors.txt pytest pytest-xdist gfloat mpmath
	touch $@

$(VENV)/has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
