#!/bin/bash
# Guests behind a Linux bridge with its default settings, and Linux's ib0 as their peer.
# packages: dnsmasq-base fping isc-dhcp-client udhcpc
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=guests.bash
. "$(dirname "$0")/guests.bash"

GUESTS=(10.0.0.11 10.0.0.12 fd00::11 fd00::12)

join_the_bridge() { driver_up ours && ip -n ours link set ib0 master br0; }

guests_reach_linux() { all_answer g11 10.0.0.1 fd00::1 && all_answer g12 10.0.0.1 fd00::1; }

linux_reaches_guests() {
	forget_neighbours linux g11 g12
	all_answer linux "${GUESTS[@]}"
}

each_guest_has_a_queue_pair() {
	local first second
	first=$(link_address_of linux 10.0.0.11)
	second=$(link_address_of linux 10.0.0.12)
	all_differ "$first" "$second"
	equals "$(link_address_of linux fd00::11)" "$first"
	equals "$(driver_status ours ".stations[] | select(.mac == \"$(guest_mac 11)\").link_address")" "$first"
}

the_bridge_itself_is_reached() {
	batch ours 'address add 10.0.0.2/24 dev br0' 'address add fd00::2/64 dev br0 nodad'
	all_answer linux 10.0.0.2 fd00::2
}

full_size_packets_and_tcp_cross() {
	all_answer linux --dontfrag --size 1996 "${GUESTS[@]}"
	transfers g11 linux 10.0.0.1 512
	transfers linux g12 fd00::12 512
}

# The two guests that use DHCP have nothing else.
lease_both() { echo "$(lease g21 eth0) $(lease g22 eth0)"; }

guests_get_separate_leases() {
	local first second
	lease_both >/run/leases
	read -r first second </run/leases
	all_differ "$first" "$second"
	all_answer linux "$first" "$second"
}

leases_are_the_same() { equals "$(lease_both)" "$(</run/leases)"; }

guests_configure_ipv6() {
	local by_slaac by_dhcp
	start_dhcpv6_client g22 eth0
	by_slaac=$(await_address g21 eth0 'fd00::5054:ff:fe00:15')
	by_dhcp=$(await_address g22 eth0 'fd00::d:[0-9a-f]+')
	all_answer linux "$by_slaac" "$by_dhcp"
	finish dhclient
}

# Linux answers only once it has heard the guest, so an echo would come before the answer.
broadcasts_are_heard_once() {
	local netns
	for netns in g11 g12 linux; do spawn "broadcast-$netns" $netns socat -u UDP4-RECV:7 -; done
	for netns in g11 g12 linux; do wait_for 20 listening $netns -u 7; done
	inside g11 socat -u - UDP4-DATAGRAM:10.0.0.255:7,broadcast <<<question
	wait_for 20 logged broadcast-linux question
	inside linux socat -u - UDP4-DATAGRAM:10.0.0.255:7,broadcast <<<answer
	for netns in g11 g12; do
		wait_for 20 logged "broadcast-$netns" answer
		# The sender's one copy comes from its own kernel.
		equals "$(<"$LAB_OUT/broadcast-$netns.log")" $'question\nanswer'
	done
	finish broadcast-{g11,g12,linux}
	driver_status ours '.drops.own_echo > 0'
	fails contains "$(inside ours bridge fdb show brport ib0)" "$(guest_mac 11)" 2>/dev/null
}

guests_hear_their_groups() {
	hears early4 linux ib0 239.129.0.1
	hears early6 linux ib0 ff05::1:0:1
}

a_new_member_is_heard() {
	listen late4 g12 eth0 239.129.0.2
	listen late6 g12 eth0 ff05::1:0:2
	hears late4 linux ib0 239.129.0.2
	hears late6 linux ib0 ff05::1:0:2
}

linux_hears_guests() {
	hears linux4 g11 eth0 239.129.0.3
	hears linux6 g11 eth0 ff05::1:0:3
}

