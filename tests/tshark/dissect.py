"""What tshark sees in a capture, record by record."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Each record must stand alone, and every checksum is verified.
PREFERENCES = [
    "ip.defragment:FALSE",
    "ipv6.defragment:FALSE",
    "tcp.desegment_tcp_streams:FALSE",
    "ip.check_checksum:TRUE",
    "tcp.check_checksum:TRUE",
    "udp.check_checksum:TRUE",
]
LAYERS = "frame eth sll vlan infiniband ipoib arp ip ipv6 icmp igmp icmpv6 udp tcp dhcp"
NETWORK_LAYERS = ("arp", "ip", "ipv6")
FIRST, MIDDLE, LAST = 0, 1, 2


@dataclass
class Record:
    fields: dict[str, list[Any]]
    frame: bytes
    protocols: list[str]
    # One of NETWORK_LAYERS, or "" if the record holds no whole packet of those.
    network: str = ""
    packet: bytes = b""

    def text(self, name: str) -> str:
        """The outermost field of that name, or ""."""
        return str(self.fields.get(name, [""])[0])

    def number(self, name: str) -> int | None:
        return int(self.text(name), 0) if name in self.fields else None

    def offset(self, layer: str) -> int:
        return int(self.fields[f"{layer}_raw"][0][1])

    @property
    def is_infiniband(self) -> bool:
        return self.number("sll.hatype") == 32 or bool({"infiniband", "ipoib"} & {*self.protocols})

    @property
    def faults(self) -> set[str]:
        """The checksums that tshark finds wrong, and whether it calls the record malformed."""
        names = (f"{layer}.checksum.status" for layer in LAYERS.split())
        faults = {name for name in names if "0" in self.fields.get(name, [])}
        return faults | ({"_ws.malformed"} & self.fields.keys())


def dissect(capture: Path) -> list[Record]:
    command = ["tshark", "-n", "-r", str(capture), "-T", "json", "-x", "-J", LAYERS]
    command += [word for preference in PREFERENCES for word in ("-o", preference)]
    output = subprocess.run(command, capture_output=True, check=False)
    if not output.stdout.strip():
        raise ValueError(f"tshark cannot read it: {output.stderr.decode().strip()}")
    # Names repeat within an object, so objects are kept as tuples of pairs.
    records = [parse(pairs) for pairs in json.loads(output.stdout, object_pairs_hook=tuple)]
    join_connected_mode(records)
    return records


def parse(pairs: tuple[Any, ...]) -> Record:
    fields: dict[str, list[Any]] = {}

    def collect(pairs: tuple[Any, ...]) -> None:
        for name, value in pairs:
            fields.setdefault(name, []).append(value)
            if isinstance(value, tuple):
                collect(value)

    collect(pairs)
    protocols = fields["frame.protocols"][0].split(":")
    record = Record(fields, bytes.fromhex(fields["frame_raw"][0][0]), protocols)
    framing = {"eth", "ethertype", "vlan", "sll", "null", "raw", "erf", "infiniband", "ipoib"}
    network = next((name for name in protocols if name not in framing), "")
    if network in NETWORK_LAYERS and f"{network}_raw" in fields:
        rest = record.frame[record.offset(network) :]
        is_cut = record.text("frame.cap_len") != record.text("frame.len")
        set_packet(record, network, rest, is_cut)
    return record


def set_packet(record: Record, network: str, rest: bytes, is_cut: bool) -> None:
    if network == "arp":
        # tshark files RARP under ARP.
        is_arp = rest[2:4] == b"\x08\x00" and rest[6:8] in (b"\0\1", b"\0\2")
        length = 16 + 2 * rest[4] if is_arp else 0
    else:
        stated = int.from_bytes(rest[2:4] if network == "ip" else rest[4:6], "big")
        length = stated + (40 if network == "ipv6" else 0)
        # Offloaded TCP may state no length.
        if stated == 0 and "tcp" in record.protocols:
            length = 0 if is_cut else len(rest)
    if 0 < length <= len(rest):
        record.network, record.packet = network, rest[:length]


def join_connected_mode(records: list[Record]) -> None:
    """tshark does not, so the last packet of a message is made to stand for all of it."""
    messages: dict[tuple[str, ...], tuple[int, bytes]] = {}
    for record in records:
        part = record.number("infiniband.bth.opcode")
        if part not in (FIRST, MIDDLE, LAST):
            continue
        record.network = ""
        names = ("lrh.slid", "lrh.dlid", "bth.destqp")
        connection = tuple(record.text(f"infiniband.{name}") for name in names)
        sequence = int(record.text("infiniband.bth.psn"))
        expected, message = (sequence, b"") if part == FIRST else messages.get(connection, (-1, b""))
        if sequence != expected:
            continue
        start = record.offset("infiniband.bth") + 12
        padding = int(record.text("infiniband.bth.padcnt"))
        message += record.frame[start : 4 * int(record.text("infiniband.lrh.pktlen")) - 4 - padding]
        messages[connection] = ((sequence + 1) & 0xFFFFFF, message)
        network = {b"\x08\x00": "ip", b"\x86\xdd": "ipv6"}.get(message[:2])
        if part == LAST and network:
            set_packet(record, network, message[4:], is_cut=False)
