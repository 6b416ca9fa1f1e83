#!/bin/bash
# keepalived moves virtual addresses between two of our nodes, and Linux's ib0 follows.
# packages: fping keepalived
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=guests.bash
. "$(dirname "$0")/guests.bash"

# By router id. The last two have a virtual MAC.
VIRTUAL=([1]=10.0.0.101 [2]=fd00::102 [3]=10.0.0.103 [4]=fd00::104)
NAMES=([1]=ipv4 [2]=ipv6 [3]=ipv4_with_a_virtual_mac [4]=ipv6_with_a_virtual_mac)

# instance ID PRIORITY
instance() {
	local addresses=${VIRTUAL[$1]}/24 mac=''
	[[ $addresses != *:* ]] || addresses=fe80::10$1/64$'\n'${VIRTUAL[$1]}/64
	(($1 < 3)) || mac=use_vmac
	cat <<-CONF
		vrrp_instance ${NAMES[$1]} {
			interface ib0
			virtual_router_id $1
			priority $2
			$mac
			virtual_ipaddress {
				$addresses
			}
		}
	CONF
}

# start_keepalived NETNS PRIORITY
start_keepalived() {
	local id
	{
		echo $'global_defs {\nvrrp_version 3\n}'
		for id in "${!VIRTUAL[@]}"; do instance "$id" "$2"; done
	} >"/run/$1.conf"
	spawn "keepalived-$1" "$1" keepalived --dont-fork --log-console --no-syslog --vrrp \
		--use-file "/run/$1.conf" --pid "/run/$1.pid" --vrrp_pid "/run/$1.vrrp.pid"
}

holds() { [[ $(ip -n "$1" -o address) == *" ${VIRTUAL[$2]}/"* ]]; }

# The name of the node that answers a connection from Linux.
answerer() {
	local host=$1
	[[ $host != *:* ]] || host=[$host]
	inside linux socat -u -T 10 "TCP:$host:7,connect-timeout=3" - 2>/dev/null
}

is_answered_by() { [[ $(answerer "$2") == "$1" ]]; }

# served_by NETNS OTHER_NETNS ID
served_by() {
	wait_for 30 holds "$1" "$3"
	wait_for 30 fails holds "$2" "$3"
	wait_for 20 is_answered_by "$1" "${VIRTUAL[$3]}"
}

# all_served_by NETNS OTHER_NETNS PHASE
all_served_by() {
	local id
	for id in "${!VIRTUAL[@]}"; do check "${NAMES[id]}_$3" served_by "$1" "$2" "$id"; done
}

a_virtual_mac_has_its_own_queue_pair() {
	all_answer linux 10.0.0.2
	equals "$(link_address_of linux "${VIRTUAL[1]}")" "$(link_address_of linux 10.0.0.2)"
	equals "$(link_address_of linux "${VIRTUAL[3]}")" \
		"$(driver_status ours '.stations[] | select(.mac == "00:00:5e:00:01:03").link_address')"
	all_differ "$(link_address_of linux "${VIRTUAL[3]}")" "$(link_address_of linux 10.0.0.2)"
}

start_sm
start_linux
# Linux never doubts its cache, so only an announcement can change it.
set_sysctl linux net.ipv{4,6}.neigh.ib0.{base_reachable_time_ms=600000,delay_first_probe_time=600}
start_other --address 10.0.0.3/24 --address fd00::3/64
start_ours
wait_addresses other
for netns in ours other; do
	# By default the IPv6 router's macvlan answers ARP for every address of the host, in a race with ib0.
	set_sysctl $netns net.ipv4.conf.all.arp_ignore=1
	spawn "name-$netns" $netns socat -U TCP6-LISTEN:7,ipv6only=0,fork,reuseaddr "EXEC:echo $netns"
done
capture_start "$LAB_OUT/wire.pcap"

start_keepalived ours 200
start_keepalived other 100
all_served_by ours other starts_on_the_master
check a_virtual_mac_has_its_own_queue_pair

finish keepalived-ours
all_served_by other ours moves_when_the_master_resigns

start_keepalived ours 200
all_served_by ours other moves_back

kill -KILL "$(driver_pid ours)"
driver_exits ours 137
all_served_by other ours moves_when_the_master_dies

capture_stop
check the_adapters_saw_no_misuse assert_clean vib0 vib1

check_wire ipv4_advertisements_cross wire some 'vrrp && ip'
check_wire ipv6_advertisements_cross wire some 'vrrp && ipv6'
check_wire the_virtual_mac_is_announced_by_arp wire some "arp.src.proto_ipv4 == ${VIRTUAL[3]}"
check_wire the_virtual_mac_is_announced_by_nd wire some \
	"icmpv6.nd.na.target_address == ${VIRTUAL[4]} && icmpv6.opt.type == 2"
check_wire advertisements_use_their_groups wire none \
	'vrrp && !(infiniband.grh.dgid in {ff12:401b:ffff::12, ff12:601b:ffff::12})'
check_wire no_ethernet_address_leaks wire none \
	'arp.hw.type == 1 || (icmpv6.opt.type in {1, 2} && icmpv6.opt.length != 3)'
