# `make demo` and `make bench`; docs/benchmarks.md describes them.

# Options for the runner, such as BENCH="--suites yardstick --places shm".
BENCH ?=
# A second Open MPI to measure, with its own UCX. If the directory is missing and micromamba is on
# PATH, it is made from conda-forge. Empty leaves it out.
BENCH_PEER ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ferrule/conda

BENCH_BIN = target/bench/bin-$(OMPI_VERSION)
BENCH_PROGRAMS = p2p limit patterns threads onesided collectives idle scale \
	$(if $(wildcard /usr/include/valgrind/callgrind.h),instructions)
MPIRUN = $(dir $(shell command -v $(MPICC)))mpirun
PEER_MPICC = $(BENCH_PEER)/bin/mpicc

.PHONY: demo run-demo bench bench-build bench-peer bench-programs

$(BENCH_BIN)/%: bench/%.c $(wildcard bench/*.h)
	@mkdir -p $(@D)
	$(MPICC) -O2 -Wall -Wextra -Werror -pthread $< -o $@.$$$$ && mv $@.$$$$ $@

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

bench-build:
	@scripts/deps bench || echo 'bench: going on without those packages' >&2
	@$(MAKE) --no-print-directory bench-programs $(if $(BENCH_PEER),bench-peer)
	@$(CARGO) build -q -p ferrule-bench

bench: bench-build
	@$(CARGO_TARGET_DIR)/debug/ferrule-bench --mpirun $(MPIRUN) \
		$(if $(BENCH_PEER),--mpirun '$(BENCH_PEER)/bin/mpirun') $(BENCH)
