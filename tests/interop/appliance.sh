#!/bin/bash
# The appliance example on vib1, and dnsmasq, ping and curl on Linux's ib0.
# packages: curl dnsmasq-base
# cargo: build --example appliance
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"

LOG=$LAB_OUT/appliance.driver.log
IPV4=10.0.0.77

said() { driver_logged appliance "$1"; }

# page HOST
page() { inside linux curl --silent --fail --noproxy '*' --max-time 10 "http://$1/"; }

# answers ADDRESS [PING_OPTION...]: from a cold neighbour cache, so broadcast must work too.
answers() { forget_neighbours linux && wait_for 60 reaches linux -W 2 "${@:2}" "$1"; }

link_local() { sed -n 's|^address \(fe80::.*\)/64$|\1|p' "$LOG"; }

answers_both() { answers $IPV4 && answers "$(link_local)%ib0"; }

# A loop that spins is never in state S.
sleeps() { [[ $(<"/proc/$appliance/stat") == *') S '* ]]; }

says_why_it_is_down_and_sleeps() {
	wait_for 60 said '^link down: .*subnet manager'
	wait_for 20 sleeps
}

serves_its_page() {
	contains "$(page $IPV4)" 'IPoIB appliance' "$IPV4/24" 'vib1:1' "mtu        $1"
	contains "$(page "[$(link_local)%25ib0]")" 'IPoIB appliance'
}

# The wire checks tell a renewal from a fresh start.
has_renewed() { [[ $(tail -n 40 "$LAB_OUT/dnsmasq.log") == *DHCPACK*DHCPREQUEST*DHCPACK* ]]; }

comes_back_after_the_sm_restarts() {
	stop_sm
	start_sm
	answers_both
	serves_its_page 2044
}

follows_a_new_mtu() {
	stop_sm
	partitions 'Default=0x7fff,ipoib,mtu=5:ALL=full;'
	start_sm
	wait_for 30 ip -n linux link set ib0 mtu 4092
	answers $IPV4 -M 'do' -s $((4092 - 28))
	serves_its_page 4092
}

comes_back_with_its_adapter() {
	stop_sm
	timeout 30 rmmod vib
	wait_for 20 said '^link down: .*adapter'
	modprobe vib
	partitions 'Default=0x7fff, ipoib : ALL=full;'
	start_sm
	start_linux
	wait_addresses linux
	answers_both
	serves_its_page 2044
}

"$PROGRAM" --device vib1 >"$LOG" 2>&1 &
appliance=$!
check says_why_it_is_down_and_sleeps

capture_start "$LAB_OUT/wire.pcap"
start_sm
start_linux
inside linux dnsmasq --conf-file=/dev/null --port=0 --user=root --interface=ib0 --no-ping \
	--dhcp-range=$IPV4,$IPV4,2m --dhcp-option=option:T1,5 --dhcp-authoritative \
	--dhcp-leasefile=/run/dnsmasq.leases --log-facility="$LAB_OUT/dnsmasq.log"

check gets_a_lease wait_for 60 said "^address $IPV4/24"
wait_addresses linux
check answers_ping_over_ipv4_and_ipv6 answers_both
check answers_a_full_sized_ping answers $IPV4 -M 'do' -s $((2044 - 28))
check serves_its_page serves_its_page 2044
check renews_its_lease wait_for 60 has_renewed
check the_adapters_saw_no_misuse assert_clean vib0 vib1
check comes_back_after_the_sm_restarts
check follows_a_new_mtu
capture_stop
check comes_back_with_its_adapter
kill $appliance

check_wire requests_are_in_rfc_4390_form wire none \
	'dhcp.type == 1 && !(dhcp.hw.type == 32 && dhcp.hw.len == 0 && dhcp.option.type == 61)'
check_wire a_renewal_is_answered_by_unicast wire some \
	'dhcp.option.dhcp == 5 && dhcp.ip.client != 0.0.0.0 && !infiniband.grh'
check_wire it_announces_its_lease wire some "arp.src.proto_ipv4 == $IPV4 && arp.dst.proto_ipv4 == $IPV4"
