# SPDX-License-Identifier: GPL-2.0
# Builds modules that use the rdma and tandem crates, with the same settings as the installed modules:
#
#   make -C /lib/modules/$(uname -r)/tandem M=$PWD [modules | modules_install | clean]

ifeq ($(filter /%,$(M)),)
$(error name the module's folder by its full path, as in M=$$PWD)
endif

# With O= and without MO=, kbuild would write its output into the headers.
MO ?= $(M)

.PHONY: modules modules_install clean
modules modules_install clean:
	$(MAKE) -C $(CURDIR)/headers/ $(addprefix O=,$(wildcard $(CURDIR)/kernel)) M=$(M) MO=$(MO) \
		KBUILD_EXTRA_SYMBOLS="$(CURDIR)/Module.symvers $(KBUILD_EXTRA_SYMBOLS)" \
		KRUSTFLAGS="-L $(CURDIR)/crates --extern rdma --extern rdma_support --extern tandem $(KRUSTFLAGS)" $@
