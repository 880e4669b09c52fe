PYTHON ?= python3
BIN := .venv/bin
# The tests of the mini cluster mostly wait, so they take one process and all others a second.
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadgroup
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

.PHONY: gpu-check gpu-wheels install gromacs pytorch dask-cuda demo test test-full test-slow test-oldest lint docs bench

install: .venv/installed

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[apps,cuda,nvidia,dev]'
	touch $@

# These lie in the checkout, which the mini cluster's nodes mount. GROMACS is for the tests of workflows/md.yaml, and
# PyTorch for those of workflows/train.yaml and for benchmarks/training.py.
gromacs: .gromacs/installed
pytorch: .pytorch/installed

.gromacs/installed: PACKAGES := 'gromacs=*=nompi_h*'
.pytorch/installed: PACKAGES := python=3.12 pytorch-cpu lightning zarr py-spy
.gromacs/installed .pytorch/installed:
ifeq ($(CONDA),)
	@echo "$(@D) needs micromamba, mamba or conda to install it; its tests will be skipped" >&2
else
	rm -rf $(@D)
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge $(PACKAGES)
	touch $@
endif

# dask-cuda and distributed-ucxx pin their own Dask. Their tests need no GPU. The Python is conda's, since that of a
# virtual environment would be missing on the mini cluster's nodes.
dask-cuda: .dask-cuda/installed

.dask-cuda/installed: setup.cfg
ifeq ($(CONDA),)
	@echo "$(@D) needs micromamba, mamba or conda to install it; its tests will be skipped" >&2
else
	rm -rf $(@D)
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge python=3.12 pip
	$(@D)/bin/python -m pip install --quiet --editable '.[nvidia]' dask-cuda distributed-ucxx-cu12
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

EACH_RELEASE := cluster and (each_release or not slow)

# It takes hours, so a part that fails does not stop the others. They share the one mini cluster.
test-full: install gromacs pytorch dask-cuda .cpython-tests
	$(MAKE) --keep-going --jobs=1 test-slow test-oldest test-slurm-22.05 test-slurm-26.05

test-slow: install gromacs pytorch dask-cuda .cpython-tests
	$(PYTEST) -m ''

test-slurm-%: install
	HPCKIT_SLURM=$* $(BIN)/python -m pytest -m '$(EACH_RELEASE)'

# The oldest releases that setup.cfg allows, and the newest test tools that go with them. They need Python 3.11.
# The oldest xarray cannot write the strings of pandas 3.
OLDEST := .venv/oldest
OLDEST_TESTS := tests/store tests/unit tests/workflows/test_local.py tests/workflows/test_clusters.py \
  --ignore tests/unit/test_cuda.py -k 'not install_outside_the_checkout'

$(OLDEST)/installed: setup.cfg | install
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python 3.11 $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) --resolution lowest-direct \
	  --editable '.[apps,formats,sftp,s3,hydra,notebook,nvidia]' 'pandas>=2.2'
	$(BIN)/uv pip freeze --quiet --python $(OLDEST) --exclude-editable > $(OLDEST)/pins.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/pins.txt --editable '.[test]' \
	  pytest-xdist rioxarray
	touch $@

# Then the oldest zarr opens the stores that the tests write with the newest libraries.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest -n 2 -m 'not cluster' -W default $(OLDEST_TESTS)
	mkdir -p build
	$(PYTEST) -m 'not cluster' --basetemp build/stores $(OLDEST_TESTS)
	$(OLDEST)/bin/python -m tests.open_stores build/stores

# With wheels in .wheels it needs no network, and adds them to the packages that $(PYTHON) has.
ifeq ($(wildcard .wheels/*.whl),)
gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)
else
gpu-check:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/gpu-check .wheels/*.whl
	PYTHONPATH="$(CURDIR)/build/gpu-check" $(PYTHON) benchmarks/gpu_check.py $(ARGS)
endif

gpu-wheels:
	$(PYTHON) benchmarks/gpu_wheels.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A warning, such as one of a broken link or of a page that the index lacks, is an error.
docs: install
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --keep-going docs build/docs
	@echo build/docs/index.html

bench: install pytorch
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/staging.py
	$(BIN)/python benchmarks/kernels.py
	$(BIN)/python benchmarks/placement.py $(CAPTURES)
