# BUILD.md describes these targets.
PYTHON ?= python3
VENV ?= .venv
VENDOR ?= build/vendor
PYTEST_FLAGS ?=
FUZZ_FLAGS ?= --seconds 600
TIERS ?= not gpu$(if $(STABLEHLO_TESTDATA),, and not suite)

RUN := $(VENV)/bin/python
SOURCES := pyproject.toml setup.py $(wildcard pjrtctx/_drivers/native/*.[ch] pjrtctx/_kernels/*.[ch])
# What a machine that has jax and a GPU plugin still lacks.
CARRIED := cffi flatbuffers hypothesis platformdirs pytest pytest-timeout rich safetensors \
	setuptools
OFFLINE := PYTHONPATH=$(CURDIR):$(CURDIR)/build/carried $(PYTHON)

.PHONY: run test test-all test-gpu fuzz sanitize lint bench

run: $(VENV)/.installed
	$(RUN) examples/spiral/export.py build/spiral
	$(RUN) examples/spiral/run.py build/spiral

test: $(VENV)/.installed-test
	$(RUN) -m pytest -n auto --dist worksteal $(PYTEST_FLAGS)

test-all: $(VENV)/.installed-dev $(VENDOR)/.installed
	WHOLE=1 VENDOR=$(VENDOR) $(RUN) -m pytest -n auto --dist worksteal -m "$(TIERS)" $(PYTEST_FLAGS)

test-gpu: wheelhouse
	for wheel in wheelhouse/*.whl; do $(PYTHON) -m zipfile -e $$wheel build/carried; done
	$(OFFLINE) setup.py --quiet build_ext --inplace
	WHOLE=1 $(OFFLINE) -m pytest -m gpu $(PYTEST_FLAGS)
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(OFFLINE) benchmarks/calls.py
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(OFFLINE) benchmarks/callbacks.py

fuzz: $(VENV)/.installed-test
	PYTHONPATH=tests $(RUN) -m fuzz $(FUZZ_FLAGS)

sanitize: sanitize-address sanitize-thread

sanitize-%: $(VENV)/.installed-test
	tests/sanitize $* $(abspath $(RUN)) $(PYTEST_FLAGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.installed-dev
	for name in calls callbacks sharded start weights models; do $(RUN) benchmarks/$$name.py || exit; done

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(SOURCES) | $(RUN)
	$(RUN) -m pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/.installed $(VENV)/.installed-test

# Apart from the environment, where jax would load them.
$(VENDOR)/.installed: plugins/requirements-gpu.txt | $(RUN)
	$(RUN) -m pip install --quiet --no-deps --upgrade --target $(VENDOR)/gpu --requirement $<
	$(RUN) -m pip install --quiet --no-deps --upgrade --target $(VENDOR)/tpu libtpu
	touch $@

wheelhouse:
	$(PYTHON) -m pip download --quiet --only-binary :all: --dest $@.partial $(CARRIED)
	mv $@.partial $@
