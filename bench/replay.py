#!/usr/bin/env python3
"""Times `ipoib replay` beside `editcap` copying the same file, and measures its peak memory.

Needs editcap, GNU time, and room for three times the size in the scratch directory.
"""

import argparse
import itertools
import random
import statistics
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

# Frame lengths. The first is the simple IMIX, and the last is the worst case.
MIXES = {"imix": [60] * 7 + [590] * 4 + [1514], "1514": [1514], "60": [60]}


class Cost(NamedTuple):
    wall: float
    cpu: float
    memory_mib: float


def udp_frame(source: int, destination: int, length: int, noise: random.Random) -> bytes:
    addresses = struct.pack(">II", 0x0A000001 + source, 0x0A000001 + destination)
    header = struct.pack(">HHIBB", 0x4500, length - 14, 0x4000, 64, 17)
    checksum = -sum(struct.unpack(">9H", header + addresses)) % 0xFFFF
    ethernet = struct.pack(">HIHIH", 0x0200, destination, 0x0200, source, 0x0800)
    udp = struct.pack(">4H", 5001, 5001, length - 34, 0) + noise.randbytes(length - 42)
    return ethernet + header + struct.pack(">H", checksum) + addresses + udp


def generate(path: Path, size: int, stations: int, lengths: list[int]) -> None:
    """Every station sends in turn, to one picked at random, so that no cache helps."""
    noise = random.Random(0)
    frames = [
        udp_frame(turn % stations, noise.randrange(stations), noise.choice(lengths), noise)
        for turn in range(max(3 * stations, 10_000))
    ]
    with path.open("wb") as file:
        written = file.write(struct.pack("<IHHIIII", 0xA1B2C3D4, 2, 4, 0, 0, 262144, 1))
        for tick, frame in enumerate(itertools.cycle(frames)):
            if written >= size:
                return
            time = divmod(1_700_000_000_000_000 + 10 * tick, 1_000_000)
            written += file.write(struct.pack("<4I", *time, len(frame), len(frame)) + frame)


def measure(command: list[str | Path], output: Path) -> Cost:
    output.unlink(missing_ok=True)
    timed: list[str | Path] = ["time", "-f", "%e %U %S %M", *command, output]
    run = subprocess.run(timed, capture_output=True, text=True, check=True)
    if "skipped" in run.stdout:
        raise SystemExit(f"not everything was converted:\n{run.stdout}")
    wall, user, system, kib = map(float, run.stderr.split()[-4:])
    return Cost(wall, user + system, kib / 1024)


def compare(name: str, ipoib: Path, source: Path, output: Path, runs: int) -> None:
    pairs = [
        (
            measure(["editcap", "-F", "nsecpcap", source], output),
            measure([ipoib, "replay", source, "-o"], output),
        )
        for _ in range(runs)
    ]
    theirs, ours = (Cost(*map(statistics.median, zip(*costs))) for costs in zip(*pairs))
    print(
        f"| {name} | {source.stat().st_size / 1e6:.0f} MB"
        f" | {ours.wall:.2f} / {theirs.wall:.2f} s = {ours.wall / theirs.wall:.2f}"
        f" | {ours.cpu:.2f} / {theirs.cpu:.2f} s = {ours.cpu / theirs.cpu:.2f}"
        f" | {max(cost.memory_mib for _, cost in pairs):.1f} MiB |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ipoib", type=Path, default=Path("target/release/ipoib"))
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--stations", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3, help="the median is shown")
    parser.add_argument("--mix", choices=MIXES, action="append", help="default: all")
    parser.add_argument("--scratch", type=Path, help="default: the temporary directory")
    arguments = parser.parse_args()
    print("| Input | Size | Wall time, replay / editcap | CPU time | Peak memory |")
    print("|---|--:|--:|--:|--:|")
    for mix in arguments.mix or MIXES:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            ethernet, erf, back = (Path(scratch, name) for name in ("ethernet", "erf", "back"))
            generate(ethernet, arguments.megabytes * 10**6, arguments.stations, MIXES[mix])
            compare(f"Ethernet, {mix}", arguments.ipoib, ethernet, erf, arguments.runs)
            ethernet.unlink()
            compare(f"ERF, {mix}", arguments.ipoib, erf, back, arguments.runs)


if __name__ == "__main__":
    main()
