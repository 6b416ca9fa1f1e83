#!/bin/bash
# The package under a real systemd and udev: the boot, reloads, upgrades, crashes and hangs.
# packages: dpkg-dev ifupdown libibumad-dev systemd udev
# prepare: lib/pack
# cpus: 1
# timeout: 900
# shellcheck source=systemd.bash
. "$(dirname "$0")/systemd.bash"

UNIT=ipoib@eib
FILE=/etc/ipoib/eib.toml

configure() { printf '%s\n' 'address = ["10.0.0.2/24", "fd00::2/64"]' 'vlan = ["10=0x8001"]' "$@" >$FILE; }
says() { [[ $(property $UNIT StatusText) == *"$1"* ]]; }
attribute() { cat "/sys/class/net/eib/$1"; }
has_mtu() { [[ $(attribute mtu) == "$1" ]]; }
is_reached() { wait_for 60 reaches linux -W 1 10.0.0.2 && wait_for 60 reaches linux -W 1 fd00::2; }
has_restarted() { (($(property $UNIT NRestarts) > $1)) && sd systemctl --quiet is-active $UNIT; }

it_waits_for_an_active_port_without_holding_up_the_boot() {
	sd systemctl --quiet is-active $UNIT networking
	says 'eib is waiting: no InfiniBand port is active'
	fails grep 'ordering cycle' <(sd journalctl)
	contains "$(sd journalctl --priority warning --unit $UNIT)" 'eib is waiting'
	start_sm
	start_linux
	is_reached
}

the_status_line_names_a_partition_that_is_down() {
	wait_for 30 says 'eib is up, but partition 0x8001 (VLAN 10) is down: P_Key'
}

# is_succeeded PID: another process is the main one, and has given up root.
is_succeeded() {
	local main
	main=$(property $UNIT MainPID)
	[[ $main != "$1" && $(sd ps -o user= "$main") == ipoib ]]
}

# A new process raises the MTU, some time before it has taken over.
a_late_4k_partition_is_followed_after_root_is_dropped() {
	local before
	before=$(property $UNIT MainPID)
	equals "$(sd ps -o user= "$before")" ipoib
	partitions 'Default=0x7fff, ipoib : ALL=full;' 'Late=0x0001, ipoib, mtu=5 : ALL=full;'
	wait_for 90 has_mtu 4092
	wait_for 60 is_succeeded "$before"
	wait_for 30 fails says but
	equals "$(attribute mtu) $(property $UNIT NRestarts)" '4092 0'
}

# replaces COMMAND...: the driver is another process afterwards, and Linux has lost no ping.
replaces() {
	local before
	before=$(property $UNIT MainPID)
	loses_nothing linux '10.0.0.2 fd00::2' "$@"
	[[ $(property $UNIT MainPID) != "$before" ]]
	equals "$(property $UNIT NRestarts)" 0
}

a_reload_loses_nothing() {
	configure 'device = "vib1"' 'metrics = "127.0.0.1:9617"' 'capture = "/var/log/ipoib/trace"' \
		'vhost-user = ["/run/ipoib/vm0.sock"]' 'vhost-user-group = "daemon"'
	replaces sd systemctl reload $UNIT
	equals "$(sd stat -c '%A %G' /run/ipoib/vm0.sock)" 'srw-rw---- daemon'
	socat -t 30 - TCP:127.0.0.1:9617,shut-none <<<$'GET /metrics HTTP/1.0\r\n\r' >/run/metrics
	grep -q '^ipoib_up.* 1$' /run/metrics
}

an_upgrade_loses_nothing() {
	replaces sd dpkg --no-triggers --install "$PREPARED/new.deb"
	equals "$(sd readlink "/proc/$(property $UNIT MainPID)/exe")" /usr/bin/ipoib
}

# survives SIGNAL: the interface and its routes stay, and never lose their carrier.
survives() {
	local before restarts
	ip route replace 10.9.0.0/24 via 10.0.0.1
	before=$(attribute ifindex && attribute carrier_changes && ip route)
	restarts=$(property $UNIT NRestarts)
	sd systemctl kill --kill-whom main --signal "$1" $UNIT
	wait_for 90 has_restarted "$restarts"
	is_reached
	equals "$(attribute ifindex && attribute carrier_changes && ip route)" "$before"
}

a_restart_keeps_the_interface_and_a_stop_removes_it() {
	sd systemctl restart $UNIT
	contains "$(ip route)" 10.9.0.0/24
	sd systemctl stop $UNIT
	wait_for 20 test ! -e /sys/class/net/eib
}

udev_leaves_the_mac_alone() {
	local macs=()
	for _ in 1 2 3 4; do
		sd sh -c "systemctl start $UNIT && udevadm settle"
		macs+=("$(attribute address)")
		sd systemctl stop $UNIT
	done
	equals "$(printf '%s\n' "${macs[@]}" | sort -u)" "$(sd journalctl --unit $UNIT | grep -oP 'on vib1:1 as \K.*' | tail -1)"
}

a_mistake_in_the_file_causes_no_loop() {
	local mistake
	for mistake in 'mtu = "large"' 'capture = "/no/such/file"'; do
		configure "$mistake"
		fails sd systemctl start $UNIT
		equals "$(property $UNIT ActiveState)" failed
	done
}

the_first_release_carries_on_through_an_upgrade() {
	local before
	configure 'device = "vib1"'
	sd dpkg --no-triggers --install "$PREPARED/old.deb"
	sd systemctl start $UNIT
	is_reached
	before=$(property $UNIT MainPID)
	loses_nothing linux 10.0.0.2 sd dpkg --no-triggers --install "$PREPARED/new.deb"
	fails ipoib up eib --takeover 2>/run/refusal
	contains "$(</run/refusal)" 'earlier release' 'nothing was changed'
	equals "$(property $UNIT MainPID)" "$before"
	sd systemctl restart $UNIT
	is_reached
}

an_adapter_that_returns_is_opened_again() {
	local before
	before=$(attribute ifindex && property $UNIT NRestarts)
	stop_sm
	timeout 60 rmmod vib
	wait_for 30 says 'eib is down'
	modprobe vib
	start_sm
	ip link set ib0 down
	start_linux
	is_reached
	equals "$(attribute ifindex && property $UNIT NRestarts)" "$before"
}

install_package
configure
systemctl --quiet enable $UNIT networking
boot_systemd

check it_waits_for_an_active_port_without_holding_up_the_boot
check the_status_line_names_a_partition_that_is_down
check a_late_4k_partition_is_followed_after_root_is_dropped
check a_reload_loses_nothing
check an_upgrade_loses_nothing
check a_crash_keeps_the_interface survives KILL
check a_hang_is_noticed survives STOP
check a_restart_keeps_the_interface_and_a_stop_removes_it
check udev_leaves_the_mac_alone
check a_mistake_in_the_file_causes_no_loop
check the_first_release_carries_on_through_an_upgrade
check the_adapters_saw_no_misuse assert_clean vib0 vib1
check an_adapter_that_returns_is_opened_again
