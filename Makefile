# Each target does its own set-up, and needs only Python 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin

# The extra that suits the NVIDIA driver and its cards, if there are any. `make CUDA=cuda12` chooses one.
# The cards are asked only when something is installed.
CUDA = $(shell $(PYTHON) -I src/headrace/devices/cuda/cards.py 2>/dev/null)
COMMA := ,
# `make CONSTRAINTS=` takes the newest versions in place of those that the tests passed on.
CONSTRAINTS = constraints.txt
PROJECT = $(addprefix -c ,$(CONSTRAINTS)) -e '.[molecular,geo,dev$(addprefix $(COMMA),$(CUDA))]'
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

.PHONY: setup demo test test-slow test-all lint api clean

setup: .venv/ready

.venv/ready: pyproject.toml $(CONSTRAINTS)
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or \
		sys.exit('headrace needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12 $(MAKECMDGOALS)')"
	$(PYTHON) -m venv .venv
	@# uv is several times faster, but does not read pip's configuration, so pip stands behind it.
	($(BIN)/pip install -q uv && $(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode $(PROJECT)) \
		|| $(BIN)/pip install -q $(PROJECT)
	@# The dev extra brings CUDA 13's compiler, which CuPy would take in place of CUDA 12's.
	$(if $(filter cuda12,$(CUDA)),$(BIN)/pip uninstall -q -y nvidia-cuda-nvrtc)
	$(BIN)/python -c "from headrace.sources.compiling import compile_loops; compile_loops()"
	touch $@

demo: setup
	$(BIN)/headrace demo

test: setup
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

test-all: setup
	$(PYTEST) $(ARGS)

# mypy and import-linter need flows/ and tasks/ inside the package, as they are once installed.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint/headrace && mkdir -p build/lint
	cp -Rp src/headrace build/lint/ && cp -Rp flows tasks build/lint/headrace/
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p headrace
	cd build/lint && PYTHONPATH=. ../../$(BIN)/lint-imports --no-cache --config ../../pyproject.toml

api: setup
	PYTHONPATH=tests $(BIN)/python -m support.api_reference

clean:
	rm -rf .venv build dist headrace-demo
