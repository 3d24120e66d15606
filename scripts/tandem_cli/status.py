# SPDX-License-Identifier: GPL-2.0
"""tandem status: prints tables of the endpoints and their connections, and of the sockets and their channels."""

import json
from argparse import Namespace

from . import kernel, sockets
from .kernel import Tree
from .report import PASSED, Report, table
from .sockets import Socket

HEADINGS = ("ENDPOINT", "ROLE", "STATE", "RESULT", "MODE", "PORT", "PEER", "SENT", "RECEIVED", "ERRORS")
BACKLOG = {"UNSENT": "unsent_bytes", "UNREAD": "unread_bytes"}
"""The columns that follow if there is a channel, and their files."""
CHANNEL_NUMBERS = (*BACKLOG.values(), "dropped_bytes", "dropped_transfers")
"""A channel's other files are strings in JSON, and programs rely on that."""
CHANNEL_HEADINGS = ("CHANNEL", "ROLE", "STATE", "PORT", "PEER", "SOCKETS", "SENT", "RECEIVED", "ERRORS")
SOCKET_HEADINGS = ("TYPE", "STATE", "RECV-Q", "SEND-Q", "LOCAL", "PEER", "UID", "CHANNEL", "PROCESS")


def counters(files: Tree) -> Tree:
    return {"stats": {name: int(value) for name, value in files["stats"].items()}}


def summarise(files: Tree) -> dict[str, object]:
    """The same files, with counters as numbers."""
    summary = files | counters(files)
    summary |= {name: int(files[name]) for name in ("count", "size", "depth", "run") if name in files}
    if channel := files.get("channel"):
        summary["channel"] = channel | {name: int(channel[name]) for name in CHANNEL_NUMBERS if name in channel}
    if "state" in files:
        summary["role"] = role(files)
        summary["connections"] = {name: summarise(tree) for name, tree in files.get("connections", {}).items()}
    if each := files.get(kernel.PER_CONNECTION):
        summary[kernel.PER_CONNECTION] = {name: summarise(tree) for name, tree in each.items()}
    return summary


def role(files: Tree) -> str:
    return "secondary" if "connections" in files else "primary"


def peer(path: Tree) -> str:
    if not path["dgid"]:
        return "-"
    if int(path["dlid"], 0):
        return f"LID {path['dlid']}"
    from ipaddress import IPv6Address

    gid = IPv6Address(path["dgid"])
    return str(gid.ipv4_mapped or gid)


def traffic(files: Tree) -> list[str]:
    path, stats = files["path"], files["stats"]
    port = f"{path['device']}/{path['port']}" if path["device"] else "-"
    return [port, peer(path), stats["tx_messages"], stats["rx_messages"], stats["errors"]]


def errors(trees: dict[str, Tree]) -> list[str]:
    failed = {name: files for name, files in trees.items() if files["error_code"] != "none"}
    return [f"{name}: {files['error_code']}: {files['last_error']}" for name, files in failed.items()]


def endpoint_lines(endpoints: dict[str, Tree]) -> list[str]:
    backlog = BACKLOG if any("channel" in files for files in endpoints.values()) else {}
    rows = [[*HEADINGS, *backlog]]
    for name, files in endpoints.items():
        held = [files.get("channel", {}).get(file, "") for file in backlog.values()]
        rows.append([name, role(files), files["state"], files["result"], files["mode"], *traffic(files), *held])
        state = "connected" if role(files) == "secondary" else ""
        each = files.get("connections") or kernel.by_number(files.get(kernel.PER_CONNECTION, {}))
        for number, connection in each.items():
            rows.append([f"  {number}", "", state, "", "", *traffic(connection), *[""] * len(backlog)])
    return table(rows) + errors(endpoints)


def channel_lines(files: Tree) -> list[str]:
    """The state of the sockets as a whole, and their channels."""
    channels = dict(sorted(files.get("channels", {}).items(), key=lambda item: int(item[0])))
    rows = [list(CHANNEL_HEADINGS)]
    for number, channel in channels.items():
        port, path_peer, *counts = traffic(channel)
        ends = [port, channel["peer"] or path_peer]
        rows.append([number, channel["role"], channel["state"], *ends, channel["connection_count"], *counts])
    named = {kernel.SOCKETS: files} | {f"{kernel.SOCKETS}.{number}": each for number, each in channels.items()}
    totals = f"{files['connection_count']} connection(s), {files['buffer_bytes']} bytes of buffers"
    return [f"Sockets: {files['state']}, {totals}", *(table(rows) if channels else []), *errors(named)]


def socket_lines(listed: list[Socket] | None) -> list[str]:
    if listed is None:
        return ["The list of sockets is only in the host's network namespace."]
    rows = [list(SOCKET_HEADINGS)]
    for each in listed:
        # A process chooses its own name. Quoted, the name cannot pass for the rest of the line.
        names = [f"({json.dumps(name, ensure_ascii=False)},pid={pid},fd={fd})" for name, pid, fd in each.processes]
        cells = [each.type, each.state, each.recv_q, each.send_q, each.local, each.peer or "*", each.uid]
        cells += ["-" if each.channel is None else each.channel, f"users:({','.join(names)})" if names else ""]
        rows.append(list(map(str, cells)))
    return table(rows) if listed else ["No socket is listening or connected."]


def summarise_sockets(files: Tree, listed: list[Socket] | None) -> dict[str, object]:
    def with_numbers(files: Tree) -> Tree:
        return files | {name: int(files[name]) for name in ("connection_count", "buffer_bytes") if name in files}

    def as_object(each: Socket) -> dict[str, object]:
        return each._asdict() | {"processes": [holder._asdict() for holder in each.processes]}

    channels = {number: with_numbers(each) | counters(each) for number, each in files.get("channels", {}).items()}
    objects = None if listed is None else [as_object(each) for each in listed]
    return {**with_numbers(files), "channels": channels, "list": objects}


def run(options: Namespace) -> Report:
    endpoints = kernel.endpoints(options.endpoints, without=frozenset({"qp", "requested"}))
    socket_files = endpoints.pop(kernel.SOCKETS) if kernel.has_sockets(endpoints) else None
    data: dict[str, object] = {"endpoints": {name: summarise(files) for name, files in endpoints.items()}}
    lines = endpoint_lines(endpoints) if endpoints else []
    if socket_files:
        listed = sockets.every()
        data["sockets"] = summarise_sockets(socket_files, listed)
        lines += [*[""] * bool(lines), *channel_lines(socket_files), "", *socket_lines(listed)]
    return Report(PASSED, data, lines or ["There is no endpoint. 'tandem listen' makes one."])
