#!/bin/bash
# Stock DHCP servers and relays on our TAP. Their clients are systemd-networkd on Linux's ib0, and
# udhcpc and dhclient on another instance of the driver, in the namespace "other".
# packages: dnsmasq-base fping isc-dhcp-client isc-dhcp-relay kea-dhcp4-server systemd udhcpc
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=guests.bash
. "$(dirname "$0")/guests.bash"

FIRMWARE_MAC=02:00:c9:12:34:56

# start_kea NETNS INTERFACE NETWORK FIRST LAST: NETWORK is three octets, and the pool's ends are the fourth.
start_kea() {
	cat >/run/kea.json <<-JSON
		{"Dhcp4": {
			"interfaces-config": {"interfaces": ["$2"]},
			"lease-database": {"type": "memfile", "persist": false},
			"renew-timer": 4,
			"subnet4": [{"subnet": "$3.0/24", "pools": [{"pool": "$3.$4 - $3.$5"}],
				"reservations": [{"hw-address": "$FIRMWARE_MAC", "ip-address": "$3.77"}]}],
			"loggers": [{"name": "kea-dhcp4", "severity": "INFO", "output_options": [{"output": "stdout"}]}]
		}}
	JSON
	spawn kea "$1" env KEA_PIDFILE_DIR=/run KEA_LOCKFILE_DIR=none kea-dhcp4 -c /run/kea.json
	wait_for 60 logged kea DHCP4_STARTED
}

# start_networkd ipv4|yes: with a read-only /sys it does not wait for udev.
start_networkd() {
	mkdir -p /run/systemd/network
	cat >/run/systemd/network/ib0.network <<-INI
		[Match]
		Name=ib0
		[Network]
		DHCP=$1
		[DHCPv4]
		DUIDType=vendor
		DUIDRawData=00:00:ab:11:01:02:03:04:05:06:07:08
		[DHCPv6]
		DUIDType=vendor
		DUIDRawData=00:00:ab:11:01:02:03:04:05:06:07:08
	INI
	ip -n linux address flush dev ib0 scope global
	rm -rf /run/systemd/netif
	spawn networkd linux sh -c 'mount -o remount,bind,ro /sys && exec /lib/systemd/systemd-networkd'
}

# both_get_leases PATTERN
both_get_leases() {
	local linux other
	other=$(lease other ib0)
	linux=$(await_address linux ib0 "$1")
	[[ $other =~ ^$1$ ]]
	all_differ "$linux" "$other"
	all_answer ours "$linux" "$other"
}

logged_twice() { [[ $(<"$LAB_OUT/$1.log") == *"$2"*"$2"* ]]; }

both_renew() {
	local linux other
	linux=$(address_of linux ib0 '10[0-9.]+')
	other=$(address_of other ib0 '10[0-9.]+')
	spawn udhcpc other "${UDHCPC[@]}" --interface ib0
	wait_for 30 logged udhcpc "lease of $other obtained"
	kill -USR1 "$(</run/udhcpc.spawned)"
	wait_for 30 logged_twice udhcpc "lease of $other obtained"
	finish udhcpc
	wait_for 30 logged_twice kea "lease $linux has been allocated"
}

