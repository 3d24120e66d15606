# SPDX-License-Identifier: GPL-2.0
"""Accepts connections on port 7000, and prints what comes on each."""

import socket

listener = socket.socket(socket.AF_INET6, socket.SOCK_STREAM, 253)
listener.bind(("::", 7000))
listener.listen()
while True:
    connection, peer = listener.accept()
    try:
        print("got", peer[:2], connection.recv(100, socket.MSG_WAITALL), flush=True)
    except ConnectionResetError:
        print("reset", peer[:2], flush=True)
