# README.md, docs/install.md and docs/testing.md describe the targets.

MPICC ?= mpicc
CARGO ?= cargo
# release, or quick: less optimisation, with debug assertions, built in seconds.
PROFILE ?= release
# 0 builds without the RDMA libraries.
VERBS ?= 1
# The prefix of a Portals 4 library, to build the MTL's system provider against.
PORTALS4 ?=
# Open MPI's source tree or archive, for an installation that lacks its internal headers.
OMPI_SOURCE ?=

# Only bash expands the tilde in an argument such as MPICC=~/bin/mpicc.
$(foreach name,MPICC OMPI_SOURCE PORTALS4 COMPONENT_DIR DESTDIR BENCH_PEER BENCH_INTEL BENCH_MPICH, \
	$(if $(filter ~/%,$(firstword $($(name)))), \
		$(eval export override $(name) := $$(HOME)$$(shell echo '$$($(name))' | cut -c2-))))
$(foreach name,VERBS EDIT_CONFIG, \
	$(if $(filter-out 0 1,$($(name))),$(error $(name) is "$($(name))"; set it to 0 or 1)))
export override PORTALS4 := $(abspath $(PORTALS4))

OMPI_VERSION := $(shell $(MPICC) --showme:version 2>/dev/null | sed -n 's/.*Open MPI \([0-9.]*\).*/\1/p')
# Worked out once, and only if a target needs it: the script may have to fetch headers.
OMPI_INCLUDES ?= $(eval OMPI_INCLUDES := $(shell MPICC='$(MPICC)' OMPI_SOURCE='$(OMPI_SOURCE)' \
	scripts/ompi-headers))$(or $(OMPI_INCLUDES),$(error cannot build for $(MPICC)))
# conda's wrapper names a compiler that is a package of its own.
ifeq ($(shell command -v $(firstword $(shell $(MPICC) --showme:command 2>/dev/null) true)),)
export OMPI_CC := $(CC)
endif
# Where the library and the shims for this Open MPI go.
OUT ?= target/ompi-$(OMPI_VERSION)

CARGO_TARGET_DIR ?= target
FEATURES := $(if $(filter 0,$(VERBS)),--no-default-features) \
	$(if $(PORTALS4),--features system-portals)
BTLS := mx mvapi ofud
MTLS := portals4 ferrule
SHIMS := $(BTLS:%=$(OUT)/mca_btl_%.so) $(MTLS:%=$(OUT)/mca_mtl_%.so) \
	$(OUT)/mca_pml_ferrule.so $(OUT)/mca_coll_ferrule.so $(OUT)/mca_osc_ferrule.so
