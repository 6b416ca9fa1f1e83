#!/bin/bash
# Linux keeps reaching the host and its guest through takeovers, a crash, a failover and a move.
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=guests.bash
. "$(dirname "$0")/guests.bash"

OPTIONS=(--bridge br0 --persist --user nobody)
ADDRESSES='10.0.0.2 fd00::2 10.0.0.11 fd00::11'

all_are_reached() {
	local address
	for address in ${1:-$ADDRESSES}; do wait_for 20 reaches linux -W 1 "$address" || return; done
}

# take_over [OPTION...]: the helpers then know the successor as the driver of "ours".
take_over() {
	local old
	old=$(driver_pid ours)
	driver_start ours --takeover "${OPTIONS[@]}" "$@"
	wait_for 60 test -s "$LAB_OUT/ours.$old.exit"
	equals "$(<"$LAB_OUT/ours.$old.exit")" 0
	wait_for 10 test -s /run/ours.driver.status
	rm /run/ours.driver.status "$LAB_OUT/ours.$old.exit"
}

three_takeovers() { take_over && take_over --pool-memory file:/run/pool && take_over --pool-memory file:/run/pool; }

takeovers_lose_nothing() {
	all_are_reached
	loses_nothing linux "$ADDRESSES" three_takeovers
	transfers linux g11 fd00::11 512
}

is_refused_for_a_missing_partition() {
	fails inside ours "$IPOIB" up ib0 --takeover --pkey 0x8009 2>/run/refusal
	contains "$(</run/refusal)" 'error: for the new driver' 0x8009
}

a_silent_guest_is_found_after_a_crash() {
	kill -KILL "$(driver_pid ours)"
	driver_exits ours 137
	DEVICE=$(port_guid vib1) driver_up ours "${OPTIONS[@]}"
	all_are_reached
}

the_spare_takes_over_from_a_port_that_fails() {
	local before
	take_over --device vib0
	wait_for 30 driver_status ours '.ports[1].state == "up"' >/dev/null
	all_are_reached
	before=$(inside ours cat /sys/class/net/ib0/{address,carrier_changes})
	knob vib1 no_read 1
	all_are_reached
	equals "$(driver_status ours '"\(.device) \(.counters.port_failovers)"')" 'vib0:1 1'
	equals "$(inside ours cat /sys/class/net/ib0/{address,carrier_changes})" "$before"
	knob vib1 no_read 0
}

a_guest_that_moves_with_only_a_rarp_is_followed() {
	local mac='\x52\x54\0\0\0\x0b'
	add_namespace other
	batch other 'link add br0 up type bridge'
	start_other --bridge br0
	set_sysctl g11 net.ipv4.conf.eth0.arp_evict_nocarrier=0 net.ipv6.conf.eth0.ndisc_evict_nocarrier=0
	ip -n ours link set to11 netns other
	ip -n other link set to11 up master br0
	wait_for 20 has_carrier g11 eth0
	printf '%b' "\xff\xff\xff\xff\xff\xff$mac\x80\x35\0\x01\x08\0\x06\x04\0\x03$mac\0\0\0\0$mac\0\0\0\0" >/run/rarp
	for _ in 1 2 3 4 5; do inside g11 socat -u OPEN:/run/rarp INTERFACE:eth0; done
	all_are_reached '10.0.0.11 fd00::11'
	wait_for 20 reaches g11 -W 1 10.0.0.2
	driver_stop other
}

it_asks_for_a_restart_when_no_reload_can_open_a_returned_adapter() {
	socat -u UNIX-RECV:/run/notify OPEN:/dev/null &
	wait_for 10 test -S /run/notify
	NOTIFY_SOCKET=/run/notify take_over
	stop_sm
	timeout 60 rmmod vib
	modprobe vib
	driver_exits ours 1 60
	driver_logged ours '^error: the adapter is back, but only a restart'
}

start_sm
start_linux
# Only the drivers' own announcements can then mend a neighbour entry.
set_sysctl linux net.ipv{4,6}.neigh.ib0.delay_first_probe_time=600
add_namespace ours
batch ours 'link add br0 up address 02:00:00:00:00:02 type bridge' 'address add 10.0.0.2/24 dev br0' \
	'address add fd00::2/64 dev br0 nodad'
plug_guests 11
configure_guest 11
capture_start "$LAB_OUT/wire.pcap"
driver_up ours "${OPTIONS[@]}"

check takeovers_lose_nothing
check a_successor_that_cannot_join_changes_nothing loses_nothing linux 10.0.0.11 is_refused_for_a_missing_partition
check a_silent_guest_is_found_after_a_crash
capture_stop
check the_adapters_saw_no_misuse assert_clean vib0 vib1
check the_spare_takes_over_from_a_port_that_fails
check a_guest_that_moves_with_only_a_rarp_is_followed
check it_asks_for_a_restart_when_no_reload_can_open_a_returned_adapter
