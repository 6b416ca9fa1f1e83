"""What a translated packet must look like, from RFC 4390, RFC 4391 and InfiniBand's framing."""

import ipaddress
import zlib
from typing import Any

from dissect import Record

BROADCAST_MAC = "ff:ff:ff:ff:ff:ff"
# Where the options of each neighbour discovery message start.
ND_OPTIONS = {133: 8, 134: 16, 135: 24, 136: 24, 137: 40}


def essence(record: Record) -> Any:
    """The packet, less its link addresses and DHCP identity, and the lengths and sums they move."""
    packet = record.packet
    if record.network == "arp":
        size = packet[4]
        return packet[2:4], packet[6:8], packet[8 + size : 12 + size], packet[12 + 2 * size :]
    if is_discovery(record):
        start = record.offset("icmpv6") - record.offset("ipv6")
        end = start + ND_OPTIONS[packet[start]]
        options = [option[:1] if option[0] in (1, 2) else option for option in nd_options(record)]
        return packet[:4], packet[6 : start + 2], packet[start + 4 : end], options
    if is_local_dhcp(record):
        message = packet[record.offset("dhcp") - record.offset("ip") :]
        # A reply to a client with no address can only be broadcast on InfiniBand.
        has_address = message[0] == 1 or any(message[12:16])
        header = packet[4:10], packet[12:16], packet[16:20] if has_address else b""
        return header, message[:1], message[3:10], message[12:28], dhcp_options(message)
    return packet


def is_discovery(record: Record) -> bool:
    is_outermost = record.network == "ipv6" and "udp" not in record.protocols[:-1]
    return is_outermost and record.number("icmpv6.type") in ND_OPTIONS


def is_local_dhcp(record: Record) -> bool:
    ports = {record.number("udp.srcport"), record.number("udp.dstport")}
    is_quoted = "icmp" in record.protocols
    # PXE's boot servers listen on port 4011.
    is_local = ports in ({67, 68}, {68, 4011}, {67, 4011}, {4011})
    return "dhcp" in record.protocols and is_local and not is_quoted


def is_routed_dhcp_request(record: Record) -> bool:
    """Whether a client on another link sent it, so that a router has lowered its time to live."""
    is_request = is_local_dhcp(record) and record.number("dhcp.type") == 1
    has_address = record.text("dhcp.ip.client") == record.text("ip.src") != "0.0.0.0"
    is_from_another = record.text("dhcp.hw.mac_addr") not in ("", record.text("eth.src"))
    is_lowered = record.number("ip.ttl") not in (16, 32, 64, 128, 255)
    return is_request and has_address and is_from_another and is_lowered


def nd_options(record: Record) -> list[bytes]:
    message = record.packet[record.offset("icmpv6") - record.offset("ipv6") :]
    rest, options = message[ND_OPTIONS[message[0]] :], []
    while len(rest) > 1 and rest[1]:
        options.append(rest[: 8 * rest[1]])
        rest = rest[8 * rest[1] :]
    return options


def dhcp_options(message: bytes) -> tuple[list[bytes], list[bytes]]:
    """Every option but the client identifier, and `sname` and `file` where they hold no options."""

    def walk(area: bytes) -> list[bytes]:
        options = []
        while (area := area.lstrip(b"\0")) and area[0] != 255 and len(area) > 1:
            options.append(area[: 2 + area[1]])
            area = area[2 + area[1] :]
        return [option for option in options if option[0] != 61]

    options, names = walk(message[240:]), []
    overload = next((option[2] for option in options if option[:2] == b"\x34\x01"), 0)
    for bit, area in ((1, message[108:236]), (2, message[44:108])):
        if overload & bit:
            options += walk(area)
        else:
            names.append(area)
    return options, names


def ip_group(record: Record) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    if record.network == "arp":
        return None
    packet = record.packet
    address = ipaddress.ip_address(packet[16:20] if record.network == "ip" else packet[24:40])
    return address if address.is_multicast else None


def is_broadcast(record: Record) -> bool:
    gid = record.text("infiniband.grh.dgid") or record.text("ipoib.dgid")
    return (
        record.text("eth.dst") == BROADCAST_MAC
        or record.number("sll.pkttype") == 1
        or (gid.startswith("ff12:401b:") and gid.endswith("::ffff:ffff"))
        or (record.network == "ip" and record.packet[16:20] == b"\xff" * 4)
    )


def mgid(record: Record, pkey: int) -> str:
    """The group for a multicast packet, and otherwise the broadcast group (RFC 4391 §4)."""
    group = ip_group(record)
    if group is None:
        signature, low = 0x401B, 0xFFFFFFFF
    elif group.version == 4:
        signature, low = 0x401B, int(group) % 2**28
    else:
        signature, low = 0x601B, int(group) % 2**80
    return str(ipaddress.IPv6Address(0xFF12 << 112 | signature << 96 | pkey << 80 | low))


def group_mac(record: Record) -> str:
    group = ip_group(record)
    if group is None:
        return BROADCAST_MAC
    if group.version == 4:
        return (0x01005E << 24 | int(group) % 2**23).to_bytes(6, "big").hex(":")
    return (b"\x33\x33" + group.packed[-4:]).hex(":")


def vcrc_step(value: int) -> int:
    for _ in range(8):
        value = value >> 1 ^ (0xD008 if value & 1 else 0)
    return value


VCRC_TABLE = [vcrc_step(byte) for byte in range(256)]


def has_right_crcs(packet: bytes) -> bool:
    masked = bytearray(packet[:-6])
    if packet[1] & 3 == 3:
        masked[:12] = b"\xff" * 8 + bytes([masked[8] | 0x0F]) + b"\xff" * 3
        masked[15] = masked[52] = 0xFF
    else:
        masked[0] |= 0xF0
        masked[12] = 0xFF
    vcrc = 0xFFFF
    for byte in packet[:-2]:
        vcrc = vcrc >> 8 ^ VCRC_TABLE[(vcrc ^ byte) & 0xFF]
    icrc = zlib.crc32(masked)
    return packet[-6:] == icrc.to_bytes(4, "little") + (vcrc ^ 0xFFFF).to_bytes(2, "little")
