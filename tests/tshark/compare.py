#!/usr/bin/env python3
"""Replays every capture under the given folders, there and back, and has tshark judge the results.

Each whole ARP, IPv4 and IPv6 packet must appear, in order and at its time, in the form of the other
link, with nothing newly malformed and nothing else beside it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

sys.dont_write_bytecode = True

import rules  # noqa: E402
from dissect import Record, dissect  # noqa: E402

SUFFIXES = (".pcap", ".pcapng", ".cap")
IP_MTU = 2044


class Mismatch(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Mismatch(complaint)


def require_equal(what: str, found: object, expected: object) -> None:
    require(found == expected, f"{what} is {found!r:.300}, not {expected!r:.300}")


@dataclass
class Hop:
    """Judges one conversion."""

    # The P_Key of each VLAN tag.
    vlans: dict[int, int]
    outputs: deque[Record]
    # The link address that each of the input's has been given.
    nodes: dict[str, str] = field(default_factory=dict)
    # The IP addresses of DHCP clients that are behind a router.
    routed: set[str] = field(default_factory=set)
    too_big: int = 0

    def judge(self, inputs: list[Record]) -> int:
        packets = [record for record in inputs if record.network]
        for record in packets:
            try:
                self.judge_packet(record)
            except Mismatch as mismatch:
                raise Mismatch(f"frame {record.text('frame.number')}: {mismatch}") from None
        require(not self.outputs, f"{len(self.outputs)} records do not come from the input")
        return len(packets) - self.too_big

    def judge_packet(self, before: Record) -> None:
        if len(before.packet) <= IP_MTU or before.is_infiniband:
            after = self.take(before)
            require_equal("the packet", rules.essence(after), rules.essence(before))
            self.judge_addresses_inside(before, after)
        elif "tcp_raw" in before.fields and not is_fragment(before):
            self.judge_pieces(before, "tcp")
        elif before.network == "ip" and not before.number("ip.flags.df"):
            self.judge_pieces(before, "ip")
        else:
            self.too_big += 1

    def take(self, before: Record) -> Record:
        require(self.outputs, "it is missing from the output")
        after = self.outputs.popleft()
        require_equal("the time", after.text("frame.time_epoch"), before.text("frame.time_epoch"))
        require_equal("the protocol", after.network, before.network)
        require(after.is_infiniband != before.is_infiniband, "it is on the same kind of link")
        # tshark has not looked into a message of several packets, nor past a first fragment.
        if before.number("infiniband.bth.opcode") != 2 and not is_fragment(after):
            require_equal("what is newly wrong", after.faults - before.faults, set())
        if after.is_infiniband:
            self.judge_infiniband(before, after)
        else:
            self.judge_ethernet(before, after)
        return after

    def judge_pieces(self, before: Record, layer: str) -> None:
        """The payloads of the segments or fragments must add up to the original's."""

        def payload(record: Record) -> bytes:
            start = record.offset(layer) - record.offset(record.network)
            return record.packet[start + int(record.text(f"{layer}.hdr_len")) :]

        def position(record: Record) -> int:
            if layer == "tcp":
                start = record.offset("tcp")
                return int.from_bytes(record.frame[start + 4 : start + 8], "big")
            return int.from_bytes(record.packet[6:8], "big") % 2**13 * 8

        whole, joined = payload(before), b""
        while len(joined) < len(whole):
            piece = self.take(before)
            require(len(piece.packet) <= IP_MTU, "a piece exceeds the MTU")
            require_equal("a piece's checksum", piece.text(f"{layer}.checksum.status"), "1")
            require_equal("an offset", (position(piece) - position(before)) % 2**32, len(joined))
            joined += payload(piece)
        require(joined == whole, "the pieces do not add up to it")

    def judge_infiniband(self, before: Record, after: Record) -> None:
        pkey = self.vlans.get(before.number("vlan.id") or 0, 0xFFFF)
        gid = after.text("infiniband.grh.dgid") or after.text("ipoib.dgid")
        is_group = gid.startswith("ff")
        if rules.ip_group(after) or rules.is_broadcast(before):
            require(is_group, "it is not sent to a group")
        elif "eth.dst" in before.fields and not rules.is_local_dhcp(before):
            require_equal("whether it goes to a group", is_group, before.text("eth.dst.ig") == "1")
        if is_group:
            require_equal("the MGID", gid, rules.mgid(after, pkey))
        if "infiniband" not in after.protocols:
            return
        require(rules.has_right_crcs(after.frame), "the ICRC or the VCRC is wrong")
        require_equal("the P_Key", after.number("infiniband.bth.p_key"), pkey)
        to = after.number("infiniband.bth.destqp")
        require_equal("whether the QPN is multicast's", to == 0xFFFFFF, is_group)
        self.same_node(pkey, before.text("eth.src"), str(after.number("infiniband.deth.srcqp")))
        if not is_group:
            self.same_node(pkey, before.text("eth.dst"), str(to))
        if before.network == "arp":
            qpn = int.from_bytes(after.packet[9:12], "big")
            self.same_node(pkey, before.text("arp.src.hw_mac"), str(qpn))

    def judge_ethernet(self, before: Record, after: Record) -> None:
        if rules.ip_group(after) or (rules.is_broadcast(before) and not rules.is_local_dhcp(before)):
            require_equal("the destination", after.text("eth.dst"), rules.group_mac(after))
        require_equal("the source's group bit", after.text("eth.src.ig"), "0")
        if "infiniband.deth" not in before.fields:
            return
        pkey = int(before.text("infiniband.bth.p_key")) | 0x8000
        tag = next((tag for tag, mapped in self.vlans.items() if mapped == pkey), None)
        require_equal("the VLAN", after.number("vlan.id"), tag)
        source = before.text("infiniband.lrh.slid"), before.number("infiniband.deth.srcqp")
        to = before.text("infiniband.lrh.dlid"), before.number("infiniband.bth.destqp")
        self.same_node(pkey, str(source), after.text("eth.src"))
        if to[1] != 0xFFFFFF and not rules.is_local_dhcp(before):
            self.same_node(pkey, str(to), after.text("eth.dst"))

    def judge_addresses_inside(self, before: Record, after: Record) -> None:
        if after.network == "arp":
            form = after.number("arp.hw.type"), after.number("arp.hw.size")
            require_equal("ARP's hardware", form, (32, 20) if after.is_infiniband else (1, 6))
        elif rules.is_discovery(after):
            sizes = {len(option) for option in rules.nd_options(after) if option[0] in (1, 2)}
            require(sizes <= {24 if after.is_infiniband else 8}, "an ND option is not translated")
        elif rules.is_routed_dhcp_request(before):
            self.routed.add(before.text("ip.src"))
            require_equal("a routed DHCP request", after.packet, before.packet)
        elif rules.is_local_dhcp(before) and before.text("ip.dst") in self.routed:
            require_equal("the reply to a routed DHCP request", after.packet, before.packet)
        elif rules.is_local_dhcp(after) and before.text("dhcp.ip.relay") == "0.0.0.0":
            form = after.number("dhcp.hw.type"), after.number("dhcp.hw.len")
            require_equal("DHCP's hardware", form, (32, 0) if after.is_infiniband else (1, 6))
            if after.is_infiniband and after.number("dhcp.type") == 1:
                require("61" in after.fields["dhcp.option.type"], "there is no client identifier")

    def same_node(self, pkey: int, before: str, after: str) -> None:
        if before not in ("", "00:00:00:00:00:00"):
            known = self.nodes.setdefault(f"{pkey} {before}", after)
            require_equal(f"the address of {before}", after, known)


