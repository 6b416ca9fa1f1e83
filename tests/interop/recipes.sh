#!/bin/bash
# The steps of docs/migrating.md and docs/recipes.md, as they stand there, under a real systemd.
# packages: containernetworking-plugins dpkg-dev ifupdown libibumad-dev systemd udev
# prepare: lib/pack
# cpus: 1
# timeout: 900
# shellcheck source=systemd.bash
. "$(dirname "$0")/systemd.bash"

is_reached() { wait_for 60 reaches linux -W 1 "$@"; }
both_partitions_work() { wait_for 60 pings 10.0.0.1 && wait_for 60 pings 10.1.0.1 && is_reached 10.0.0.2; }
link_local() { ip -6 -o address show dev ib0 scope link | grep -o 'fe80[0-9a-f:]*'; }

the_doctor_objects_to_the_name_and_the_address() {
	both_partitions_work
	link_local >/run/link-local
	follow migrating 'Write the file'
	fails ipoib doctor --json --config /etc/ipoib/ib0.toml >/run/report
	equals "$(jq -r '[.checks[] | select(.status != "ok") | .name] | join(" ")' /run/report)" 'kernel_driver settings'
}

the_driver_takes_the_name_the_addresses_and_the_child() {
	follow migrating 'Free the name'
	follow migrating 'Start the driver'
	follow migrating 'Child interfaces'
	both_partitions_work
	equals "$(link_local)" "$(</run/link-local)"
	is_reached "$(</run/link-local)%ib0"
	contains "$(ipoib status)" 'ib0: up' vib1:1
}

the_way_back() {
	follow migrating 'The way back'
	both_partitions_work
	contains "$(ip link show ib0)" link/infiniband
	ip link delete ib0.8001
	ip address flush ib0
	ip link set ib0 down
}

ifupdown_finds_the_interface_when_both_start_together() {
	follow recipes ifupdown
	wait_for 60 pings 10.0.0.1
	sd sh -c 'ifdown ipoib0 && systemctl stop ipoib@ipoib0 && systemctl start ipoib@ipoib0 networking'
	wait_for 60 pings 10.0.0.1
	sd systemctl stop networking ipoib@ipoib0
	rm /etc/network/interfaces.d/ipoib0
}

# pod_is_reached PLUGIN SETTINGS: the recipe, with what its table gives for that plugin.
pod_is_reached() {
	recipe recipes 'CNI plugins' | sed "s/\"type\": \"macvlan\", \"master\": \"ipoib0\"/$2/; s,cni/macvlan,cni/$1," >/run/recipe
	sd bash -eu /run/recipe >/run/result || { tail /run/result && false; }
	is_reached "$(grep -oP '"address": "\K[0-9.]+' /run/result)"
	sd sh -c 'ip -n pod link delete eth0 && ip netns delete pod && rm -r /var/lib/cni/networks/fabric'
}

cni_plugins() {
	pod_is_reached macvlan '&'
	pod_is_reached ipvlan '"type": "ipvlan", "master": "ipoib0"'
	ip link add br0 up type bridge
	wait_for 30 ip link set ipoib0 master br0
	pod_is_reached bridge '"type": "bridge", "bridge": "br0", "mtu": 2044'
	sd systemctl stop ipoib@ipoib0
	ip link delete br0
}

active_leg() { cat /sys/class/net/bond0/bonding/active_slave; }

# The gateway answers no ARP for what lies behind it, and neither side doubts its cache.
a_bond_fails_over_behind_a_gateway() {
	follow recipes 'A bond'
	set_sysctl linux net.ipv4.conf.all.arp_ignore=1 net.ipv4.neigh.ib0.delay_first_probe_time=600
	sysctl -qw net.ipv4.neigh.bond0.delay_first_probe_time=600
	ip -n linux address add 10.5.0.1/32 dev lo
	ip route add 10.5.0.0/24 via 10.0.0.1
	wait_for 60 pings 10.5.0.1
	wait_for 60 ipoib status --wait 1s >/dev/null
	sd systemctl stop "ipoib@$(active_leg)"
	wait_for 20 pings 10.5.0.1
	reaches linux 10.0.0.2
	sd systemctl stop 'ipoib@leg*'
	ip link delete bond0
}

networkd() {
	follow recipes systemd-networkd
	wait_for 60 pings 10.0.0.1
	loses_nothing linux 10.0.0.2 sd systemctl reload ipoib@ipoib0
}

modprobe bonding max_bonds=0
modprobe -a 8021q macvlan ipvlan bridge veth
partitions 'Default=0x7fff, ipoib : ALL=full;' 'Storage=0x0001, ipoib : ALL=full;'
start_sm
start_linux
ip -n linux link add link ib0 name ib0.8001 type ipoib pkey 0x8001
kernel_peer linux ib0.8001 10.1.0.1/24
ip -batch - <<-EOF
	link set ib1 name ib0
	address add 10.0.0.2/24 dev ib0
	link set ib0 up
	link add link ib0 name ib0.8001 up type ipoib pkey 0x8001
	address add 10.1.0.2/24 dev ib0.8001
EOF
install_package
boot_systemd

check the_doctor_objects_to_the_name_and_the_address
check the_driver_takes_the_name_the_addresses_and_the_child
check the_way_back
check ifupdown_finds_the_interface_when_both_start_together
check cni_plugins
check a_bond_fails_over_behind_a_gateway
check networkd
