# BUILD.md describes these targets.
PYTHON ?= python3
VENV ?= .venv
VENDOR ?= build/vendor
FRAMEWORKS_PYTHON ?= python3.11
FRAMEWORKS_VENV ?= .venv-frameworks
LIBRARIES_VENV ?= .venv-libraries
PYTEST_FLAGS ?=
FUZZ_FLAGS ?= --seconds 300
TIERS ?= (download or vendor or emulated$(if $(STABLEHLO_TESTDATA), or suite)) and not frameworks
EXTRA ?= dev
BENCHMARKS ?= jobs models operators scaling simulation passes serving workers decoding tokens start calls weights callbacks sharded

RUN := $(VENV)/bin/python
PYTEST := $(RUN) -m pytest -n auto --dist worksteal
SOURCES := pyproject.toml setup.py $(wildcard pjrtctx/_drivers/native/*.[ch] pjrtctx/_kernels/*.[ch])
# What a machine for PyTorch and JAX lacks, and the oracles, whose old releases have faults.
CARRIED := cffi platformdirs pycparser google-re2 mmh3 ml_dtypes onnx onnxruntime
OFFLINE := PYTHONPATH=$(CURDIR):$(CURDIR)/build/carried

.PHONY: run test test-tiers test-frameworks test-libraries test-all test-tpu test-gpu fuzz sanitize lint bench

run: $(VENV)/.installed
	$(RUN) examples/spiral/export.py build/spiral
	$(RUN) examples/spiral/run.py build/spiral

test: $(VENV)/.installed-test
	$(PYTEST) $(PYTEST_FLAGS)

test-tiers: $(VENV)/.installed-$(EXTRA) $(VENDOR)/gpu/.installed
	VENDOR=$(VENDOR) $(PYTEST) -m "($(TIERS)) and not (gpu or libtpu)" $(PYTEST_FLAGS)

# Python 3.11 also gets an older CUDA plugin, so the models are compiled with that one too.
test-frameworks: $(VENV)/.installed
	OTHER_PYTHON=$(abspath $(RUN)) $(MAKE) test-tiers PYTHON=$(FRAMEWORKS_PYTHON) \
		VENV=$(FRAMEWORKS_VENV) VENDOR=$(VENDOR)-frameworks EXTRA=frameworks \
		TIERS="frameworks or both_plugins"

# RapidOCR asks for an OpenCV that needs a desktop's libraries, and only whole runs install PyTorch.
test-libraries:
	$(MAKE) $(LIBRARIES_VENV)/.installed-libraries PYTHON=$(FRAMEWORKS_PYTHON) VENV=$(LIBRARIES_VENV)
	$(LIBRARIES_VENV)/bin/pip install --quiet --no-deps --force-reinstall opencv-python-headless
	$(if $(WHOLE),$(LIBRARIES_VENV)/bin/pip install --quiet torch==2.13.0 optimum-onnx onnxscript accelerate)
	$(LIBRARIES_VENV)/bin/python -m pytest -n auto -m "classical or libraries" $(PYTEST_FLAGS) \
		tests/libraries tests/onnx_format/test_classical.py tests/onnx_format/test_untidy_data.py

test-all:
	WHOLE=1 $(MAKE) test test-tiers test-frameworks test-libraries

test-tpu: $(VENV)/.installed-dev $(VENDOR)/tpu/.installed
	VENDOR=$(VENDOR) $(PYTEST) -m libtpu $(PYTEST_FLAGS)

test-gpu: wheelhouse
	for wheel in wheelhouse/*.whl; do $(PYTHON) -m zipfile -e $$wheel build/carried; done
	$(OFFLINE) $(PYTHON) setup.py --quiet build_ext --inplace
	$(OFFLINE) $(PYTHON) tests/accelerator_report.py build/gpu-report.txt

fuzz: $(VENV)/.installed-test
	PYTHONPATH=tests $(RUN) -m fuzz $(FUZZ_FLAGS)
	PYTHONPATH=tests $(RUN) -m fuzz_onnx $(FUZZ_FLAGS)

sanitize: sanitize-address sanitize-thread

sanitize-%: $(VENV)/.installed-test
	tests/sanitize $* $(abspath $(RUN)) $(PYTEST_FLAGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# OpenVINO comes without its dependencies, because one of them sends usage statistics.
bench: $(VENV)/.installed-dev
	$(RUN) -m pip install --quiet --no-deps openvino
	$(RUN) -m pip install --quiet gguf
	for name in $(BENCHMARKS); do $(RUN) benchmarks/$$name.py || exit; done

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(RUN)
	$(RUN) -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(SOURCES) | $(RUN)
	$(RUN) -m pip install --quiet --editable '.[$*]'
	touch $@ $(VENV)/.installed $(VENV)/.installed-test

# The vendors' plugins stay outside the environment, where jax would load them.
$(VENDOR)/%/.installed: plugins/requirements-%.txt | $(RUN)
	$(RUN) -m pip install --quiet --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

wheelhouse:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest $@ $(CARRIED)
