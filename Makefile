PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo wheels test rigs jobs-and-vms namespaces many-cores shared-servers slurm kubernetes upgrade schedules fuzz lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rackbank needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: install
	@$(BIN)/rackbank demo

# All that a machine needs in order to install without a network, pip included. For machines unlike
# this one: make wheels FOR='--python-version 3.12 --platform manylinux2014_aarch64'
# To add packages: make wheels ALSO=s3fs
WHEELS ?= dist/wheels
EXTRAS = dask,data,sim
ARCH = $(patsubst manylinux2014_%,%,$(filter manylinux2014_%,$(FOR)))
# pip takes each platform literally, and the extras' wheels need a later glibc than manylinux2014's.
PLATFORMS = $(if $(ARCH),$(foreach glibc,24 26 27 28,--platform manylinux_2_$(glibc)_$(ARCH)))
wheels: install
	rm -f "$(WHEELS)"/*.whl
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir "$(WHEELS)" .
	$(BIN)/pip download --quiet --only-binary :all: --constraint constraints.txt $(FOR) $(PLATFORMS) \
		--dest "$(WHEELS)" "$$(echo "$(WHEELS)"/rackbank-*.whl)$(if $(EXTRAS),[$(EXTRAS)])" pip $(ALSO)

# A file's tests stay in one process, since some share a cluster.
test: install
	$(BIN)/pytest -m 'not (slow or namespaces or linux_guest)' --numprocesses 2 --dist loadfile

# As root, with iproute2, nftables, and what tests/guest/many_cores/run lists. In that rig's short
# case, plain weights would be 5 points off.
NAMESPACES := tests/failures/test_namespaces.py
JOBS_AND_VMS := tests/vms tests/failures/test_real_job_faults.py tests/scheduling/test_real_data_faults.py
ON_A_BUSY_HOST := --noise-windows=0 --tolerance=2.5 --tries=5
rigs: install
	$(BIN)/pytest -m 'slow or namespaces' --ignore tests/upgrade --ignore $(NAMESPACES) \
		$(addprefix --ignore ,$(JOBS_AND_VMS))
	tests/guest/run dev_cluster root_service jobs
	tests/guest/many_cores/run no-pressure one_sided --cpus 8 $(ON_A_BUSY_HOST)

# As root, with QEMU and mmdebstrap.
jobs-and-vms: install
	$(BIN)/pytest -m 'slow or linux_guest' $(JOBS_AND_VMS)

# As root, with iproute2 and nftables.
namespaces: install
	$(BIN)/pytest -m namespaces $(NAMESPACES)

# As root, on a quiet machine. To choose kernels and cases: make many-cores ARGS='v1 even max'
many-cores: install
	tests/guest/many_cores/run $(ARGS)

# As root, on a quiet machine, with what tests/guest/run lists.
shared-servers: install
	tests/guest/shared_servers/run

# The same.
slurm: install
	tests/guest/slurm/run

# As root, on a quiet machine, with what tests/guest/kubernetes/run lists.
kubernetes: install
	tests/guest/kubernetes/run

# As root, with QEMU and the git history.
upgrade: install
	$(BIN)/pytest tests/upgrade

schedules: install
	$(BIN)/python -m tests.failures.schedules 10000
	$(BIN)/python -m tests.failures.job_schedules 10000
	$(BIN)/python -m tests.failures.vm_schedules 10000

fuzz: install
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
