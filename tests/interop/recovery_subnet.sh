#!/bin/bash
# The subnet manager restarts, dies, moves and renumbers, loses packets and runs
# out of groups, and the cable is pulled. One driver, with no privileges left,
# lives through all of it.
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=lib/recovery.sh
. "$(dirname "$0")/lib/recovery.sh"

lid() { echo $(($(port_attr "$1" lid))); }

waits_for_a_subnet_manager() {
	start_node ours 0 2 --user nobody
	start_node spare 0 4
	goes_down ours no_subnet_manager 'no subnet manager' opensm
	goes_down spare no_subnet_manager
	stops_in_time spare
	start_sm
	start_linux
	recovers
	equals "$(ps -o user= -p "$(driver_pid ours)")" nobody
}

echoes_add_up() {
	(($(snmp ours IcmpOutEchos) - $1 == $(snmp linux IcmpInEchos) - $2)) &&
		(($(snmp twin Icmp6OutEchos) - $3 == $(snmp twin Icmp6InEchoReplies) - $4))
}

# Linux drops packets of its own while it renews a path. So its replies are not
# counted, and the round trips come from a second driver, on Linux's port.
sm_restart_loses_no_unicast() {
	local before joins
	DEVICE=vib0 start_node twin 0 3
	wait_for 60 reaches twin -W 1 fd00::2
	reaches ours 10.0.0.1
	mark_log ours
	before=("$(snmp ours IcmpOutEchos)" "$(snmp linux IcmpInEchos)"
	"$(snmp twin Icmp6OutEchos)" "$(snmp twin Icmp6InEchoReplies)")
	flood ours 10.0.0.1
	flood twin fd00::2
	wait_for 30 exceeds $((before[3] + 20)) snmp twin Icmp6InEchoReplies
	joins=$(counter vib1 sa_joins)
	restart_sm
	wait_for 60 exceeds $((joins + 3)) counter vib1 sa_joins
	wait_for 30 exceeds $(($(snmp twin Icmp6InEchoReplies) + 50)) snmp twin Icmp6InEchoReplies
	stop_floods
	echo "  $(($(snmp ours IcmpOutEchos) - before[0])) pings to Linux," \
		"$(($(snmp twin Icmp6OutEchos) - before[2])) round trips between drivers"
	wait_for 20 echoes_add_up "${before[@]}"
	stops_in_time twin
	recovers
	status_is ours '.counters.carrier_losses == 0'
}

# send_to_group GROUP [PACKETS]
send_to_group() {
	head -c "${2:-1}" /dev/zero >/run/payload
	inside ours socat -u -b 1 OPEN:/run/payload "UDP4-DATAGRAM:$1:9,so-bindtodevice=ib0"
}

known_peers_outlive_the_sm() {
	mark_log ours spare
	stop_sm
	send_to_group 239.1.0.1
	send_to_group 239.1.0.2
	send_to_group 239.1.0.3
	start_node spare 0 4
	await_status ours '.subnet_manager_silent and .state == "up"'
	complained_once ours "at LID $(lid vib0) does not answer: known peers work"
	ping_each_way unaided linux ours 0
}

a_newcomer_names_the_silent_sm() {
	goes_down spare sa_silent "at LID $(lid vib0) does not answer" sminfo
	stops_in_time spare
	start_node spare 0 4
}

sm_moves_to_our_port() {
	SM_HCA=vib1 start_sm
	await_status ours ".port.sm_lid == $(lid vib1) and (.subnet_manager_silent | not)"
	recovers
	ping_each_way unaided linux spare 0 4
}

carrier_follows_the_cable() {
	mark_log ours spare
	flood ours 10.0.0.1
	cable_pull
	goes_down ours port_down cable
	stop_floods
	stops_in_time spare
	equals "$(complaints ours | wc -l)" 1
	cable_plug
	wait_carrier ours
	recovers
}

