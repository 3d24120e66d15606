# SPDX-License-Identifier: GPL-2.0
# Shortcuts to scripts/. What kbuild builds is in Kbuild.

KDIR ?= /lib/modules/$(shell uname -r)/build
export KDIR KSRC K FABRIC PREFIX DESTDIR SIGN_KEY SIGN_CERT

pytest = scripts/in-root pytest --durations=10 $${K:+-k "$$K"}

.PHONY: modules metadata install uninstall deb doc demo demo-sockets demo-nvme test test-host test-debug test-kernels test-release soak fuzz bench lint clean help
.NOTPARALLEL:

modules: ## Build the modules for the running kernel, or for KDIR=, into build/<release>/
	+@scripts/kbuild modules
	@preload/build

metadata: ## Rebuild the Rust metadata that KDIR lacks, from the kernel's source (KSRC=)
	+@scripts/kbuild metadata

install: modules ## Install the modules, the kit for building others on them, and the tandem command
	@scripts/install modules kit command shim

uninstall: ## Remove what install has installed
	@scripts/install --remove modules kit command shim

deb: ## Build a DKMS package into build/
	@packaging/build-deb

doc: ## Build the API reference into build/doc/
	@scripts/build stock
	@scripts/in-root scripts/doc

demo: ## Boot two guests, connect them and exchange 1000 verified messages; FABRIC=ib for InfiniBand
	@scripts/in-root python3 -m tandem_lab.demo $${FABRIC:+"$$FABRIC"}

demo-sockets: ## Run Redis's benchmark over the sockets while the cable and the devices go; FABRIC=ib as above
	@scripts/in-root python3 -m tandem_lab.demo_sockets $${FABRIC:+"$$FABRIC"}

demo-nvme: ## Export a RAM disk over NVMe, and verify ext4 on it with fio; FABRIC=ib or FABRIC=iwarp
	@scripts/in-root python3 -m tandem_lab.demo_nvme $${FABRIC:+"$$FABRIC"}

test: ## Lint, host tests and guest tests; K=name runs only the matching pytest tests
	@$(if $(K),$(pytest) --kernel stock,scripts/test)

test-host: ## Test the crates that need no kernel; K=name selects
	@scripts/in-root cargo test --workspace $${K:+"$$K"}

test-debug: ## Guest tests under KASAN, lockdep and kmemleak; K=name selects
	@$(pytest) --kernel debug

test-kernels: ## Debian's other kernels, arm64, the newest rustc and DKMS; K=row selects, as in K=7.2
	@scripts/in-root scripts/test-kernels $${K:+"$$K"}

test-release: ## The last release's samples on today's library, and checks between its ib_tandem and today's
	@$(pytest) --last-release --kernel stock

soak: ## The long tests; K=name selects, and K=simulation runs only the host's million faults
	@case "$$K" in "" | simulation) scripts/in-root cargo test -p tandem_protocol --test device --test sockets --test streams -- --ignored --nocapture; esac
	@[ "$$K" = simulation ] || $(pytest) --soak --kernel stock
	@[ "$$K" = simulation ] || $(pytest) --soak --kernel debug

fuzz: ## Fuzz the parsers and the protocol for DURATION=600 seconds each; K=target selects
	@scripts/in-root scripts/fuzz "$${DURATION:-600}" $${K:+"$$K"}

bench: ## Count instructions, against a C module, RDS, SMC-R (builds a kernel) and nvmet-rdma; K=a,b selects
	@scripts/in-root python3 tests/bench/run.py $${K:+--only "$$K"}

lint: ## rustfmt, clippy, the order of the layers, shellcheck, ruff and mypy
	@scripts/in-root scripts/lint

clean: ## Remove build/. The cache stays
	rm -rf build

help: ## List these targets
	@sed -En 's/^([a-z-]+):.*## /\1\t/p' Makefile | expand -t 14
