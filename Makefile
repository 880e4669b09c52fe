PYTHON ?= python3
BIN := .venv/bin
# The tests of the mini cluster mostly wait, so they take one process and all others a second.
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

.PHONY: install gromacs pytorch demo test test-full lint bench

install: .venv/installed

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[apps,cuda,nvidia,dev]'
	touch $@

# For the tests of workflows/md.yaml. It lies in the checkout, which the mini cluster's nodes mount.
gromacs: .gromacs/installed

.gromacs/installed:
ifeq ($(CONDA),)
	@echo "GROMACS needs micromamba, mamba or conda to install it; its tests will be skipped" >&2
else
	rm -rf .gromacs
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/.gromacs" --override-channels --channel conda-forge 'gromacs=*=nompi_h*'
	touch $@
endif

# For the tests of workflows/train.yaml, and for benchmarks/training.py.
pytorch: .pytorch/installed

.pytorch/installed:
ifeq ($(CONDA),)
	@echo "PyTorch needs micromamba, mamba or conda to install it; its tests will be skipped" >&2
else
	rm -rf .pytorch
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/.pytorch" --override-channels --channel conda-forge \
	  python=3.12 pytorch-cpu lightning zarr py-spy
	touch $@
endif

# CPython's tests of executors, for a Python that was built without them. Debian has them as a package.
.cpython-tests: | install
	$(BIN)/python -c 'import test.test_concurrent_futures' 2>/dev/null && mkdir $@ || { \
	  version=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())') && folder=$$(mktemp -d) && \
	  (cd $$folder && apt-get -qq download libpython$$version-testsuite) && dpkg -x $$folder/*.deb $$folder && \
	  mv $$folder/usr/lib/python$$version/test $@ && rm -r $$folder; } || echo "CPython's executor tests will be skipped" >&2

demo: install
	@$(BIN)/hpckit submit workflows/wave.yaml --local --wait --label demo >&2
	@$(BIN)/python -c 'import hpckit; print(hpckit.open_run("wave.demo").outputs("render")[0]["movie"])'

# The tests start the mini cluster themselves, and say so if they cannot.
test: install .cpython-tests
	$(PYTEST)

test-full: install gromacs pytorch .cpython-tests
	$(PYTEST) -m ''
	HPCKIT_SLURM=22.05 $(BIN)/python -m pytest -m cluster
	HPCKIT_SLURM=26.05 $(BIN)/python -m pytest -m cluster

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install pytorch
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/staging.py
	$(BIN)/python benchmarks/kernels.py
	$(BIN)/python benchmarks/placement.py $(CAPTURES)
