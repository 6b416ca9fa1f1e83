#!/bin/bash
# The driver follows what a kernel stacks on its interface. This one has bonds, VLAN
# devices and filtering bridges, and does not tell of groups.
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"

# joins INTERFACE N: makes it a member of the Nth group of each family.
joins() {
	ip -n ours address add "239.0.0.$2/32" dev "$1" autojoin
	ip -n ours address add "ff05::7:$2/128" dev "$1" autojoin
}

# tags_of N: the tags under which the driver listens to those groups.
tags_of() {
	driver_status ours "[.groups[] | select(.listening and (.mgid | test(\"::(f00|7):$1\$\"))) | .vlan] | tostring"
}

listens() { [[ $(tags_of "$1") == "$2" ]]; }

has_reason() { [[ $(driver_status ours '.reason // "none"') == "$1" ]]; }

link() { ip -n ours link "$@"; }

it_shows_the_ports_rate() {
	equals "$(($(inside ours cat /sys/class/net/ib0/speed) / 1000)) Gb/s" "$(driver_status ours .port.rate)"
}

a_vlan_devices_groups_are_on_its_partition() {
	link add link ib0 name v10 up type vlan id 10
	joins v10 1
	wait_for 60 listens 1 '[10,10]'
	link delete v10
	wait_for 60 listens 1 '[]'
}

a_bond_gives_its_mac_and_its_groups() {
	link add bond0 up address 02:00:00:00:00:b0 mtu 2044 type bond mode active-backup
	link set ib0 down
	link set ib0 master bond0
	link add link bond0 name v20 up type vlan id 20
	joins bond0 2
	joins v20 3
	wait_for 60 listens 2 '[null,null]'
	wait_for 60 listens 3 '[20,20]'
	equals "$(driver_status ours .mac)" 02:00:00:00:00:b0
	link set bond0 down
	wait_for 60 has_reason master_down
	link delete bond0
	link set ib0 up
	wait_for 60 has_reason none
}

a_filtering_bridge_decides_the_tag() {
	link add br0 up type bridge vlan_filtering 1
	link set ib0 master br0
	inside ours bridge vlan add dev ib0 vid 5-15
	inside ours bridge vlan add dev ib0 vid 20 pvid untagged
	inside ours bridge vlan add dev br0 vid 10 pvid untagged self
	inside ours bridge vlan add dev br0 vid 20 self
	link add link br0 name v20 up type vlan id 20
	joins br0 4
	joins v20 5
	wait_for 60 listens 4 '[10,10]'
	wait_for 60 listens 5 '[null,null]'
	inside ours bridge vlan delete dev ib0 vid 10
	wait_for 60 listens 4 '[]'
}

partitions 'Default=0x7fff, ipoib : ALL=full;' 'One=0x0001, ipoib : ALL=full;' 'Two=0x0002, ipoib : ALL=full;'
start_sm
driver_up ours --vlan 10=0x8001 --vlan 20=0x8002
# No report of the host's reaches the driver.
tc -n ours qdisc replace dev ib0 root pfifo limit 0

check it_shows_the_ports_rate
check a_vlan_devices_groups_are_on_its_partition
check a_bond_gives_its_mac_and_its_groups
check a_filtering_bridge_decides_the_tag
driver_stop ours
check the_adapters_saw_no_misuse assert_clean vib0 vib1