def is_fragment(record: Record) -> bool:
    is_ipv4_fragment = record.network == "ip" and int.from_bytes(record.packet[6:8], "big") % 2**14
    return bool(is_ipv4_fragment) or "ipv6.fraghdr" in record.protocols


@dataclass
class Trial:
    """Takes one capture through every conversion."""

    ipoib: Path
    scratch: Path
    vlans: dict[int, int]

    def convert(self, source: Path, inputs: list[Record], form: str) -> tuple[Path, list[Record]]:
        # The trip through link type 242 also tries gzip, written and read.
        output = self.scratch / f"{source.name}.{form}.pcap{'.gz' if form == 'ipoib' else ''}"
        command = [str(self.ipoib), "replay", str(source), "-o", str(output), "--json"]
        command += [] if form == "ethernet" else ["--format", form]
        command += [f"--vlan={tag}={pkey:#x}" for tag, pkey in self.vlans.items()]
        results = []
        for _ in range(2):
            run = subprocess.run(command, capture_output=True, text=True, check=False)
            require(run.returncode == 0, f"to {form}: {run.stderr.strip()}")
            results.append(output.read_bytes())
        outputs, summary = dissect(output), json.loads(run.stdout)
        try:
            require(results[0] == results[1], "two runs wrote different bytes")
            hop = Hop(self.vlans, deque(outputs))
            whole = hop.judge(inputs)
            require_equal("the damage", summary["damage"], None)
            require_equal("read", summary["read"], len(inputs))
            require_equal("written", summary["written"], len(outputs))
            require(summary["converted"] >= whole, "too few records are counted as converted")
            counted = summary["converted"] + sum(summary["skipped"].values())
            require_equal("converted + skipped", counted, len(inputs))
            require(summary["skipped"].get("too_big", 0) >= hop.too_big, "too_big is too low")
        except Mismatch as mismatch:
            raise Mismatch(f"{source.name} to {form}: {mismatch}; {summary}") from None
        return output, outputs