# A DISCOVER as iPXE sends it: htype 1, hlen 6 and the broadcast flag. The capture shows the answer.
firmware_keeps_its_chaddr() {
	local mac=\\x${FIRMWARE_MAC//:/\\x}
	{
		printf '\x01\x01\x06\x00PXE!\x00\x00\x80\x00'
		head -c 16 /dev/zero
		printf %b "$mac"
		head -c 202 /dev/zero
		printf %b '\x63\x82\x53\x63\x35\x01\x01\x3d\x07\x01' "$mac" '\xff'
	} >/run/discover
	inside linux socat -u OPEN:/run/discover \
		UDP4-DATAGRAM:255.255.255.255:67,broadcast,bind=:68,reuseaddr,so-bindtodevice=ib0
	wait_for 20 logged kea 'lease 10.0.0.77 will be advertised'
}

both_configure_by_slaac() {
	local linux other
	linux=$(await_address linux ib0 'fd00::[0-9a-f]+(:[0-9a-f]+){2,3}')
	other=$(await_address other ib0 'fd00::[0-9a-f]+(:[0-9a-f]+){2,3}')
	all_answer ours "$linux" "$other"
	contains "$(ip -n linux -6 route show default)" "via $(address_of ours ib0 'fe80[0-9a-f:]+')"
}

both_get_dhcpv6_leases() {
	local linux other
	start_dhcpv6_client other ib0
	linux=$(await_address linux ib0 'fd00::d:[0-9a-f]+')
	other=$(await_address other ib0 'fd00::d:[0-9a-f]+')
	all_differ "$linux" "$other"
	all_answer ours "$linux" "$other"
	finish dhclient
}

# add_ethernet NETNS FAR_NETNS NUMBER: the network 10.NUMBER.0.0/24, with host 1 in NETNS.
add_ethernet() {
	ip netns add "$2"
	batch "$1" "link add eth1 up type veth peer eth0 netns $2" "address add 10.$3.0.1/24 dev eth1"
	ip -n "$2" link set eth0 up
	# Raw sockets, which DHCP software reads with, would see the checksums unfinished.
	inside "$1" ethtool -K eth1 tx off >/dev/null
	inside "$2" ethtool -K eth0 tx off >/dev/null
}

# start_dhcrelay CLIENT_INTERFACE SERVER_INTERFACE SERVER
start_dhcrelay() {
	spawn dhcrelay ours dhcrelay -4 -d --no-pid -id "$1" -iu "$2" "$3"
	wait_for 30 logged dhcrelay Socket/fallback
}

# leases_in NETNS PREFIX
leases_in() { contains "$(lease "$1" eth0)" "$2"; }

start_sm
kernel_peer linux ib0
start_ours
start_other
capture_start "$LAB_OUT/wire.pcap"

start_kea ours ib0 10.0.0 100 119
start_networkd ipv4
check kea_gives_distinct_leases both_get_leases '10\.0\.0\.1[01][0-9]'
check kea_renews_them both_renew
finish networkd
check firmware_keeps_its_chaddr
finish kea

start_dnsmasq dnsmasq ours --interface=ib0 --dhcp-range=10.0.0.120,10.0.0.139 \
	--enable-ra --dhcp-range=fd00::d:1,fd00::d:ffff,slaac
start_networkd yes
# The kernel solicits a router less and less often, but at once when IPv6 starts.
set_sysctl other net.ipv6.conf.ib0.disable_ipv6={1,0}
check dnsmasq_gives_distinct_leases both_get_leases '10\.0\.0\.1[23][0-9]'
check both_configure_by_slaac
check both_get_dhcpv6_leases
finish networkd dnsmasq

add_ethernet ours far 1
batch far 'address add 10.1.0.2/24 dev eth0' 'route add default via 10.1.0.1'
start_kea far eth0 10.0.0 140 159
start_dhcrelay ib0 eth1 10.1.0.2
start_networkd ipv4
check our_relay_serves_clients_on_the_fabric both_get_leases '10\.0\.0\.1[45][0-9]'
finish networkd dhcrelay kea

batch linux 'address flush dev ib0 scope global' 'address add 10.0.0.1/24 dev ib0' \
	'route add 10.1.0.0/24 via 10.0.0.2'
start_dnsmasq linux-server linux --interface=ib0 --dhcp-range=10.1.0.100,10.1.0.199,255.255.255.0
start_dhcrelay eth1 ib0 10.0.0.1
check our_relay_reaches_a_server_on_linux leases_in far 10.1.0.1
finish dhcrelay linux-server

add_ethernet linux remote 2
ip -n ours route add 10.2.0.0/24 via 10.0.0.1
start_kea ours ib0 10.2.0 100 199
start_dnsmasq linux-relay linux --dhcp-relay=10.2.0.1,10.0.0.2
check a_relay_on_linux_reaches_our_server leases_in remote 10.2.0.1

capture_stop
check the_adapters_saw_no_misuse assert_clean vib0 vib1

# An ICMP error quotes a message as its receiver saw it. That transaction id is the firmware's.
relayed='udp.srcport == 67 && udp.dstport == 67'
direct="!icmp && !($relayed) && dhcp.id != 0x50584521"
check_wire messages_are_in_rfc_4390_form wire none "dhcp && $direct && !(dhcp.hw.type == 32 && dhcp.hw.len == 0)"
check_wire offers_are_broadcast wire none "dhcp.option.dhcp == 2 && $direct && !infiniband.grh"
check_wire renewals_are_answered_by_unicast wire some \
	'dhcp.option.dhcp == 5 && dhcp.ip.client != 0.0.0.0 && !infiniband.grh'
check_wire firmware_is_answered_in_its_own_form wire some \
	"dhcp.ip.your == 10.0.0.77 && dhcp.hw.len == 6 && dhcp.hw.mac_addr == $FIRMWARE_MAC && infiniband.grh"
check_wire relayed_messages_keep_their_ethernet_client wire none "$relayed && dhcp.hw.len != 6"
