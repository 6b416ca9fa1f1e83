#!/bin/bash
# A guest on --vhost-user, and Linux's ib0 as its peer. testpmd stands in for the VM: it passes frames
# between a virtio-user port and a TAP, behind which a namespace has the guest's stack.
# DPDK's TAP has an MTU of 1500.
# packages: dnsmasq-base dpdk-dev
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"

MAC=52:54:00:00:00:11

is_running() { driver_status ours '.vhost_user[0].state == "running"' >/dev/null; }

start_guest() {
	add_namespace guest
	ip netns exec guest nice stdbuf -oL dpdk-testpmd --lcores 0@1,1@1 --no-huge -m 128 --no-pci --no-shconf --no-telemetry \
		--vdev net_virtio_user0,path=/run/vm --vdev net_tap0,iface=eth0 -- --total-num-mbufs 4096 \
		--mbuf-size 2304 --stats-period 3600 >"$LAB_OUT/testpmd.log" 2>&1 &
	wait_for 120 grep -q 'start packet forwarding' "$LAB_OUT/testpmd.log"
	wait_for 30 is_running
	ip -n guest link set eth0 down
	ip -n guest link set eth0 up address $MAC promisc off
}

is_leased() { contains "$(inside guest busybox udhcpc -i eth0 -n -q -t 20 -T 1 -s /bin/true 2>&1)" 'lease of 10.0.0.11'; }

it_gets_a_lease() {
	ip netns exec linux dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --leasefile-ro \
		--dhcp-range=10.0.0.11,10.0.0.11 2>"$LAB_OUT/dnsmasq.log" &
	wait_for 60 is_leased
	ip -n guest address add 10.0.0.11/24 dev eth0
	ip -n guest address add fd00::11/64 dev eth0 nodad
}

linux_and_the_host_reach_it() {
	for from in linux ours; do
		for address in 10.0.0.11 fd00::11; do wait_for 30 reaches $from -s 1452 -M 'do' $address; done
	done
	transfers linux guest 10.0.0.11 256
	transfers guest linux fd00::1 256
}

it_hears_its_groups() {
	inside guest sysctl -q net.ipv4.icmp_echo_ignore_broadcasts=0
	ip -n guest address add 239.1.1.1/32 dev eth0 autojoin
	wait_for 30 reaches linux -I ib0 239.1.1.1
	wait_for 30 reaches linux ff02::1:ff00:11%ib0
}

start_sm
start_linux
start_ours --vhost-user /run/vm
check start_guest
check it_gets_a_lease
check linux_and_the_host_reach_it
check it_hears_its_groups
check the_adapters_saw_no_misuse assert_clean vib0 vib1
