#!/bin/bash
# Tagged frames on other partitions, against Linux's child interfaces.
# packages: dnsmasq-base fping udhcpc
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=guests.bash
. "$(dirname "$0")/guests.bash"

DEFAULT='Default=0x7fff, ipoib : ALL=full;'
BIG='Big=0x0001, ipoib, mtu=5 : ALL=full;'
SMALL='Small=0x0002, ipoib, mtu=4, Q_Key=0x1234 : ALL=full;'
LATE='Late=0x0003, ipoib : ALL=full;'

# Every partition has the same IP network, so that anything which crossed would be answered. Linux
# is host 1 on each, and host 100 + TAG on that one alone. We are host 2, in the namespace "vlanTAG".

# add_linux_child TAG PKEY
add_linux_child() {
	ip -n linux link add link ib0 name child type ipoib pkey "$2"
	add_namespace "linux$1"
	ip -n linux link set child netns "linux$1"
	kernel_peer "linux$1" child 10.0.0.1/24 fd00::1/64 "10.0.0.1$1/24" "fd00::1$1/64"
}

# add_vlan TAG
add_vlan() {
	ip netns add "vlan$1"
	ip -n ours link add link ib0 name eth0 netns "vlan$1" type vlan id "$1"
	batch "vlan$1" 'address add 10.0.0.2/24 brd + dev eth0' 'address add fd00::2/64 dev eth0 nodad' \
		'link set eth0 up'
}

# carries TAG
carries() {
	all_answer "vlan$1" 10.0.0.1 fd00::1 "10.0.0.1$1" "fd00::1$1"
	forget_neighbours "linux$1" "vlan$1"
	all_answer "linux$1" 10.0.0.2 fd00::2
}

each_partition_has_its_mtu() {
	equals "$(driver_status ours '[.partitions[] | "\(.vlan):\(.mtu)"] | join(" ")')" \
		'null:2044 10:4092 20:2044 30:null'
	contains "$(ip -n ours link show ib0)" ' mtu 4092 '
	all_answer vlan10 --dontfrag --size 4044 10.0.0.1 fd00::1
	reaches linux10 -M 'do' -s 4064 10.0.0.2
}

# learns_the_mtu NETNS: its interface has the largest partition's, until ICMP corrects it.
learns_the_mtu() {
	local address
	for address in 10.0.0.1 fd00::1; do
		fails reaches "$1" -M 'do' -s 3000 $address
		contains "$(ip -n "$1" route get $address)" 'mtu 2044'
		reaches "$1" -s 3000 $address
	done
}

tcp_crosses() {
	transfers vlan10 linux10 10.0.0.1 512
	transfers linux10 vlan10 fd00::2 512
	transfers vlan20 linux20 fd00::120 512
}

# nobody_answers NETNS ADDRESS...
nobody_answers() { equals "$(inside "$1" fping --alive --retry 0 --timeout 1000 "${@:2}" 2>/dev/null || true)" ''; }

addresses_do_not_cross() {
	nobody_answers ours 10.0.0.110 10.0.0.120 fd00::110 fd00::120
	nobody_answers vlan10 10.0.0.120 fd00::120
}

# A frame for a peer's MAC, under the tag of a partition that the peer is not on.
macs_do_not_cross() {
	local mac before
	all_answer vlan10 10.0.0.110
	mac=$(link_address_of vlan10 10.0.0.110)
	before=$(driver_status ours .drops.unknown_destination)
	ip -n vlan20 neigh replace 10.0.0.110 lladdr "$mac" dev eth0
	nobody_answers vlan20 10.0.0.110
	driver_status ours ".drops.unknown_destination > $before"
}

groups_do_not_cross() {
	local group tag
	for group in 239.129.0.1 ff05::1:0:1; do
		for tag in 10 20; do listen "group$tag" vlan$tag eth0 $group; done
		hears group10 linux10 child $group
		hears group20 linux20 child $group
		hears group10 linux10 child $group
		fails logged group10 linux20
		fails logged group20 linux10
		finish group10 group20
	done
}

a_tagged_client_gets_a_lease() {
	start_dnsmasq dnsmasq linux20 --interface=child --dhcp-range=10.0.0.200,10.0.0.250
	all_answer linux20 "$(lease vlan20 eth0)"
}

an_unmapped_tag_is_dropped() {
	driver_status ours '.drops.unmapped_vlan == 0'
	add_vlan 40
	ip -n vlan40 address add 10.40.0.2/24 dev eth0
	nobody_answers vlan40 10.0.0.1 fd00::1 10.40.0.1
	driver_status ours '.drops.unmapped_vlan > 0'
}

partition_is_up() { driver_status ours ".partitions[] | select(.vlan == $1).state == \"up\"" >/dev/null; }

a_late_partition_comes_up() {
	add_vlan 30
	partitions "$DEFAULT" "$BIG" "$SMALL" "$LATE"
	wait_for 60 partition_is_up 30
	add_linux_child 30 0x8003
	wait_for 30 all_answer linux30 10.0.0.2 fd00::2
}

# The bridge tags the frames of a guest that knows nothing of VLANs.
a_bridge_puts_a_guest_on_a_partition() {
	local tag
	for tag in 10 20 30 40; do ip -n vlan$tag link delete eth0; done
	batch ours 'link add br0 up type bridge vlan_filtering 1' 'link set ib0 master br0'
	plug_guests 11
	inside ours bridge -batch - <<-BATCH
		vlan add dev ib0 vid 10
		vlan delete dev to11 vid 1
		vlan add dev to11 vid 10 pvid untagged
	BATCH
	configure_guest 11
	all_answer linux10 10.0.0.11 fd00::11
	all_answer g11 10.0.0.110 fd00::110
	nobody_answers linux 10.0.0.11 fd00::11
}

partitions "$DEFAULT" "$BIG" "$SMALL"
start_sm
start_linux
add_linux_child 10 0x8001
add_linux_child 20 0x8002
capture_start "$LAB_OUT/wire.pcap"
start_ours --vlan 10=0x8001 --vlan 20=0x8002 --vlan 30=0x8003
wait_for 30 partition_is_up 10
add_vlan 10
add_vlan 20

check untagged_frames_are_carried wait_reachable
check vlan_10_is_carried carries 10
check vlan_20_is_carried carries 20
check each_partition_has_its_mtu
check untagged_senders_learn_their_mtu learns_the_mtu ours
check tagged_senders_learn_their_mtu learns_the_mtu vlan20
check tcp_crosses
check addresses_do_not_cross
check macs_do_not_cross
check groups_do_not_cross
check a_tagged_client_gets_a_lease
check an_unmapped_tag_is_dropped
check a_late_partition_comes_up
check a_bridge_puts_a_guest_on_a_partition
capture_stop
check the_adapters_saw_no_misuse assert_clean vib0 vib1

check_wire a_vlan_has_its_own_groups wire some 'udp && infiniband.grh.dgid == ff12:401b:8001::f81:1'
check_wire a_vlan_has_its_own_q_key wire none 'infiniband.bth.p_key == 0x8002 && infiniband.deth.q_key != 0x1234'
check_wire replies_stay_on_their_partition wire none \
	'(ip.src == 10.0.0.110 && infiniband.bth.p_key != 0x8001) || (ip.dst == 10.0.0.110 && infiniband.bth.p_key != 0x8001)'
check_wire an_unmapped_tag_reaches_no_partition wire none 'arp.src.proto_ipv4 == 10.40.0.2'
