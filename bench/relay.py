#!/usr/bin/env python3
"""Joins two TAPs with a read and a write for each frame, and no other work.

Large frames cross whole and unchecked, so this shows what the TAP itself costs any driver.
Usage: relay.py NAME NAME
"""

import contextlib
import fcntl
import os
import signal
import struct
import sys

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_BACKPRESSURE, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x80, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4, TUN_F_TSO6 = 0x1, 0x2, 0x4


def open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    flags = IFF_TAP | IFF_BACKPRESSURE | IFF_NO_PI | IFF_VNET_HDR
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6)
    return tap


def relay(source: int, sink: int) -> None:
    buffer = memoryview(bytearray(1 << 17))
    while True:
        frame = buffer[: os.readv(source, [buffer])]
        try:
            os.write(sink, frame)
        except OSError:
            # The other interface is not up yet.
            continue


def main() -> None:
    a, b = map(open_tap, sys.argv[1:])
    # A process for each direction, as there are two drivers.
    if (child := os.fork()) == 0:
        return relay(b, a)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.ExitStack() as stack:
        stack.callback(os.kill, child, signal.SIGKILL)
        relay(a, b)


if __name__ == "__main__":
    main()
