PYTHON ?= python3
BIN := .venv/bin
# A worker for each core, on one thread each, is quicker than one worker on all the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal

.PHONY: setup demo test test-all test-gpu lint

setup: .venv/.ready

# mmengine asks for OpenCV's default wheel, which needs libGL. The headless one runs anywhere.
# OpenVINO's dependencies would include its telemetry.
.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[mm,projects,test,lint]'
	$(BIN)/pip install --no-deps openvino
	$(BIN)/pip uninstall --yes opencv-python
	$(BIN)/pip install --force-reinstall --no-deps opencv-python-headless
	touch $@

demo: setup
	$(BIN)/rdnet-mm demo

test: setup
	$(PYTEST) -m 'not slow and not hub'

test-all: setup
	$(PYTEST)

# The tests marked `gpu`, on a pretend GPU that computes on the CPU.
test-gpu: setup
	$(BIN)/python -m tests.pretend_gpu pytest -m gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
