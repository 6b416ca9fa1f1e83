#!/bin/bash
# Stock DHCP clients on our TAP, and dnsmasq on Linux's ib0.
# packages: dnsmasq-base dhcpcd-base isc-dhcp-client udhcpc
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"

GUID=$(port_guid vib1 | sed 's/^0x//; s/../:&/g')

start_dnsmasq() {
	# A lease cannot be shorter than two minutes, but its renewal time can.
	inside linux dnsmasq --conf-file=/dev/null --port=0 --user=root --interface=ib0 --no-ping \
		--dhcp-range=10.0.0.100,10.0.0.199,2m --dhcp-option=option:T1,10 \
		--dhcp-host="id:20$GUID,10.0.0.51" \
		--dhcp-host="id:ff:00:00:00:00:00:02:00:00:02:c9:00$GUID,10.0.0.52" \
		--dhcp-leasefile=/run/dnsmasq.leases --log-dhcp --log-facility="$LAB_OUT/dnsmasq.log"
}

leased_address() { ip -j -n ours -4 address show ib0 | jq -er '[.[].addr_info[].local][0]'; }

has_lease() { leased_address >/dev/null; }

# logged_twice LOG PATTERN
logged_twice() { (($(grep -c "$2" "$1") >= 2)); }

# gets_and_renews PATTERN CLIENT...: the client logs PATTERN for each acknowledgement.
gets_and_renews() {
	local log=$LAB_OUT/$2.log client address
	driver_up ours
	ip netns exec ours "${@:2}" >"$log" 2>&1 &
	client=$!
	# shellcheck disable=SC2064
	trap "kill $client; driver_stop ours" EXIT
	wait_for 90 has_lease
	address=$(leased_address)
	[[ $address == 10.0.0.1?? ]]
	wait_for 20 reaches linux "$address"
	# udhcpc ignores the server's renewal time.
	[[ $2 != udhcpc ]] || kill -USR1 $client
	wait_for 45 logged_twice "$log" "$1"
	equals "$(leased_address)" "$address"
	reaches ours 10.0.0.1
}

# reservation_holds CLIENT_ID ADDRESS: also after a restart, with a new queue pair.
reservation_holds() {
	for _ in first second; do
		driver_up ours --client-id "$1"
		inside ours udhcpc --interface ib0 --foreground --quit --now --retries 10
		equals "$(leased_address)" "$2"
		driver_stop ours
	done
}

start_sm
start_linux
start_dnsmasq
capture_start "$LAB_OUT/wire.pcap"

check dhclient_gets_and_renews gets_and_renews '^bound to' \
	dhclient -4 -d -v -lf /run/dhclient.leases -pf /run/dhclient.pid ib0
check dhcpcd_gets_and_renews gets_and_renews ': acknowledged 10' \
	dhcpcd -4 --nobackground --debug ib0
check udhcpc_gets_and_renews gets_and_renews 'lease of .* obtained' \
	udhcpc --interface ib0 --foreground
check a_reservation_by_guid_holds reservation_holds guid 10.0.0.51
check a_reservation_in_the_mellanox_form_holds reservation_holds mellanox 10.0.0.52

capture_stop
check the_adapters_saw_no_misuse assert_clean vib0 vib1

check_wire requests_are_in_rfc_4390_form wire none \
	'dhcp.type == 1 && !(dhcp.hw.type == 32 && dhcp.hw.len == 0 && dhcp.option.type == 61)'
check_wire clients_without_an_address_ask_for_broadcast wire none \
	'dhcp.type == 1 && dhcp.ip.client == 0.0.0.0 && dhcp.flags.bc == 0'
check_wire renewals_do_not wire none 'dhcp.type == 1 && dhcp.ip.client != 0.0.0.0 && dhcp.flags.bc == 1'
check_wire renewals_are_answered_by_unicast wire some \
	'dhcp.option.dhcp == 5 && dhcp.ip.client != 0.0.0.0 && !infiniband.grh'
