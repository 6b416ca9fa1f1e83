#!/bin/bash
# The driver as ipoib@.service runs it: with the unit's capabilities and system
# calls, a notification socket, and --user. The lab has no systemd of its own.
# packages: strace systemd
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"

UNIT=$(dirname "$0")/../../packaging/ipoib@.service

unit_setting() { sed -n "s/^$1=//p" "$UNIT"; }

# service_start [COMMAND...]: starts the driver under COMMAND, and waits until it is ready.
service_start() {
	local capabilities
	capabilities=$(unit_setting CapabilityBoundingSet)
	capabilities=${capabilities//CAP_/+}
	capabilities=${capabilities// /,}
	cat >/run/service <<-EOF
		#!/bin/sh
		export NOTIFY_SOCKET=/run/notify
		exec $* setpriv --no-new-privs --bounding-set -all,${capabilities,,} "$IPOIB" "\$@"
	EOF
	chmod +x /run/service
	: >/run/notifications
	IPOIB=/run/service driver_start ours --config /run/ib0.toml --user nobody
	wait_for 60 was_told READY=1
}

was_told() { grep -qF -- "$1" /run/notifications; }

has_mtu() { [[ $(ip -n ours link show ib0) == *" mtu $1 "* ]]; }

it_is_ready_with_no_subnet_manager_and_says_so() {
	service_start
	fails has_carrier ours ib0
	was_told 'STATUS=ib0 is down: the port has a link, but no subnet manager'
	equals "$(driver_status ours .reason)" no_subnet_manager
	contains "$(inside ours "$IPOIB" status)" 'ib0: down' opensm
}

a_late_join_works_without_the_privilege_to_set_its_mtu() {
	partitions 'Default=0x7fff, ipoib, mtu=5 : ALL=full;'
	start_sm
	start_linux
	wait_reachable
	was_told 'STATUS=ib0 is up'
	driver_logged ours 'ip link set ib0 mtu 4092'
	equals "$(driver_status ours .mtu)" 2044
	reaches linux -M 'do' -s 4064 10.0.0.2
	transfers linux ours fd00::2 256
	driver_stop ours
}

# system_calls GROUP: every call in one of systemd's groups.
system_calls() {
	local name
	for name in $(systemd-analyze syscall-filter "$1" | sed -n 's/^ *\([@a-z_0-9-]*\)$/\1/; 1!p' | grep -v '#'); do
		if [[ $name == @* ]]; then system_calls "$name"; else echo "$name"; fi
	done
}

the_units_filter_allows_every_system_call() {
	service_start strace -D -f -qq -o /run/calls
	has_mtu 4092
	wait_reachable
	inside ours socat - TCP:127.0.0.1:9617,shut-none <<<$'GET /metrics HTTP/1.0\r\n\r' | grep -q '^ipoib_up.* 1$'
	driver_status ours .capture.written >/dev/null
	driver_stop ours
	sed -nE 's/^[0-9]+ +([a-z_0-9]+)\(.*/\1/p' /run/calls | sort -u >/run/used
	grep -qx setresuid /run/used
	system_calls "$(unit_setting SystemCallFilter)" | sort -u >/run/allowed
	equals "$(comm -23 /run/used /run/allowed)" ''
}

it_asks_for_a_restart_when_it_cannot_open_a_returned_adapter() {
	service_start
	stop_sm
	timeout 60 rmmod vib
	wait_for 30 was_told 'STATUS=ib0 is down'
	modprobe vib
	driver_exits ours 1 60
	driver_logged ours '^error: the adapter is back, but only a restart'
}

cat >/run/ib0.toml <<-EOF
	address = ["10.0.0.2/24", "fd00::2/64"]
	metrics = "127.0.0.1:9617"
	capture = "/run/trace"
EOF
socat -u UNIX-RECV:/run/notify OPEN:/run/notifications,creat,append &
wait_for 10 test -S /run/notify

check it_is_ready_with_no_subnet_manager_and_says_so
check a_late_join_works_without_the_privilege_to_set_its_mtu
check the_units_filter_allows_every_system_call
check the_adapters_saw_no_misuse assert_clean vib0 vib1
check it_asks_for_a_restart_when_it_cannot_open_a_returned_adapter
