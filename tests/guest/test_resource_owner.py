# SPDX-License-Identifier: GPL-2.0
"""`rdma resource` names the ULP as the owner of its objects, not the library."""

import json
from collections import Counter

from endpoint import Endpoint

KINDS = ("pd", "cq", "qp", "mr")


def owned(node):
    """How many objects of each kind each module has, as {(module, kind): count}."""
    return Counter(
        (entry["comm"].strip("[]"), kind)
        for kind in KINDS
        for entry in json.loads(node.run(["rdma", "-j", "resource", "show", kind]).output or "[]")
    )


def test_each_ulp_owns_its_objects(lab, node1, node2):
    before = owned(node2)
    secondary = Endpoint.load(node2, role="secondary")
    Endpoint.load(node1, role="primary", peer=lab.fabric.address(node2), mode="write", count=0)
    secondary.wait_for_traffic()
    node2.insmod("rdma_echo")
    node1.insmod("rdma_echo", peer=lab.fabric.address(node2))
    node1.wait_for_log("all 3 words came back")

    added = owned(node2) - before
    assert set(added) == {("ib_tandem", kind) for kind in KINDS} | {("rdma_echo", kind) for kind in ("pd", "cq", "qp")}
    assert added["ib_tandem", "qp"] == added["rdma_echo", "qp"] == 1

    node2.rmmod("rdma_echo")
    assert {module for module, _ in owned(node2) - before} == {"ib_tandem"}
