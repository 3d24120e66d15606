# SPDX-License-Identifier: GPL-2.0
"""Captures the InfiniBand packets on a cable, and decodes them with tshark.

with Capture(lab) as capture:
    ...  # connect
    capture.wait_for("infiniband.cm.rtu.localcommid")
(request,) = capture.decode("infiniband.cm.req", "infiniband.cm.req.serviceid")
"""

import signal
import subprocess

from tandem_lab import wait_until

ETHERTYPE = 0x88B5
# tshark knows no EtherType for InfiniBand, so the frames get a link type whose first 14 bytes it skips.
AS_INFINIBAND = 'uat:user_dlts:"User 0 (DLT=147)","infiniband","14","","0",""'


class Capture:
    def __init__(self, lab, cable=0, snap=400):
        """Listens at node 1. `snap` bytes of each frame are kept, which is enough for a MAD."""
        self._node, self._file = lab.nodes[0], lab.shared / f"cable{cable}.pcap"
        self._command = f"exec tcpdump -Z root --immediate-mode -U -s {snap} -i eth{cable} -w {self._file}"

    def __enter__(self):
        self._job = self._node.start(f"{self._command} ether proto {ETHERTYPE}")
        self._node.wait_until(lambda: "listening on" in self._job.output, "tcpdump to start")
        return self

    def __exit__(self, *_):
        self._job.kill(signal.SIGINT)
        self._job.wait()

    def decode(self, display_filter, *fields):
        """Return a dictionary of these fields for each captured packet that matches the filter."""
        relabelled = subprocess.run(["editcap", "-T", "user0", self._file, "-"], capture_output=True, check=False)
        command = ["tshark", "-r", "-", "-o", AS_INFINIBAND, "-Y", display_filter, "-T", "fields", "-E", "occurrence=f"]
        command += [f"-e{field}" for field in fields]
        decoded = subprocess.run(command, input=relabelled.stdout, stdout=subprocess.PIPE, check=True)
        return [dict(zip(fields, line.split("\t"), strict=True)) for line in decoded.stdout.decode().splitlines()]

    def wait_for(self, display_filter):
        """tcpdump loses what it has not yet written when it stops, so wait for the last packet that matters."""
        wait_until(lambda: self.decode(display_filter, "frame.number"), display_filter, self._node.config.timeout)