RUST_SOURCES := Cargo.toml Cargo.lock build.rs ompi-shim/layout.h $(shell find src crates -type f)
SHIM_SOURCES := ompi-shim/cancel.c ompi-shim/device.c ompi-shim/fit.c ompi-shim/host.c
SHIM_HEADERS := $(wildcard ompi-shim/*.h) include/ferrule.h

CFLAGS ?= -O2 -g
# Open MPI's inline free lists use a 16-byte compare-and-swap.
WIDE_ATOMICS = $(if $(findstring x86_64,$(shell $(CC) -dumpmachine)),-mcx16)
SHIM_CFLAGS = -std=gnu11 -Wall -Wextra -Werror -fPIC -fvisibility=hidden -Iinclude \
	$(OMPI_INCLUDES:%=-isystem %) -idirafter ompi-shim/absent $(WIDE_ATOMICS) $(CFLAGS)
# The library keeps pointers into a shim, so neither is ever unloaded. Lazy binding lets a shim
# load into the wrong Open MPI far enough to refuse it. scripts/lib/pmix.sh uses the second path.
SHIM_LDFLAGS = -shared -L$(OUT) -lferrule -Wl,-rpath,'$$ORIGIN:$$ORIGIN/ferrule',-z,nodelete,-z,lazy $(LDFLAGS)
LIB_LDFLAGS := -Clink-arg=-Wl,-soname,libferrule.so,-z,nodelete

.PHONY: includes build lib shims header docs deps lint unit quick test checks builds soak clean FORCE

build: lib shims
lib: $(OUT)/libferrule.so
shims: $(SHIMS)

# `make shims` alone leaves the library as it is, so that it can run where there is no Rust.
SHIMS_ALONE := $(filter shims,$(MAKECMDGOALS))

# Changes only when the settings or Open MPI's configuration do, so that they cause a rebuild.
$(OUT)/settings: $(if $(SHIMS_ALONE),,FORCE)
	@mkdir -p $(OUT)
	@settings='$(PROFILE) $(VERBS) $(PORTALS4) $(OMPI_INCLUDES) '$$(cat /dev/null \
		$(wildcard $(OMPI_INCLUDES:%=%/opal_config.h)) | cksum); \
	[ "$$settings" = "$$(cat $@ 2>/dev/null)" ] || echo "$$settings" >$@

# libibverbs 1.14 is rdma-core 36's, the first with ibv_query_qp_data_in_order.
CHECK_VERBS = pkg-config --atleast-version=1.14 libibverbs || { echo "Ferrule needs the libibverbs \
	of rdma-core 36 or later, with its headers; install that, or build with VERBS=0" >&2; exit 1; }

$(OUT)/libferrule.so: $(RUST_SOURCES) $(OUT)/settings
	$(if $(filter 0,$(VERBS)),,@$(CHECK_VERBS))
	OMPI_INCLUDES='$(OMPI_INCLUDES)' $(CARGO) rustc -p ferrule --lib --crate-type cdylib --profile $(PROFILE) \
		$(FEATURES) -- $(LIB_LDFLAGS)
	cp $(CARGO_TARGET_DIR)/$(PROFILE)/libferrule.so $@.new && mv $@.new $@

SHIM_NEEDS = $(SHIM_SOURCES) $(SHIM_HEADERS) $(OUT)/settings$(if $(SHIMS_ALONE),, | lib)

BUILD_SHIM = $(MPICC) $(SHIM_CFLAGS) -DCOMPONENT=$* $(filter %.c,$^) -o $@.new $(SHIM_LDFLAGS) \
	&& mv $@.new $@

$(OUT)/mca_btl_%.so: ompi-shim/btl.c $(SHIM_NEEDS)
	$(BUILD_SHIM)

$(OUT)/mca_coll_%.so: ompi-shim/coll.c $(SHIM_NEEDS)
	$(BUILD_SHIM)

$(OUT)/mca_mtl_%.so: ompi-shim/mtl.c ompi-shim/messages.c $(SHIM_NEEDS)
	$(BUILD_SHIM)

$(OUT)/mca_pml_%.so: ompi-shim/pml.c ompi-shim/messages.c $(SHIM_NEEDS)
	$(BUILD_SHIM)

$(OUT)/mca_osc_%.so: ompi-shim/osc.c $(SHIM_NEEDS)
	$(BUILD_SHIM)

includes:
	@echo $(OMPI_INCLUDES)

header:
	FERRULE_HEADER=$(CURDIR)/include/ferrule.h $(CARGO) check --lib

docs:
	FERRULE_WRITE_DOCS=1 $(CARGO) test --lib reference

deps:
	scripts/deps test

lint:
	$(CARGO) fmt --check --all
	$(CARGO) clippy --workspace --all-targets -- -D warnings
	$(CARGO) clippy -p ferrule --no-default-features --features system-portals -- -D warnings
	grep -rlE '^#!.*\b(ba)?sh\b' .ci bench scripts tests | xargs shellcheck -x
	scripts/lint-python

unit:
	$(CARGO) test --workspace --lib --bins --test loom --features ferrule-engine/system-portals

# For daily work: about a minute.
quick:
	$(MAKE) build PROFILE=quick
	$(MAKE) lint unit
	$(CARGO) test --test jobs -- mx::ompi4::suite

test: deps
	$(MAKE) -j2 -Otarget checks builds
	$(CARGO) test --test jobs

# The two halves of that, which overlap because optimising the library takes one core.
checks:
	$(MAKE) -j1 lint unit info

builds:
	$(MAKE) -j1 build
	scripts/build-debian13

soak:
	scripts/deps soak
	$(MAKE) build info
	scripts/build-debian13
	scripts/build-debian sid
	$(CARGO) test --test jobs -- --ignored
	FERRULE_SEEDS=20000 $(CARGO) test --profile quick -p ferrule-proto every_frame_arrives
	scripts/fuzz

clean:
	rm -rf target

include mk/bench.mk mk/install.mk
