# `make demo` and `make bench`; docs/benchmarks.md describes them.

# Options for the runner, such as BENCH="--suites yardstick --places shm".
BENCH ?=
BENCH_CACHE = $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ferrule
# A second Open MPI to measure, with its own UCX. If the directory is missing and micromamba is on
# PATH, it is made from conda-forge. Empty leaves it out, and the next two with it.
BENCH_PEER ?= $(BENCH_CACHE)/conda
# Intel MPI and MPICH. A directory that is missing is made from PyPI. Empty leaves one out.
BENCH_INTEL ?= $(if $(BENCH_PEER),$(BENCH_CACHE)/intel)
BENCH_MPICH ?= $(if $(BENCH_PEER),$(BENCH_CACHE)/mpich)

BENCH_BIN = target/bench/bin-$(OMPI_VERSION)
BENCH_CC = $(MPICC) -O2 -Wall -Wextra -Werror -pthread $< -o $@.$$$$
# Those that any MPI runs.
PLAIN_PROGRAMS = p2p app patterns onesided hazards
BENCH_PROGRAMS = $(PLAIN_PROGRAMS) limit threads collectives idle scale full share.so \
	$(if $(wildcard /usr/include/valgrind/callgrind.h),instructions)
MPIRUN = $(dir $(shell command -v $(MPICC)))mpirun
PEER_MPICC = $(BENCH_PEER)/bin/mpicc

.PHONY: demo run-demo bench bench-build bench-peer bench-intel bench-mpich bench-programs

$(BENCH_BIN)/%: bench/%.c $(wildcard bench/*.h)
	@mkdir -p $(@D)
	$(BENCH_CC) $(BENCH_LIBS) && mv $@.$$$$ $@

$(BENCH_BIN)/%.so: bench/%.c
	@mkdir -p $(@D)
	$(BENCH_CC) -shared -fPIC && mv $@.$$$$ $@

# A second make, because the first looked for Open MPI before it was installed.
demo:
	@scripts/deps build
	@$(MAKE) --no-print-directory run-demo

run-demo: build $(BENCH_BIN)/p2p
	@bench/demo $(MPIRUN) $(OUT) $(BENCH_BIN)/p2p

bench-programs: build $(BENCH_PROGRAMS:%=$(BENCH_BIN)/%)

bench-peer:
	@[ -x '$(PEER_MPICC)' ] || ! command -v micromamba >/dev/null || \
		micromamba create -q -y -p '$(BENCH_PEER)' --override-channels -c conda-forge openmpi=5.0 ucx || \
		echo 'bench: cannot make $(BENCH_PEER); going on without it' >&2
	@[ ! -x '$(PEER_MPICC)' ] || $(MAKE) --no-print-directory bench-programs MPICC='$(PEER_MPICC)'

bench-intel: PREFIX = $(abspath $(BENCH_INTEL))
bench-intel: PACKAGES = impi-rt impi-devel
bench-mpich: PREFIX = $(abspath $(BENCH_MPICH))
bench-mpich: PACKAGES = mpich
# Their MPI_STATUSES_IGNORE is the address 1, which gcc takes for an array that is too short.
bench-intel bench-mpich: bench-%:
	@[ -x '$(PREFIX)/bin/mpiexec' ] || \
		{ python3 -m venv '$(PREFIX)' && '$(PREFIX)/bin/pip' install -q --no-deps $(PACKAGES); } || \
		echo 'bench: cannot make $(PREFIX); going on without it' >&2
	@[ ! -x '$(PREFIX)/bin/mpiexec' ] || $(MAKE) --no-print-directory \
		$(addprefix target/bench/bin-$*/,$(PLAIN_PROGRAMS)) BENCH_BIN=target/bench/bin-$* \
		MPICC='$(CC) -Wno-stringop-overflow -I$(PREFIX)/include' \
		BENCH_LIBS='-L$(PREFIX)/lib -Wl,-rpath,$(PREFIX)/lib -lmpi'

bench-build:
	@scripts/deps $(if $(BENCH_PEER),extras,bench) || echo 'bench: going on without those packages' >&2
	@$(MAKE) --no-print-directory bench-programs $(if $(BENCH_PEER),bench-peer) \
		$(if $(BENCH_INTEL),bench-intel) $(if $(BENCH_MPICH),bench-mpich)
	@$(CARGO) build -q -p ferrule-bench

bench: bench-build
	@$(CARGO_TARGET_DIR)/debug/ferrule-bench --mpirun $(MPIRUN) \
		$(if $(BENCH_PEER),--mpirun '$(BENCH_PEER)/bin/mpirun') \
		$(if $(BENCH_INTEL),--intel '$(BENCH_INTEL)') $(if $(BENCH_MPICH),--mpich '$(BENCH_MPICH)') $(BENCH)
