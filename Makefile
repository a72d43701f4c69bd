# Each target sets up what it needs: a virtual environment, the dependencies and the build.
#   make test TORCH=2.11.0    that release of torch and not pip's choice, in an environment of its own
#   make test PY=python       the environment that you are in, with nothing installed into it
TORCH ?=
PYTHON ?= python3
# Only `wheel` and `check-install` take several releases. The first is that of the environment.
RELEASE = $(firstword $(TORCH))
VENV ?= .venv$(if $(RELEASE),-$(RELEASE))
ARGS ?=

ifeq ($(origin PY),command line)
needs =
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PY = $(VENV)/bin/python
needs = $(addprefix $(VENV)/.has-,$(1))
endif

# The published torchvision does not import beside the CPU wheel of 2.13.
VISION = $(if $(filter 2.13.%,$(TORCH)),,vision)
CPP = $(shell find batchrules -name '*.cpp' -o -name '*.h' -o -name '*.hpp')
CLANG_FORMAT = $(PY) -c 'import clang_format; clang_format.clang_format()'

.PHONY: demo test lint format bench figures wheel asan operators check-operators check-install check-gpu differential clean
.NOTPARALLEL:

demo: $(call needs,demo)
	$(PY) examples/demo.py $(ARGS)

test: $(call needs,test $(VISION))
	$(PY) -m batchrules build
	$(PY) -m pytest $(ARGS)

lint: $(call needs,test lint)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	@$(CLANG_FORMAT) --dry-run --Werror $(CPP)
	$(PY) -m mypy

format: $(call needs,lint)
	$(PY) -m ruff check --fix-only .
	$(PY) -m ruff format .
	@$(CLANG_FORMAT) -i $(CPP)

bench: $(call needs,examples $(VISION))
	$(PY) -m benchmarks $(ARGS)

figures: $(call needs,demo)
	$(PY) -m benchmarks.publish

# Python is not built with the sanitizer, so its runtime is preloaded, and with it the C++ runtime
# whose exceptions it intercepts. Python itself leaks at exit.
asan: export BATCHRULES_SANITIZE = 1
asan: export ASAN_OPTIONS = detect_leaks=0
asan: $(call needs,test)
	$(PY) -c 'import os; os.environ["BATCHRULES_DISABLE"] = "1"; import batchrules._loader.cache as c; c.binary()'
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(PY) -m pytest --capture=sys tests/kernels $(ARGS)

operators: $(call needs,demo)
	$(PY) scripts/operator_table.py

check-operators: $(call needs,demo)
	$(PY) scripts/operator_table.py --check

# In the environment that it finds, since a machine with a GPU may have no network.
check-gpu:
	$(if $(filter command line,$(origin PY)),$(PY),$(PYTHON)) scripts/check_gpu.py $(ARGS)

differential: $(call needs,test)
	PYTHONPATH=tests:$$PYTHONPATH $(PY) -m differential $(ARGS)

wheel: $(call needs,wheel)
	BATCHRULES_DISABLE=1 $(PY) -m scripts.build_wheel $(TORCH)

check-install: CHECKED = $(or $(TORCH),$(shell sed 's/torch==//' requirements-oldest.txt requirements-newest.txt))
check-install: $(call needs,wheel)
	BATCHRULES_DISABLE=1 $(PY) -m scripts.build_wheel $(CHECKED)
	$(PYTHON) scripts/check_install.py --torch $(CHECKED) $(ARGS)

clean:
	rm -rf build dist *.egg-info .venv .venv-* .cache .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet $(if $(RELEASE),'torch==$(RELEASE)') --editable '.[$*]'
	touch $@
