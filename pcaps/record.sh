#!/bin/bash
# Records pcaps/tap again. Needs root, tcpdump, dnsmasq, dhclient, dhcpcd, udhcpc and python3.
#
# A client and a server each have a TAP in a network namespace of their own, with a relay between
# the two. No part of ipoib takes part, so the recordings are independent of it.
set -euo pipefail

if [[ ${1:-} != --isolated ]]; then
    exec unshare --net --mount --uts --pid --fork --mount-proc "$0" --isolated
fi
cd "$(dirname "$0")/tap"
hostname client
for directory in /run /var/lib; do mount -t tmpfs none "$directory"; done
mkdir /var/lib/dhcpcd

server() { ip netns exec server "$@"; }

wait_until() {
    for _ in $(seq 200); do
        if "$@" &>/dev/null; then return; fi
        sleep 0.05
    done
    echo "gave up waiting for: $*" >&2
    return 1
}

# connect OFFLOADS: makes both TAPs afresh. OFFLOADS is the argument of TUNSETOFFLOAD.
connect() {
    python3 - "$1" <<'PYTHON' &
import fcntl, os, select, struct, sys

TUNSETIFF, TUNSETOFFLOAD, TAP_WITH_VIRTIO_HEADER = 0x400454CA, 0x400454D0, 0x5002
taps = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
for tap, name in zip(taps, (b"tap0", b"tap1")):
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name, TAP_WITH_VIRTIO_HEADER))
    fcntl.ioctl(tap, TUNSETOFFLOAD, int(sys.argv[1]))
while True:
    for tap in select.select(taps, [], [])[0]:
        os.write(taps[1 - taps.index(tap)], os.read(tap, 1 << 17))
PYTHON
    relay=$!
    wait_until ip link show tap1
    ip netns add server
    ip link set tap1 netns server
    server sysctl -qw net.ipv6.conf.tap1.disable_ipv6=1
    sysctl -qw net.ipv6.conf.tap0.disable_ipv6=1
    server ip link set tap1 address 02:00:00:00:00:01 up
    ip link set tap0 address 02:00:00:00:00:02 up
    server ip address add 192.0.2.1/24 broadcast + dev tap1
}

# record NAME OFFLOADS COMMAND...
record() {
    connect "$2"
    tcpdump -Z root -U --immediate-mode -B 16384 -i tap0 -w "$1.pcap" 2>/run/tcpdump.log &
    local tcpdump=$!
    wait_until grep -q listening /run/tcpdump.log
    "${@:3}"
    sleep 0.5
    kill "$tcpdump" && wait "$tcpdump"
    ip netns pids server | xargs -r kill
    kill "$relay"
    wait "$relay" || true
    ip netns delete server
    rm -f /run/tcpdump.log /run/leases
}

serve() {
    server dnsmasq --conf-file=/dev/null --user=root --port=0 --no-ping --interface=tap1 \
        --dhcp-leasefile=/run/leases "$@"
}

dhcp() {
    serve --dhcp-range=192.0.2.100,192.0.2.199,1h
    "$@"
}

with_dhclient() {
    local options=(-cf /dev/null -sf /bin/true -lf /run/dhclient.leases tap0)
    dhclient -1 "${options[@]}"
    ip address add "$(cut -d ' ' -f 3 /run/leases)/24" dev tap0
    dhclient -r "${options[@]}"
}

with_dhcpcd() {
    dhcpcd -4 --oneshot --nobackground --config /dev/null --script /bin/true --duid=ll tap0
}

ipv4() {
    ip address add 192.0.2.2/24 broadcast + dev tap0
    ip address add 239.1.2.3/32 dev tap0 autojoin
    busybox ping -c 2 -i 0.2 192.0.2.1
    busybox ping -c 1 -s 3000 192.0.2.1
    for destination in 192.0.2.255 239.1.2.3; do
        server busybox ping -c 1 -W 1 -I tap1 "$destination" || true
    done
    ip address delete 239.1.2.3/32 dev tap0
}

ipv6() {
    server sysctl -qw net.ipv6.conf.tap1.disable_ipv6=0
    server ip address add 2001:db8::1/64 dev tap1
    sleep 3
    serve --enable-ra --dhcp-range=2001:db8::,ra-only
    sysctl -qw net.ipv6.conf.tap0.disable_ipv6=0
    sleep 6
    busybox ping -6 -c 2 -i 0.2 2001:db8::1
    busybox ping -6 -c 1 -I tap0 ff02::1
}

tcp() {
    ip address add 192.0.2.2/24 dev tap0
    server busybox nc -l -p 5001 -e dd of=/dev/null &
    sleep 0.5
    seq 6000 >/run/numbers
    busybox nc 192.0.2.1 5001 -e dd if=/run/numbers bs=64k
}

jumbo() {
    ip link set tap0 mtu 9000
    server ip link set tap1 mtu 9000
    ip address add 192.0.2.2/24 dev tap0
    busybox ping -c 1 -s 4000 192.0.2.1
}

record dhclient 0 dhcp with_dhclient
record dhcpcd 0 dhcp with_dhcpcd
record udhcpc 0 dhcp udhcpc -f -q -n -s /bin/true -i tap0
record udhcpc-offload 7 dhcp udhcpc -f -q -n -s /bin/true -i tap0
record ipv4 0 ipv4
record ipv6 0 ipv6
record tcp-offload 7 tcp
record jumbo 0 jumbo
