#!/bin/bash
# Partitions that are missing, wrong, limited or changed, as OpenSM reports them.
# Each has a driver of its own, and a child interface of Linux's ib0 as its peer.
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=lib/recovery.sh
. "$(dirname "$0")/lib/recovery.sh"

LINUX_PORT=$(port_guid vib0)
OUR_PORT=$(port_guid vib1)

# define NAME DEFINITION: sets one line of partitions.conf.
define() {
	local lines
	mapfile -t lines < <(grep -v "^$1=" /run/lab/partitions.conf)
	partitions "${lines[@]}" "$1=$2;"
}

# linux_child NETWORK PKEY: in the namespace linuxNETWORK.
linux_child() {
	ip -n linux link add link ib0 name "child$1" type ipoib pkey "$2"
	add_namespace "linux$1"
	ip -n linux link set "child$1" netns "linux$1"
	kernel_peer "linux$1" "child$1" "10.0.$1.1/24" "fd00:$1::1/64"
}

# A second driver with the same trouble shows that it stops in that state.
stops_while() {
	start_node spare 9 2 --pkey "$2"
	await_status spare ".reason == \"$1\""
	stops_in_time spare
}

a_missing_group_is_named() {
	goes_down unflagged group_missing ff12:401b:8001::ffff:ffff "\`ipoib\` flag"
	await_status unflagged '.counters.sa_refusals >= 3'
	equals "$(complaints unflagged | wc -l)" 1
	stops_while group_missing 0x8001
}

a_faster_group_shows_both_rates() {
	goes_down slow group_mismatch 'needs MTU 2048 and rate 100 Gb/s' 'has MTU 4096 and rate 40 Gb/s'
	await_status slow '.counters.sa_refusals >= 3'
	equals "$(complaints slow | wc -l)" 1
	stops_while group_mismatch 0x8002
}

a_missing_pkey_causes_no_sa_traffic() {
	goes_down late pkey_missing 'P_Key 0x8003 is not in' partitions.conf
	status_is late '.counters.sa_requests == 0'
	equals "$(complaints late | wc -l)" 1
	stops_while pkey_missing 0x8003
}

the_group_appears() {
	define Unflagged '0x0001, ipoib : ALL=full'
	linux_child 1 0x8001
	recovers linux1 unflagged 1
	driver_stop unflagged
}

# OpenSM keeps a group's parameters for as long as it runs.
the_group_is_slowed() {
	define Fast '0x0002, ipoib : ALL=full'
	restart_sm
	linux_child 2 0x8002
	recovers linux2 slow 2
	driver_stop slow
}

the_pkey_is_assigned() {
	define Late '0x0003, ipoib : ALL=full'
	linux_child 3 0x8003
	recovers linux3 late 3
}

the_pkey_is_removed_and_returns() {
	mark_log late
	define Late "0x0003, ipoib : $LINUX_PORT=full"
	goes_down late pkey_missing 0x8003
	define Late '0x0003, ipoib : ALL=full'
	recovers linux3 late 3
	driver_stop late
}

either_spelling_selects_a_limited_key() {
	local pkey
	linux_child 4 0x8123
	for pkey in 0x0123 0x8123; do
		start_node limited 4 2 --pkey $pkey
		ping_each_way afresh linux4 limited 4
		status_is limited '.partitions[0].pkey == "0x0123" and all(.groups[]; .mgid | contains("1b:8123:"))'
		[[ $pkey == 0x8123 ]] || driver_stop limited
	done
}

has_no_path() {
	fails reaches limited -W 1 10.0.4.1 &&
		status_is limited '.drops.no_path > 0 and any(.peers[]; .path | test("no path.*limited"))'
}

# Two limited members do not hear each other's ARP, so the entry is made to last.
two_limited_members_have_no_path() {
	define Limited "0x0123, ipoib : $LINUX_PORT=limited, $OUR_PORT=full"
	await_status limited '.partitions[0].pkey == "0x8123" and .state == "up"'
	ping_each_way unaided linux4 limited 4
	ip -n limited neigh change 10.0.4.1 dev ib0 nud permanent
	define Limited '0x0123, ipoib : ALL=limited'
	wait_for 60 has_no_path
}

and_work_once_one_is_full() {
	define Limited "0x0123, ipoib : $LINUX_PORT=full, $OUR_PORT=limited"
	recovers linux4 limited 4
	driver_stop limited
}

# Linux rejoins when we do, and may miss the announcement of our new queue pair.
# It then finds out by itself, which this hastens.
doubts_neighbours_soon() { inside "$1" sysctl -q net.ipv{4,6}.neigh."$2".base_reachable_time_ms=4000; }

# The default key moves aside for a new one at index 0.
a_key_that_moves_is_followed() {
	linux_child 5 0xffff
	doubts_neighbours_soon linux5 child5
	doubts_neighbours_soon linux ib0
	start_node pinned 5 2 --pkey 0xffff --mac 02:00:00:00:00:05 --user nobody
	start_node ours 0 2
	ping_each_way unaided linux5 pinned 5
	ping_each_way unaided linux ours 0
	define First '0x0005, indx0, ipoib : ALL=full'
	wait_for 60 grep -qx 0x8005 /sys/class/infiniband/vib1/ports/1/pkeys/0
	await_status pinned '.counters.carrier_losses > 0 and .state == "up" and .partitions[0].pkey == "0xffff"'
	recovers linux5 pinned 5
}

# Linux's ib0 follows too, but its IPv6 groups stay on the old key until it is restarted.
index_0_is_followed_by_default() {
	await_status ours '.partitions[0].pkey == "0x8005" and .state == "up"'
	wait_for 60 reaches linux -W 1 10.0.0.2
	ip -n linux link set ib0 down
	kernel_peer linux ib0 fd00::1/64
	recovers
}

ends_with_nothing_lost() {
	has_all_buffers ours
	has_all_buffers pinned
	driver_stop ours
	driver_stop pinned
	holds_nothing vib1
}

partitions 'Default=0x7fff, ipoib : ALL=full;' 'Unflagged=0x0001 : ALL=full;' 'Fast=0x0002, ipoib, rate=16 : ALL=full;' \
	"Limited=0x0123, ipoib : $LINUX_PORT=full, $OUR_PORT=limited;"
start_sm
start_node unflagged 1 2 --pkey 0x8001
start_node slow 2 2 --pkey 0x8002
start_node late 3 2 --pkey 0x8003 --user nobody
start_linux

check a_missing_pkey_causes_no_sa_traffic
check a_missing_group_is_named
check a_faster_group_shows_both_rates
check the_group_appears
check the_group_is_slowed
check the_pkey_is_assigned
check the_pkey_is_removed_and_returns
check either_spelling_selects_a_limited_key
check two_limited_members_have_no_path
check and_work_once_one_is_full
check a_key_that_moves_is_followed
check index_0_is_followed_by_default
check ends_with_nothing_lost
