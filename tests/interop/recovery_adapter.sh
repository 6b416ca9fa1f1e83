#!/bin/bash
# The driver restarts, shares its port with Linux's ib1, and meets an adapter
# that is slow, fails sends, or disappears.
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=lib/recovery.sh
. "$(dirname "$0")/lib/recovery.sh"

ADDRESSES=(10.0.0.2 fd00::2 10.0.0.22 fd00::22)

our_qpn() { driver_status ours '.stations[0].qpn'; }

start_with_added_addresses() {
	start_ours
	ip -n ours address add 10.0.0.22/24 dev ib0
	ip -n ours address add fd00::22/64 dev ib0
}

# linux_has_qpn QPN: for all our addresses.
linux_has_qpn() {
	local address entries octets
	printf -v octets '00:%02x:%02x:%02x' $(($1 >> 16)) $(($1 >> 8 & 255)) $(($1 & 255))
	entries=$'\n'$(ip -n linux neigh show dev ib0)
	for address in "${ADDRESSES[@]}"; do
		[[ $entries == *$'\n'"$address lladdr $octets:"* ]] || return
	done
}

# linux_probes_after SECONDS
linux_probes_after() { inside linux sysctl -q net.ipv{4,6}.neigh.ib0.delay_first_probe_time="$1"; }

# Linux sends us nothing meanwhile, not even a probe, so it learns only from announcements.
# restart_is_announced SIGNAL STATUS
restart_is_announced() {
	local old new address
	for address in "${ADDRESSES[@]}"; do wait_for 60 reaches linux -W 1 "$address"; done
	old=$(our_qpn)
	linux_has_qpn "$old"
	kill "-$1" "$(driver_pid ours)"
	driver_exits ours "$2"
	start_with_added_addresses
	new=$(our_qpn)
	((new != old))
	wait_for 30 linux_has_qpn "$new"
	for address in "${ADDRESSES[@]}"; do reaches linux "$address"; done
}

linux_shares_our_port() {
	kernel_peer sharer ib1 10.0.0.3/24 fd00::3/64
	start_node spare 0 4
	wait_for 60 reaches ours -W 1 10.0.0.3
	wait_for 60 reaches ours -W 1 fd00::3
}

linux_outlives_us() {
	wait_for 60 reaches linux -W 1 fd00::4
	stops_in_time spare
	ping_each_way afresh linux sharer 0 3
}

# Its leave ends the whole port's membership, and nothing tells us.
we_outlive_linux() {
	local leaves started
	leaves=$(counter vib1 sa_leaves)
	started=$SECONDS
	ip -n sharer link set ib1 down
	wait_for 30 exceeds $((leaves + 2)) counter vib1 sa_leaves
	ping_each_way afresh linux ours 0
	echo "  back after $((SECONDS - started)) s"
	((SECONDS - started <= 60)) || return "$TIMED_OUT"
}

# A buffer reused, or an address handle destroyed, before its send is read would show.
a_slow_adapter_corrupts_nothing() {
	knob vib1 send_delay_ms 30
	transfers ours linux 10.0.0.1 512
	equals "$(snmp linux TcpInCsumErrors)" 0
	knob vib1 send_delay_ms 500
	flood ours 10.0.0.1
	await_status ours '.pools.send.posted > 1'
	cable_pull
	wait_for 30 lacks_carrier ours
	stop_floods
	knob vib1 send_delay_ms 30
	cable_plug
	ping_each_way afresh linux ours 0
	has_all_buffers ours
}

stops_with_sends_stuck() {
	knob vib1 send_delay_ms 60000
	flood ours 10.0.0.1
	await_status ours '.pools.send.posted > 1'
	stop_floods
	stops_in_time ours
	start_node spare 0 4
	await_status spare '.reason == "probing"'
	stops_in_time spare
	holds_nothing vib1
}

