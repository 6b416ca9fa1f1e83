#!/bin/bash
# Unicast and multicast between our TAP and Linux's ib0, and the promise about memory.
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"

# first_ping FROM_NETNS ADDRESS: neither side's kernel, nor the driver, knows the other.
first_ping() {
	forget_neighbours linux
	start_ours
	reaches "$1" "$2"
	driver_stop ours
}

# pings_of_size IP_BYTES [PING_OPTION...]
pings_of_size() {
	local size=$1
	shift
	reaches ours "$@" -s $((size - 28)) 10.0.0.1
	reaches linux "$@" -s $((size - 28)) 10.0.0.2
	reaches ours "$@" -s $((size - 48)) fd00::1
	reaches linux "$@" -s $((size - 48)) fd00::2
}

has_mtu() { contains "$(ip -n "$1" link show "$2")" " mtu $3 "; }

link_local_address() { ip -j -n "$1" -6 address show ib0 scope link | jq -er '[.[].addr_info[].local // empty][0]'; }

link_local_addresses_work() {
	reaches ours "$(link_local_address linux)%ib0"
	reaches linux "$(link_local_address ours)%ib0"
}

sends_until_heard() {
	echo hello | inside "$1" socat -u - "$2"
	sleep 0.2
	[[ -s /run/heard ]]
}

# group_is_heard FROM_NETNS TO_NETNS LISTEN_ADDRESS SEND_ADDRESS, as socat writes them
group_is_heard() {
	rm -f /run/heard
	ip netns exec "$2" timeout 60 socat -u "$3" CREATE:/run/heard &
	wait_for 30 sends_until_heard "$1" "$4"
	kill $!
	equals "$(head -n 1 /run/heard)" hello
}

# multicast_ipv4 FROM_NETNS TO_NETNS NUMBER
multicast_ipv4() {
	group_is_heard "$1" "$2" "UDP4-RECV:9,reuseaddr,ip-add-membership=239.129.2.$3:ib0" \
		"UDP4-DATAGRAM:239.129.2.$3:9,so-bindtodevice=ib0"
}

multicast_ipv6() {
	group_is_heard "$1" "$2" "UDP6-RECV:9,reuseaddr,ipv6-join-group=[ff05::1:2:3:$3]:ib0" \
		"UDP6-DATAGRAM:[ff05::1:2:3:$3]:9,so-bindtodevice=ib0"
}

broadcast() { group_is_heard "$1" "$2" UDP4-RECV:9,reuseaddr UDP4-DATAGRAM:10.0.0.255:9,broadcast; }

tcp_both_ways() {
	transfers ours linux 10.0.0.1 "$1"
	transfers linux ours 10.0.0.2 "$1"
	transfers ours linux fd00::1 "$1"
	transfers linux ours fd00::2 "$1"
}

only_the_pools_are_registered() {
	equals "$(counter vib1 mrs_registered)" "$registered_at_carrier"
	equals "$(counter vib1 live_mrs)" 2
	equals "$(counter vib1 mrs_remote_access)" 0
}

nothing_is_sent_inline() {
	(($(counter vib1 user_sends) > 1000))
	equals "$(counter vib1 inline_sends)" 0
}

descriptors_close_on_exec() {
	local process descriptor flags found=0
	process=/proc/$(driver_pid ours)
	for descriptor in "$process"/fd/*; do
		[[ $(readlink "$descriptor") == *infiniband* ]] || continue
		flags=$(sed -n 's/^flags:\s*//p' "$process/fdinfo/${descriptor##*/}")
		((flags & 02000000))
		found=$((found + 1))
	done
	equals $found 4
}

the_plain_tap_works() {
	start_ours --no-offload
	wait_reachable
	tcp_both_ways 512
	driver_stop ours
}

# It sends by UD, because our link address does not offer connected mode.
linux_in_connected_mode_reaches_us() {
	start_ours
	ipoib_mode linux ib0 connected
	ip -n linux link set ib0 mtu 65520
	forget_neighbours linux ours
	wait_reachable
	tcp_both_ways 512
	ipoib_mode linux ib0 datagram
	driver_stop ours
}

a_4096_partition_gives_4092() {
	ip -n linux link add link ib0 name ib0.8001 type ipoib pkey 0x8001
	ip -n linux address flush dev ib0 scope global
	kernel_peer linux ib0.8001 10.0.0.1/24 fd00::1/64
	start_ours --pkey 0x8001
	has_mtu ours ib0 4092
	wait_reachable
	pings_of_size 4092 -M 'do'
	tcp_both_ways 512
	driver_stop ours
}

partitions 'Default=0x7fff, ipoib : ALL=full;' 'Big=0x0001, ipoib, mtu=5 : ALL=full;'
start_sm
start_linux
wait_addresses linux
capture_start "$LAB_OUT/wire.pcap"

check first_ipv4_ping_from_us first_ping ours 10.0.0.1
check first_ipv4_ping_from_linux first_ping linux 10.0.0.2
check first_ipv6_ping_from_us first_ping ours fd00::1
check first_ipv6_ping_from_linux first_ping linux fd00::2

start_ours
registered_at_carrier=$(counter vib1 mrs_registered)
check peers_learn_the_new_queue_pair wait_reachable 10
check the_mtu_is_2044 has_mtu ours ib0 2044
check pings_at_full_mtu pings_of_size 2044 -M 'do'
check fragmented_pings pings_of_size 10000
check link_local_addresses_work
check broadcast_to_linux broadcast ours linux
check broadcast_from_linux broadcast linux ours
check ipv4_multicast_to_linux multicast_ipv4 ours linux 1
check ipv4_multicast_from_linux multicast_ipv4 linux ours 2
check ipv6_multicast_to_linux multicast_ipv6 ours linux 1
check ipv6_multicast_from_linux multicast_ipv6 linux ours 2
check short_tcp_transfers tcp_both_ways 256
capture_stop

check long_tcp_transfers tcp_both_ways 4096
check only_the_pools_are_registered
check nothing_is_sent_inline
check descriptors_close_on_exec
check sigterm_ends_the_driver driver_stop ours
check everything_is_released holds_nothing vib1
check the_plain_tap_works
check linux_in_connected_mode_reaches_us
check a_4096_partition_gives_4092
check the_adapters_saw_no_misuse assert_clean vib0 vib1

ours="infiniband.lrh.slid == $(($(port_attr vib1 lid)))"
check_wire our_arp_is_infiniband wire some "$ours && arp.hw.type == 32 && arp.hw.size == 20"
check_wire our_nd_options_have_24_bytes wire some "$ours && icmpv6.type == 136 && icmpv6.opt.length == 3"
check_wire no_ethernet_address_leaks wire none \
	'arp.hw.type == 1 || (icmpv6.opt.type in {1, 2} && icmpv6.opt.length != 3)'
check_wire the_group_keeps_28_bits wire some "$ours && udp && infiniband.grh.dgid == ff12:401b:ffff::f81:201"
