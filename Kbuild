# SPDX-License-Identifier: GPL-2.0

include $(src)/rust/rules.mk

obj-m += rust_rdma_support.o
$(call library,rdma_sys,rust/sys/lib)
$(call library,rdma_support,rust/support/lib,rdma_sys)
$(call module,rust_rdma_support,rust/sys/lib rust/support/lib rust/support/compat/shim $(addprefix rust/sys/,block kernel key net socket trace verbs))
CFLAGS_rust/sys/trace.o += -I$(src)/rust/sys

obj-m += rust_rdma.o
$(call library,rdma_address,rust/address/lib)
$(call library,rdma,rust/rdma/lib,rdma_sys rdma_support rdma_address)
$(call module,rust_rdma,rust/address/lib rust/rdma/lib)

obj-m += ib_tandem.o
$(call library,tandem_protocol,rust/protocol/lib,rdma_address)
$(call library,tandem,rust/tandem/lib,rdma rdma_support tandem_protocol)
$(call module,ib_tandem,rust/protocol/lib rust/tandem/lib)
$(call interface,ib_tandem,rust/exports/ib_tandem,tandem)

$(call simple-module,rdma_echo,samples/rdma_echo,rdma)
$(call simple-module,tandem_kv,samples/tandem_kv,rdma_support tandem)
$(call simple-module,rdma_apm,samples/rdma_apm,rdma)
ifdef CONFIG_INFINIBAND_ADDR_TRANS
$(call simple-module,rdma_rping,samples/rdma_rping,rdma)
$(call simple-module,rdma_nvme_target,samples/nvme_target/lib,rdma rdma_support)
endif

$(call library,softhca_wire,rust/softhca/wire/lib)
$(call library,softhca_model,rust/softhca/model/lib,softhca_wire)
$(call simple-module,ib_softhca,rust/softhca/lib,rdma_sys rdma_support softhca_wire softhca_model)
ib_softhca-y += $(addprefix rust/softhca/,wire/lib.o model/lib.o driver/shim.o)

ifdef TANDEM_TESTS
$(call simple-module,lab_fault,tests/modules/lab_fault)
$(call simple-module,compat_check,tests/modules/compat_check,rdma_support)
$(call simple-module,channel_abort,tests/modules/channel_abort,tandem)
$(call simple-module,rdma_misuse,tests/modules/rdma_misuse,rdma rdma_support)
$(call simple-module,rdma_work,tests/modules/rdma_work,rdma)
$(call simple-module,rdma_teardown,tests/modules/rdma_teardown,rdma)
obj-m += rdma_lender.o
$(call library,rdma_lender,tests/modules/rdma_lender,rdma rdma_support)
$(call module,rdma_lender,tests/modules/rdma_lender)
$(call simple-module,rdma_borrower,tests/modules/rdma_borrower,rdma rdma_lender)
$(call simple-module,rdma_one_sided,tests/modules/rdma_one_sided,rdma)
$(call simple-module,scripted_peer,tests/modules/scripted_peer,rdma)
$(call simple-module,rdma_gather,tests/modules/rdma_gather,rdma)
$(call simple-module,rdma_reader,tests/modules/rdma_reader,rdma)
$(call simple-module,nvme_host,tests/modules/nvme_host,rdma)
$(call simple-module,rdma_io_check,tests/modules/rdma_io_check,rdma)
ifdef CONFIG_KRETPROBES
obj-m += late_accept.o
late_accept-y := tests/modules/late_accept.o
endif
obj-m += softhca_probe.o
softhca_probe-y := $(addprefix tests/modules/softhca_probe/,main.o end.o scenarios.o observations.o)
obj-m += verbs_peer.o
verbs_peer-y := $(addprefix tests/bench/verbs_peer/,main.o connect.o traffic.o)
$(call simple-module,library_peer,tests/bench/library_peer,rdma)
$(call simple-module,idle_qps,tests/bench/idle_qps,rdma)
endif
