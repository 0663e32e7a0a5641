PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-slow lint command-reference lowest wheel-check table4-ci table4-london demo-models head-pose warp3d-net appearance-model benchmarks gpu gpu-train gpu-install gpu-wheels

demo: $(INSTALLED)
	$(BIN)/m2fpa-bench demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile

# KILLS=20 kills each command twenty times instead of three.
test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

command-reference: $(INSTALLED)
	$(BIN)/python -m m2fpa_bench.cli.reference >docs/commands.md

table4-ci: $(INSTALLED)
	rm -rf build/table4-ci
	$(BIN)/m2fpa-bench reproduce table4 --scale ci --out build/table4-ci

demo-models: $(INSTALLED)
	$(BIN)/m2fpa-bench rebuild-demo build/demo-models
	cp build/demo-models/demo-*.pt baselines/demo/

# The next four need copies of the datasets, and `m2fpa-bench weights fetch yunet sface`.
LONDON ?= $(M2FPA_BENCH_TEST_DATA)/data/london
POINTING04 ?= $(M2FPA_BENCH_TEST_DATA)/data/pointing04
SFACE ?= sface
REBUILD = $(BIN)/m2fpa-bench rebuild $@ --london "$(LONDON)" --pointing04 "$(POINTING04)"

head-pose: $(INSTALLED)
	$(REBUILD) --out build/real-faces
	cp build/real-faces/head-pose.onnx baselines/head_pose/

warp3d-net: $(INSTALLED)
	$(REBUILD) --out build/real-faces --identity "$(SFACE)"
	cp build/real-faces/warp3d-net.pt baselines/warp3d/

appearance-model: $(INSTALLED)
	$(BIN)/python -m m2fpa_bench.baselines.appearance.recipe "$(LONDON)" "$(POINTING04)" m2fpa_bench/prepare/video/appearance.onnx

table4-london: $(INSTALLED)
	$(BIN)/m2fpa-bench prepare "$(LONDON)" --size 64 --parser landmarks --out build/london
	$(BIN)/m2fpa-bench reproduce table4 build/london --scale london --recognizer "$(SFACE)" --out build/table4-london

benchmarks: $(INSTALLED)
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.features

# What a GPU machine without a network may lack. Set GPU_PYTHON to its version.
GPU_PYTHON ?= 3.12
gpu-wheels: $(INSTALLED)
	$(BIN)/pip install --quiet --only-binary :all: --python-version $(GPU_PYTHON) --upgrade --target build/gpu-wheels \
		pydantic platformdirs threadpoolctl
	$(BIN)/pip install --quiet --only-binary :all: --python-version $(GPU_PYTHON) --upgrade --target build/gpu-wheels \
		--no-deps --no-compile matplotlib contourpy cycler fonttools kiwisolver pyparsing
	rm -rf build/gpu-wheels/matplotlib/tests
	find build/gpu-wheels/fontTools \( -name '*.c' -o -name '*.so' \) -delete

# With the machine's own Python and torch, and no network.
gpu gpu-train gpu-install: PYTHON = python3
GPU_RUN = PYTHONPATH=build/gpu:build/gpu-wheels:. $(PYTHON) -P -m
gpu-install:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --ignore-requires-python \
		--upgrade --target build/gpu .

gpu: gpu-install
	$(GPU_RUN) benchmarks.gpu $(OPTIONS)

# MINUTES is each GAN's time. OPTIONS=--help lists the other options.
MINUTES ?= 2
gpu-train: gpu-install
	$(GPU_RUN) benchmarks.gpu_train --minutes $(MINUTES) $(OPTIONS)

lowest: $(INSTALLED)
	$(BIN)/python -m venv --clear build/lowest
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml >build/lowest/constraints.txt
	build/lowest/bin/pip install --quiet --constraint build/lowest/constraints.txt --editable '.[dev]'
	build/lowest/bin/pytest -n 2 --dist loadfile

wheel-check: $(INSTALLED)
	bash .ci/check-wheel

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
