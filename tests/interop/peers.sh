#!/bin/bash
# Captures are played at Linux, and "doctor --peer" says why Linux is or is not reached.
# shellcheck source=diagnosis.bash
. "$(dirname "$0")/diagnosis.bash"

# play CAPTURE JQ_CONDITION
play() {
	"$IPOIB" replay "$LAB_DIR/../../pcaps/$1.pcap" --device vib1:1 --json -o /run/answers.pcap |
		tee -a "$LAB_OUT/replay.log" | jq -e "$2" >/dev/null
}

# peer STATUS ADDRESS: beside our driver.
peer() {
	wrapper=(ip netns exec ours)
	doctor "$1" --peer "$2"
}

linux_is_reached() {
	local address
	for address in 10.0.0.1 fd00::1; do
		peer 0 $address
		contains "$(finding peer_answer)" "$(port_attr vib0 gids/0 | sed 's/.*://')"
		contains "$(finding peer_mtu)" 'pings of 2044 bytes come back whole'
	done
}

# peer_is_blamed ADDRESS CHECK WORDS...
peer_is_blamed() { peer 1 "$1" && blames "${@:2}"; }

a_smaller_mtu() {
	ip -n linux link set ib0 mtu 1500
	peer_is_blamed 10.0.0.1 peer_mtu 'at most 1500' '--mtu 1500'
	peer_is_blamed fd00::1 peer_mtu 'smaller MTU'
	ip -n linux link set ib0 mtu 2044
}

another_partition() {
	ip -n linux link add ib0.8001 link ib0 up type ipoib pkey 0x8001
	ip -n linux address add 10.0.0.8/24 dev ib0.8001 metric 10
	inside linux sysctl -qw net.ipv4.conf.all.arp_ignore=1
	wait_for 60 has_carrier linux ib0.8001
	peer_is_blamed 10.0.0.8 peer_partition 'another partition, 0x8001' '--pkey 0x8001'
}

a_duplicate() {
	local gid
	ip -n linux address add 10.0.0.2/32 dev ib0
	peer_is_blamed 10.0.0.1 duplicate_address "this host's 10.0.0.2"
	forget_neighbours linux
	reaches linux -I 10.0.0.2 -W 3 10.0.0.9 || true
	wait_for 30 driver_logged ours 'duplicate address 10.0.0.2 '
	ip -n linux address delete 10.0.0.2/32 dev ib0
	for gid in "$(port_attr vib0 gids/0)" "$(port_attr vib1 gids/0)"; do
		equals "$(grep -c "duplicate address.*:${gid##*:} " "$LAB_OUT/ours.driver.log")" 1
	done
}

no_path() {
	driver_stop ours
	ip -n linux address flush dev ib0
	start_ours --pkey 0x8001
	wait_for 60 reaches ours 10.0.0.8
	partitions 'Default=0x7fff, ipoib : ALL=full;' 'Other=0x0001, ipoib : ALL=limited;'
	wait_for 60 driver_status ours '.partitions[0].pkey == "0x0001" and .state == "up"' >/dev/null
	peer_is_blamed 10.0.0.8 peer_path 'no path' full
}

partitions 'Default=0x7fff, ipoib : ALL=full;' 'Other=0x0001, ipoib : ALL=full;'
start_sm
start_linux
wait_addresses linux
# The capture's 10.0.0.2 sends three pings, and eight packets are Linux's own.
check ipv4_pings_are_answered play lab/arp-path-ping4.wire \
	'.answers.icmp == 3 and .skipped.live_sender == 8 and .live == ["10.0.0.1"]'
check ipv6_pings_are_answered play lab/ipv6-dad-nd-ping6.wire '.answers.icmp >= 2 and .answers.nd >= 1'
check a_doctor_needs_no_driver doctor 0 --device vib1 --peer 10.0.0.1

start_ours
check linux_is_reached
check no_answer peer_is_blamed 10.0.0.9 peer_answer 'no answer' ARP
check a_smaller_mtu
check another_partition
check a_duplicate
check no_path
