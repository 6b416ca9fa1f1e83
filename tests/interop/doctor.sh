#!/bin/bash
# "doctor" and "up" name what is wrong with the host, the port and the subnet.
# shellcheck source=diagnosis.bash
. "$(dirname "$0")/diagnosis.bash"

no_subnet_manager() {
	both_refuse device '--device soft'
	doctor 1 --device vib1
	blames subnet_manager opensm
}

all_is_well() {
	doctor 0
	equals "$(jq -c '[.ok, ([.checks[].status] | unique)]' /run/report)" '[true,["ok"]]'
	contains "$(finding device)" 'using vib0:1' 'vib1:1 (InfiniBand, active)'
	contains "$(finding broadcast_group)" ff12:401b:ffff::ffff:ffff 'MTU 2048' '10 Gb/s' 0x00000b1b
	contains "$("$IPOIB" doctor --device vib1)" 'ok       DMA probe' "LID $(($(port_attr vib1 lid)))" '40 Gb/s'
}

an_ordinary_user_is_told_what_is_missing() {
	cp "$IPOIB" /run/ipoib-copy
	wrapper=(setpriv --reuid 65534 --regid 65534 --clear-groups)
	IPOIB=/run/ipoib-copy doctor 1 --device vib1
	contains "$(finding permissions)" failed /dev/infiniband/umad1 udev
	contains "$(finding tun)" failed
}

a_controlled_qkey_needs_cap_net_raw() {
	doctor 0 --device vib1 --pkey 0x8003
	wrapper=(setpriv --bounding-set -net_raw)
	doctor 1 --device vib1 --pkey 0x8003
	blames broadcast_group 0x80000b1b CAP_NET_RAW
}

# partition_is_blamed PKEY CHECK WORDS...
partition_is_blamed() {
	doctor 1 --device vib1 --pkey "$1"
	blames "${@:2}"
}

roce_is_refused_by_name() {
	modprobe -a dummy rdma_rxe
	ip link add roce type dummy
	ip link set roce up
	rdma link add rxe0 type rxe netdev roce
	both_refuse link_layer 'rxe0:1 is an Ethernet port (RoCE' --device rxe0
	rdma link delete rxe0
}

check no_subnet_manager

partitions 'Default=0x7fff, ipoib : ALL=full;' 'Plain=0x0001 : ALL=full;' \
	'Fast=0x0002, ipoib, rate=16 : ALL=full;' 'Guarded=0x0003, ipoib, Q_Key=0x80000b1b : ALL=full;'
driver_start ours
check a_named_port_waits_for_the_subnet_manager wait_for 30 driver_logged ours 'no subnet manager'
start_sm
check and_then_comes_up wait_carrier ours
driver_stop ours

check all_is_well
check an_unknown_adapter both_refuse device 'choose one of vib0, vib1' --device mlx5_0
check an_unknown_port both_refuse device 'vib1 has no port 2' --device vib1:2
check roce_is_refused_by_name
check an_ordinary_user_is_told_what_is_missing
check a_missing_pkey partition_is_blamed 0x8009 pkey 0x8009 partitions.conf
check a_missing_group partition_is_blamed 0x8001 broadcast_group ff12:401b:8001::ffff:ffff ipoib
check a_group_that_is_too_fast partition_is_blamed 0x8002 broadcast_group '100 Gb/s' '40 Gb/s'
check a_controlled_qkey_needs_cap_net_raw

stop_sm
check a_silent_subnet_manager partition_is_blamed 0xffff subnet_manager 'does not answer'
cable_pull
check a_pulled_cable partition_is_blamed 0xffff port_state cable
