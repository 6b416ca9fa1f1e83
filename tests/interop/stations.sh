#!/bin/bash
# Macvlans, ageing, the station limit, and 64 guests within the usual limit on locked memory.
# packages: fping udhcpc dnsmasq-base
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=guests.bash
. "$(dirname "$0")/guests.bash"

CAP_IPC_LOCK=14
CROWD=({101..164})

# From here on the driver has the limit of an ordinary service.
cat >/run/limited <<SCRIPT
#!/bin/sh
ulimit -l 8192
exec setpriv --bounding-set -ipc_lock '$IPOIB' "\$@"
SCRIPT
chmod +x /run/limited
IPOIB=/run/limited

# add_macvlan N [IP_COMMAND...]
add_macvlan() {
	ip netns add "g$1"
	ip -n ours link add link ib0 name eth0 netns "g$1" address "$(guest_mac "$1")" type macvlan mode bridge
	configure_guest "$@"
}

queue_pair_of() { driver_status ours ".stations[] | select(.mac == \"$(guest_mac "$1")\").qpn"; }

has_no_station() { driver_status ours "all(.stations[]; .mac != \"$(guest_mac "$1")\")" >/dev/null; }

has_queue_pairs() { (($(counter vib1 live_qps) == $1)); }

macvlans_reach_and_are_reached() {
	add_macvlan 11
	add_macvlan 12
	all_answer linux 10.0.0.11 fd00::11
	all_answer g12 10.0.0.1 fd00::1 10.0.0.11 fd00::11
	all_answer linux 10.0.0.2 fd00::2
	all_differ "$(link_address_of linux 10.0.0.2)" "$(link_address_of linux 10.0.0.11)" \
		"$(link_address_of linux 10.0.0.12)"
	transfers g11 linux fd00::1 256
}

a_macvlan_hears_its_groups() {
	listen group4 g12 eth0 239.129.0.1
	listen group6 g12 eth0 ff05::1:0:1
	hears group4 linux ib0 239.129.0.1
	hears group6 linux ib0 ff05::1:0:1
	finish group4 group6
}

# Without IPv6 it has no groups either, so it says nothing unless it is asked for its address.
a_macvlan_gets_a_lease() {
	ip netns add g13
	set_sysctl g13 net.ipv6.conf.default.disable_ipv6=1
	ip -n ours link add link ib0 name eth0 netns g13 address "$(guest_mac 13)" type macvlan mode bridge
	ip -n g13 link set eth0 up
	lease g13 eth0 >/run/quiet
	all_answer linux "$(</run/quiet)"
}

past_the_limit_a_guest_is_refused() {
	add_macvlan 14
	fails reaches g14 -W 2 10.0.0.1
	driver_status ours '.drops.station_limit > 0 and (.stations | length) == 4'
	driver_logged ours "no room for $(guest_mac 14).*max-stations"
	all_answer linux 10.0.0.2 10.0.0.11 10.0.0.12 "$(</run/quiet)"
}

# The quiet guest fell silent first, so it would have been the first to go.
only_the_guest_that_left_ages_out() {
	local quiet
	quiet=$(queue_pair_of 13)
	all_answer linux 10.0.0.11
	ip -n g11 link delete eth0
	wait_for 60 has_no_station 11
	equals "$(queue_pair_of 13)" "$quiet"
	driver_status ours '.counters.stations_removed > 0'
	reaches linux "$(</run/quiet)"
}

the_refused_guest_takes_its_place() {
	wait_for 20 all_answer g14 10.0.0.1 fd00::1
	# Four stations, and the two spares.
	wait_for 20 has_queue_pairs 6
}

sixty_four_guests_work() {
	local n
	ip -n ours link add br0 up type bridge
	driver_up ours --bridge br0
	plug_guests "${CROWD[@]}"
	# Without a link-local address a guest does not solicit routers, which 64 others would hear.
	for n in "${CROWD[@]}"; do
		batch "g$n" 'link set eth0 addrgenmode none' "address add 10.0.0.$n/24 dev eth0" \
			"address add fd00::$n/64 dev eth0 nodad" 'link set eth0 up'
	done
	wait_for 60 all_answer linux "${CROWD[@]/#/10.0.0.}"
	wait_for 60 all_answer linux "${CROWD[@]/#/fd00::}"
	transfers g164 linux 10.0.0.1 256
	driver_status ours '[.stations[] | select(.mac | startswith("52:54")).qpn | values] | unique | length == 64'
}

they_fit_in_8_mib() {
	local process status
	process=/proc/$(driver_pid ours)
	status=$(<"$process/status")
	[[ $(<"$process/limits") =~ Max\ locked\ memory\ +8388608\  ]]
	[[ $status =~ CapEff:.([0-9a-f]+) ]]
	equals $((0x${BASH_REMATCH[1]} >> CAP_IPC_LOCK & 1)) 0
	[[ $status =~ VmPin:[[:space:]]+([0-9]+) ]]
	echo "  ${BASH_REMATCH[1]} KiB are pinned"
	((BASH_REMATCH[1] > 0))
	equals "$(counter vib1 live_mrs)" 2
}

start_sm
start_linux
start_dnsmasq dnsmasq linux --interface=ib0 --dhcp-range=10.0.0.200,10.0.0.250

start_ours --max-stations 4 --station-idle 4s
check macvlans_reach_and_are_reached
check a_macvlan_hears_its_groups
check a_macvlan_gets_a_lease
check past_the_limit_a_guest_is_refused
check only_the_guest_that_left_ages_out
check the_refused_guest_takes_its_place
driver_stop ours

check sixty_four_guests_work
check they_fit_in_8_mib
check sigterm_ends_the_driver driver_stop ours
check everything_is_released holds_nothing vib1
check the_adapters_saw_no_misuse assert_clean vib0 vib1
