# `make install`, `uninstall`, `deb` and `dist`; docs/install.md describes them.

# Where the library and the shims go, in place of Open MPI's own directory.
COMPONENT_DIR ?=
# A root to stage the files under.
DESTDIR ?=
# 1 comments out the line of PMIx's configuration that hides all components (Debian 13).
EDIT_CONFIG ?= 0

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
INFO := $(CARGO_TARGET_DIR)/tool/ferrule-info
PLACE = MPICC='$(MPICC)' COMPONENT_DIR='$(COMPONENT_DIR)' DESTDIR='$(DESTDIR)'
CONTENT = VERSION=$(VERSION) VERBS=$(or $(VERBS),1)

.PHONY: info installable install uninstall deb dist

info: $(INFO)
$(INFO): Cargo.lock tools/info/Cargo.toml $(shell find tools/info/src crates/base -type f)
	$(CARGO) build -p ferrule-info --profile tool
	@touch $@

# Refuses before anything is built.
installable:
	@$(PLACE) scripts/install --check

install: installable build $(INFO)
	@$(PLACE) $(CONTENT) EDIT_CONFIG=$(EDIT_CONFIG) scripts/install $(OUT) $(INFO)

uninstall:
	@$(PLACE) scripts/uninstall

deb: build $(INFO)
	@MPICC='$(MPICC)' $(CONTENT) scripts/make-deb $(OUT) $(INFO) target

dist:
	@CARGO='$(CARGO)' scripts/make-dist ferrule-$(VERSION) target