# renumbered LINUX_LID OUR_LID: also brings the SM back to Linux's port.
renumbered() {
	stop_sm
	printf '%s 0x%04x 0x%04x\n\n' "$(port_guid vib0)" "$1" "$1" "$(port_guid vib1)" "$2" "$2" \
		>/run/lab/opensm/guid2lid
	start_sm
	equals "$(lid vib0) $(lid vib1)" "$1 $2"
	recovers
	status_is ours ".port.lid == $2 and .port.sm_lid == $1"
}

sa_packets_are_lost() {
	local timeouts
	timeouts=$(driver_status ours .counters.sa_timeouts)
	trap 'knob vib0 drop_mad_every 0; knob vib1 drop_mad_every 0' EXIT
	cable_pull
	wait_for 30 lacks_carrier ours
	knob vib1 drop_mad_every 3
	cable_plug
	wait_for 60 has_carrier linux ib0
	knob vib0 drop_mad_every 5
	recovers
	await_status ours ".counters.sa_timeouts > $timeouts"
}

is_heard_by_linux() { send_to_group "$1" && [[ -s /run/heard ]]; }

a_group_with_no_listener_costs_little() {
	local requests
	mark_log ours
	requests=$(driver_status ours .counters.sa_requests)
	for _ in {1..4}; do send_to_group 239.2.0.1 250; done
	await_status ours '.drops.no_listener > 0 and
		any(.groups[]; .mgid == "ff12:401b:ffff::f02:1" and .join == "no listener")'
	# The periodic renewal of the other groups may fall in between.
	status_is ours ".counters.sa_requests < $requests + 40"
	equals "$(complaints ours)" ''
	ip netns exec linux timeout 60 socat -u UDP4-RECV:9,ip-add-membership=239.2.0.1:ib0 CREATE:/run/heard &
	wait_for 50 is_heard_by_linux 239.2.0.1
	kill $!
}

# After the broadcast group, the partition's own groups take all 16,383 MLIDs.
no_mlids_are_left() {
	local requests started=$SECONDS
	mark_log ours
	stop_sm
	partitions 'Default=0x7fff, ipoib :' "$(seq -f 'mgid=ff12::1:%g:0' 9999)" \
		"$(seq -f 'mgid=ff12::2:%g:0' $((16382 - 9999)))" 'ALL=full;'
	requests=$(driver_status ours .counters.sa_requests)
	start_sm --sweep 0
	await_status ours 'any(.groups[]; .mgid == "ff12:601b:ffff::1" and (.join | contains("0x0100")))'
	wait_for 60 afresh linux ours 10.0.0.2
	wait_for 60 afresh ours linux 10.0.0.1
	complained_once ours '(SA status 0x0100: no resources'
	status_is ours ".state == \"up\" and .counters.sa_requests < $requests + 40 + 5 * $((SECONDS - started))"
}

groups_share_an_mlid() {
	rm /run/lab/partitions.conf
	restart_sm --consolidate_ipv6_snm_req
	await_status ours '[.groups[] | select(.listening and (.mgid | contains("::1:ff"))).mlid] |
		length > 1 and (unique | length == 1) and .[0] != null'
	recovers
}

ends_with_nothing_lost() {
	has_all_buffers ours
	status_is ours '.first_error == null'
	stops_in_time ours
	holds_nothing vib1
}

check waits_for_a_subnet_manager
check sm_restart_loses_no_unicast
check known_peers_outlive_the_sm
check a_newcomer_names_the_silent_sm
check sm_moves_to_our_port
check carrier_follows_the_cable
check only_the_peers_lid_changes renumbered 16 "$(lid vib1)"
check only_our_lid_changes renumbered 16 32
check the_lids_are_swapped renumbered 32 16
check a_group_with_no_listener_costs_little
check no_mlids_are_left
check groups_share_an_mlid
check sa_packets_are_lost
check ends_with_nothing_lost
