#!/bin/bash
# Records the connected-mode and partition captures of pcaps/lab again:
#
#     tests/lab/lab run --out DIRECTORY pcaps/record-lab.sh
set -e
# shellcheck source=/dev/null
. "$LAB_DIR/functions.sh"

ping_from_a() { ip netns exec a ping -n -W 20 "$@"; }
has_pkey() { grep -qx 0x8001 /sys/class/infiniband/"$1"/ports/1/pkeys/*; }

start_sm
partitions 'Default=0x7fff, ipoib : ALL=full;' 'Storage=0x0001, ipoib, mtu=5 : ALL=full;'
for port in 0 1; do
    wait_for 30 has_pkey "vib$port"
    ip link add link "ib$port" name "ib$port.8001" type ipoib pkey 0x8001
    ip link set "ib$port" type ipoib mode connected
    ip link set "ib$port" mtu 65520
done
kernel_peer a ib0 10.0.0.1/24 fd00::1/64
kernel_peer b ib1 10.0.0.2/24 fd00::2/64

capture_start "$LAB_OUT/connected-mode.wire.pcap"
ip netns exec a tcpdump -Z root -U --immediate-mode -i any -y LINUX_SLL2 \
    -w "$LAB_OUT/connected-mode.any.pcap" 2>/run/tcpdump.log &
tcpdump=$!
wait_for 30 grep -q listening /run/tcpdump.log
ping_from_a -c 2 10.0.0.2
ping_from_a -c 1 -s 20000 10.0.0.2
ping_from_a -c 1 -s 9000 fd00::2
sleep 1
kill "$tcpdump"
wait "$tcpdump"
capture_stop

kernel_peer a ib0.8001 10.0.1.1/24
kernel_peer b ib1.8001 10.0.1.2/24
capture_start "$LAB_OUT/partition-mtu4096.wire.pcap"
ping_from_a -c 1 10.0.1.2
ping_from_a -c 1 -s 4064 -M "do" 10.0.1.2
ping_from_a -c 1 10.0.0.2
capture_stop