# The delay lets sends queue up behind the one that fails.
the_first_error_is_reported_and_the_rest_counted() {
	knob vib1 send_delay_ms 100
	start_ours
	ping_each_way unaided linux ours 0
	our_qpn >/run/qpn
	mark_log ours
	flood ours -l 8 10.0.0.1
	await_status ours '.pools.send.posted > 4'
	knob vib1 no_read 1
	goes_down ours dma_fault 'cannot read this memory'
	await_status ours '.drops.send_error > 0 and .counters.flush_errors > 0 and .counters.queue_restarts > 0'
	[[ $(complaints ours) =~ ^error:\ (send\ in\ slot\ [0-9]+\ failed:\ local\ protection\ error\ [^\;]+) ]]
	equals "$(driver_status ours .first_error)" "${BASH_REMATCH[1]}"
	contains "${BASH_REMATCH[1]}" 'cannot access the buffer'
	equals "$(complaints ours | wc -l)" 2
}

# The adapter's count includes the probe's sends.
the_queue_comes_back_with_every_buffer() {
	knob vib1 no_read 0
	knob vib1 send_delay_ms 0
	recovers
	has_all_buffers ours
	equals "$(our_qpn)" "$(</run/qpn)"
	status_is ours ".drops.send_error < $(counter vib1 protection_errors) and
		.drops.flushed == .counters.flush_errors and .counters.carrier_losses == 1"
}

# a_late_fault_is_found_and_heals KNOB VALUE REASON WORDS
a_late_fault_is_found_and_heals() {
	mark_log ours
	knob vib1 "$1" "$2"
	forget_neighbours linux ours
	flood ours 10.0.0.1
	goes_down ours "$3" "$4"
	stop_floods
	knob vib1 "$1" 0
	wait_carrier ours
	ping_each_way afresh linux ours 0
	has_all_buffers ours
	equals "$(our_qpn)" "$(</run/qpn)"
}

the_adapter_disappears() {
	local netns
	start_node spare 0 4
	start_node unprivileged 0 5 --user nobody
	wait_carrier spare
	wait_for 60 reaches unprivileged -W 1 10.0.0.1
	mark_log ours unprivileged
	flood ours 10.0.0.1
	flood unprivileged 10.0.0.1
	# Or else its leaves, unanswered, would hold up the removal.
	ip -n linux link set ib0 down
	stop_sm
	timeout 60 rmmod vib
	stop_floods
	for netns in ours unprivileged; do
		goes_down $netns adapter removed
		# The calls that fail on the way are no news of their own.
		fails grep -E '^error|replacing queue pair|no queue pair' <(complaints $netns)
	done
	stops_in_time spare
}

it_returns_with_too_small_an_mtu() {
	modprobe vib mtu=2048
	partitions 'Default=0x7fff, ipoib, mtu=5 : ALL=full;'
	start_sm
	goes_down ours group_mismatch 'needs MTU 4096' 'has MTU 2048'
}

and_works_once_the_group_fits() {
	partitions 'Default=0x7fff, ipoib : ALL=full;'
	restart_sm
	start_linux
	recovers
	status_is ours '.counters.adapter_reopens == 1'
}

# The change of mode stands in for a udev rule.
an_unprivileged_driver_needs_access_to_the_new_device() {
	goes_down unprivileged adapter /dev/infiniband/umad udev
	chmod 666 /dev/infiniband/umad*
	recovers linux unprivileged 0 5
}

ends_with_nothing_lost() {
	has_all_buffers ours
	driver_stop ours
	driver_stop unprivileged
	holds_nothing vib1
	assert_clean vib1
}

start_sm
start_linux
start_with_added_addresses

linux_probes_after 600
check a_restart_is_announced restart_is_announced TERM 0
check a_restart_after_a_crash_is_announced restart_is_announced KILL 137
linux_probes_after 5
forget_neighbours linux
check linux_shares_our_port
check linux_outlives_us
check we_outlive_linux
check a_slow_adapter_corrupts_nothing
check stops_with_sends_stuck
check the_adapters_saw_no_misuse assert_clean vib0 vib1
check the_first_error_is_reported_and_the_rest_counted
check the_queue_comes_back_with_every_buffer
check lost_writes_are_found a_late_fault_is_found_and_heals lost_writes 1 dma_fault coherent
check a_stuck_queue_is_found a_late_fault_is_found_and_heals send_delay_ms 600000 send_queue_stuck reset
check the_adapter_disappears
check it_returns_with_too_small_an_mtu
check and_works_once_the_group_fits
check an_unprivileged_driver_needs_access_to_the_new_device
check ends_with_nothing_lost