a_guest_routes() {
	ip netns add far
	set_sysctl g12 net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
	batch g12 'link add eth1 up type veth peer eth0 netns far' \
		'address add 10.1.0.1/24 dev eth1' 'address add fd01::1/64 dev eth1 nodad'
	batch far 'link set eth0 up' 'address add 10.1.0.2/24 dev eth0' 'address add fd01::2/64 dev eth0 nodad' \
		'route add default via 10.1.0.1' 'route add default via fd01::1'
	batch linux 'route add 10.1.0.0/24 via 10.0.0.12' 'route add fd01::/64 via fd00::12'
	all_answer linux 10.1.0.2 fd01::2
	all_answer far 10.0.0.1 fd00::1
	transfers linux far 10.1.0.2 256
}

# Both sides' caches are made to last, so only the driver can mend them.
talking_guests_recover() {
	local netns
	for netns in linux:ib0 g11:eth0 g12:eth0; do
		set_sysctl "${netns%:*}" net.ipv{4,6}.neigh."${netns#*:}".base_reachable_time_ms=600000
	done
	linux_reaches_guests
	guests_reach_linux
	kill -KILL "$(driver_pid ours)"
	driver_exits ours 137
	join_the_bridge
	wait_for 30 guests_reach_linux
}

# Linux finds out as it does for any host: its probes go unanswered, and it asks the group again.
silent_guests_recover() {
	set_sysctl linux net.ipv{4,6}.neigh.ib0.{base_reachable_time_ms=2000,delay_first_probe_time=1}
	linux_reaches_guests
	driver_stop ours
	driver_up ours --bridge br0
	wait_for 30 all_answer linux "${GUESTS[@]}" 10.1.0.2 fd01::2
}

# With a querier of its own, the bridge takes no notice of the driver's queries.
another_querier_changes_nothing() {
	driver_stop ours
	batch ours 'link set br0 down' 'link set br0 up'
	wait_addresses ours
	batch ours 'link set br0 type bridge mcast_query_use_ifaddr 1 mcast_query_response_interval 50' \
		'link set br0 type bridge mcast_querier 1'
	join_the_bridge
	guests_hear_their_groups
	forget_neighbours linux g11 g12
	guests_reach_linux
	linux_hears_guests
}

start_sm
start_linux
start_dnsmasq dnsmasq linux --interface=ib0 --dhcp-range=10.0.0.100,10.0.0.199 \
	--enable-ra --dhcp-range=fd00::d:1,fd00::d:ffff,slaac
listen linux4 linux ib0 239.129.0.3
listen linux6 linux ib0 ff05::1:0:3

# The guests are up, and have had their say, before the driver starts.
add_namespace ours
ip -n ours link add br0 up type bridge
plug_guests 11 12 21 22
for n in 11 12; do
	set_sysctl g$n net.ipv6.conf.eth0.accept_ra=0
	configure_guest $n
done
listen early4 g11 eth0 239.129.0.1
listen early6 g11 eth0 ff05::1:0:1
wait_for 20 listening g11 -u 9
wait_addresses g11
capture_start "$LAB_OUT/wire.pcap"
join_the_bridge
for n in 21 22; do ip -n g$n link set eth0 up; done

check silent_members_are_found guests_hear_their_groups
check guests_reach_linux
check linux_reaches_guests
check each_guest_has_a_queue_pair
check the_bridge_itself_is_reached
check full_size_packets_and_tcp_cross
check guests_get_separate_leases
check guests_configure_ipv6
check broadcasts_are_heard_once
check a_new_member_is_heard
check linux_hears_guests
check a_guest_routes
check talking_guests_recover
check leases_outlast_a_restart leases_are_the_same
check silent_guests_recover
check groups_outlast_a_restart guests_hear_their_groups
check another_querier_changes_nothing
capture_stop
check the_adapters_saw_no_misuse assert_clean vib0 vib1

check_wire a_guests_arp_crosses wire some 'arp.src.proto_ipv4 == 10.0.0.11'
check_wire a_guests_nd_crosses wire some 'ipv6.src == fd00::11 && icmpv6.opt.type in {1, 2}'
check_wire a_guests_dhcp_crosses wire some 'dhcp.type == 1'
check_wire no_ethernet_address_leaks wire none \
	'arp.hw.type == 1 || (dhcp.hw.len == 6 && !icmp) || (icmpv6.opt.type in {1, 2} && icmpv6.opt.length != 3)'
check_wire the_drivers_queries_stay_off_the_fabric wire none \
	'ip.src == 203.0.113.254 || ipv6.src == fe80::fdff:ffff:ffff:ff00'