def check(ipoib: Path, capture: Path) -> str:
    inputs = dissect(capture)
    tags = {record.number("vlan.id") for record in inputs if record.network}
    vlans = {tag: 0x8000 | tag for tag in tags if tag}
    is_infiniband = any(record.is_infiniband for record in inputs)
    trips = [("ethernet", "erf")] if is_infiniband else [("erf", "ethernet"), ("ipoib", "ethernet")]
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(ipoib, Path(scratch), vlans)
        for there, back in trips:
            trial.convert(*trial.convert(capture, inputs, there), back)
    note = f"{sum(bool(record.network) for record in inputs)} packets in {len(inputs)} records"
    # An adapter's own CRCs show that the rule by which ours are judged is the right one.
    real = [record for record in inputs if "infiniband" in record.protocols]
    real = [record for record in real if record.number("infiniband.invariant.crc")]
    agreeing = sum(rules.has_right_crcs(record.frame) for record in real)
    require_equal("the number of the input's CRCs that follow the rule", agreeing, len(real))
    return note + (f"; the CRCs of {agreeing} follow the rule" if real else "")


def captures(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        yield from (file for file in files if file.name.removesuffix(".gz").endswith(SUFFIXES))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="folders of captures, or captures")
    parser.add_argument("--ipoib", type=Path, help="the binary (default: build it with cargo)")
    arguments = parser.parse_args()
    files = list(captures(arguments.folders))
    if not files:
        parser.error(f"found no file named *{', *'.join(SUFFIXES)}")
    ipoib, failures = arguments.ipoib or build(), 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for capture, result in [(file, pool.submit(check, ipoib, file)) for file in files]:
            try:
                print(f"ok    {capture}: {result.result()}", flush=True)
            except (Mismatch, ValueError) as failure:
                print(f"FAIL  {capture}: {failure}", flush=True)
                failures += 1
    print(f"{len(files) - failures} of {len(files)} captures agree with tshark")
    return 1 if failures else 0


def build() -> Path:
    command = ["cargo", "build", "--bin", "ipoib", "--message-format", "json-render-diagnostics"]
    run = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True)
    built = (json.loads(line).get("executable") for line in run.stdout.splitlines())
    return Path(next(filter(None, built)))


if __name__ == "__main__":
    sys.exit(main())
