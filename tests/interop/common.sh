# shellcheck shell=bash
# What scenarios share. A scenario runs as root in the lab's guest, and starts
# by sourcing this file. These optional comment lines speak to the runner:
#
#     # packages: dnsmasq-base            Debian packages that it needs
#     # timeout: 900                      seconds for the boot; 600 by default
#     # cargo: build --example NAME       built on the host, and found in $PROGRAM
#     # prepare: lib/SCRIPT               run on the host, given the binary and the folder $PREPARED
#     # kernel: 6.12                      another of Debian's kernels than its default
#     # cpus: 1                           processors of the guest; 2 by default
#
# By custom Linux's ib0 is on vib0, in the namespace "linux", with host number 1,
# and our ib0 is on vib1, in the namespace "ours", with host number 2.
set -Eeuo pipefail

# shellcheck source=../lab/functions.sh
. "${LAB_DIR:?scenarios run in the lab: use tests/interop/run}/functions.sh"

SCENARIO=$(basename "$0" .sh)

explain_failure() { echo "  failed: $BASH_COMMAND (${FUNCNAME[*]:1}, lines ${BASH_LINENO[*]})" >&2; }
trap explain_failure ERR

# The kernel patches its own code when the first socket wants timestamps, as ping's does, and when the
# last has gone. QEMU may then run a stale breakpoint for ever. This idle socket keeps the code as it is.
# The selftest runs on the host, which has no vib.
if [[ -d /sys/module/vib ]]; then
	setsid --fork socat -u UDP-RECV:1,so-timestamp /dev/null </dev/null >/dev/null 2>&1
fi

# --- Results ---

# check NAME [COMMAND...]: runs COMMAND, or else the function NAME, in a subshell
# that ends at the first failure. The scenario goes on either way. Only the status
# $TIMED_OUT marks a failure as a time-out, which a second boot may forgive.
check() {
	local name=$1 started=$SECONDS status cause=''
	(($# == 1)) || shift
	trap - ERR
	set +e
	(
		set -e
		trap explain_failure ERR
		"$@"
	) >&2
	status=$?
	set -e
	trap explain_failure ERR
	if ((status == 0)); then
		echo "ok $SCENARIO/$name ($((SECONDS - started)) s)"
	else
		tail -v -n 5 "$LAB_OUT"/*.driver.log >&2 2>/dev/null || true
		record_state >"$LAB_OUT/$name.state" 2>&1 || true
		((status != TIMED_OUT)) || cause=' (timed out)'
		echo "FAILED $SCENARIO/$name$cause"
	fi
}

# What the drivers, the kernel and the adapters know, for the study of a failure.
record_state() {
	local netns hca
	for netns in /run/netns/*; do
		netns=${netns##*/}
		echo "== $netns"
		ip -n "$netns" -brief address
		ip -n "$netns" neigh
		[[ ! -e /run/$netns.driver.pid ]] || inside "$netns" timeout 10 "$IPOIB" status ib0
	done
	for hca in vib0 vib1; do echo "== $hca" && counters $hca; done
}

# check_wire NAME CAPTURE some|none FILTER: afterwards, on the host, tshark must
# find some packet, or none, in $LAB_OUT/CAPTURE.pcap. Every *.pcap there must also
# hold IPoIB packets from both ports, and no malformed packet or bad checksum.
check_wire() { echo "$*" >>"$LAB_OUT/wire-checks"; }

# fails COMMAND...: unlike "!", this ends a check.
fails() { ! "$@"; }

# equals ACTUAL EXPECTED
equals() { [[ $1 == "$2" ]] || { echo "  got '$1', expected '$2'" >&2 && false; }; }

# contains TEXT PART...
contains() {
	local part
	for part in "${@:2}"; do
		[[ $1 == *"$part"* ]] || { echo "  no '$part' in: $1" >&2 && return 1; }
	done
}

# --- The driver ---

# inside NETNS COMMAND...
inside() { ip netns exec "$@"; }

add_namespace() { [[ -e /run/netns/$1 ]] || { ip netns add "$1" && ip -n "$1" link set lo up; }; }

# driver_start NETNS [OPTION...]: runs "ipoib up ib0" there on ${DEVICE:-vib1},
# logging to NETNS.driver.log. Its exit leaves a file NETNS.PID.exit, which rules
# out a second boot unless driver_exits expects that status.
driver_start() {
	local netns=$1
	shift
	add_namespace "$netns"
	rm -f "/run/$netns".driver.{pid,status}
	(
		trap - ERR
		set +e
		ip netns exec "$netns" "$IPOIB" up ib0 --device "${DEVICE:-vib1}" "$@" &
		echo $! >"/run/$netns.driver.pid"
		wait $!
		status=$?
		echo $status >"$LAB_OUT/$netns.$!.exit"
		echo $status >"/run/$netns.driver.status"
	) >>"$LAB_OUT/$netns.driver.log" 2>&1 &
	disown $!
	wait_for 10 test -s "/run/$netns.driver.pid"
}

# driver_up NETNS [OPTION...]: also waits for the carrier.
driver_up() { driver_start "$@" && wait_carrier "$1"; }

wait_carrier() { wait_for 60 has_carrier "$1" ib0 2>/dev/null; }

driver_pid() { cat "/run/$1.driver.pid"; }

# driver_exits NETNS STATUS [SECONDS]: waits for it to end with that status.
driver_exits() {
	wait_for "${3:-20}" test -s "/run/$1.driver.status" && equals "$(<"/run/$1.driver.status")" "$2" &&
		rm -f "$LAB_OUT/$1.$(<"/run/$1.driver.pid").exit"
}

# driver_stop NETNS: SIGTERM must end it with status 0.
driver_stop() { kill "$(driver_pid "$1")" && driver_exits "$1" 0; }

# driver_status NETNS JQ_FILTER: queries "ipoib status --json". Fails on false or null.
driver_status() { inside "$1" "$IPOIB" status ib0 --json | jq -er "$2"; }

# driver_logged NETNS PATTERN
driver_logged() { grep -qE -- "$2" "$LAB_OUT/$1.driver.log"; }

# The customary two nodes, on 10.0.0.0/24 and fd00::/64.
start_linux() { kernel_peer linux ib0 10.0.0.1/24 fd00::1/64; }
start_ours() { driver_up ours --address 10.0.0.2/24 --address fd00::2/64 "$@" && wait_addresses ours; }

# --- Traffic ---

addresses_are_usable() { [[ -z $(ip -n "$1" -6 address show tentative) ]]; }

# wait_addresses NETNS: waits for IPv6's duplicate address detection.
wait_addresses() { wait_for 30 addresses_are_usable "$1"; }

# reaches NETNS [PING_OPTION...] ADDRESS: one ping is answered.
reaches() { inside "$1" ping -n -q -c 1 -W 5 "${@:2}" >/dev/null; }

# wait_reachable [SECONDS]: the customary nodes reach each other by IPv4 and IPv6.
wait_reachable() {
	local seconds=${1:-60}
	wait_for "$seconds" reaches linux -W 1 10.0.0.2 && wait_for "$seconds" reaches linux -W 1 fd00::2 &&
		wait_for "$seconds" reaches ours -W 1 10.0.0.1 && wait_for "$seconds" reaches ours -W 1 fd00::1
}

# forget_neighbours NETNS...
forget_neighbours() {
	local netns
	for netns; do ip -n "$netns" neigh flush all; done
}

# listening NETNS -t|-u PORT
listening() { [[ $(ss -N "$1" -Hln "$2" "sport = $3") ]]; }

# transfers FROM_NETNS TO_NETNS ADDRESS [KIB]: random bytes cross by TCP unchanged.
transfers() {
	local sent=/run/sent.$BASHPID received=/run/received.$BASHPID family=4 host=$3 server
	[[ $host != *:* ]] || family=6 host=[$host]
	head -c "${4:-4096}K" /dev/urandom >"$sent"
	ip netns exec "$2" timeout 120 socat -u "TCP$family-LISTEN:9,reuseaddr" "CREATE:$received" &
	server=$!
	wait_for 20 listening "$2" -t 9 &&
		inside "$1" timeout 120 socat -u -b 131072 "OPEN:$sent" "TCP$family:$host:9" &&
		wait $server && cmp "$sent" "$received" && rm "$sent" "$received"
}

# answers FILE: the numbers of the pings that were answered, in order and once each.
answers() { sed -nE 's/.*icmp_seq=([0-9]+) ttl.*/\1/p' "$1" | sort -nu; }

has_more_answers() { (($(answers "$1" | wc -l) >= $2)); }

# loses_nothing NETNS 'ADDRESS...' COMMAND...: every ping that is sent while it runs is answered.
loses_nothing() {
	local address pingers=() last
	for address in $2; do
		ip netns exec "$1" ping -n -i 0.1 "$address" >"/run/pings.$address" &
		pingers+=($!)
		# Else they would outlive a failure, and write into the next check's files.
		# shellcheck disable=SC2064
		trap "kill ${pingers[*]} || true" EXIT
		wait_for 30 has_more_answers "/run/pings.$address" 2
	done
	"${@:3}"
	for address in $2; do
		wait_for 30 has_more_answers "/run/pings.$address" $(($(answers "/run/pings.$address" | wc -l) + 10))
	done
	kill "${pingers[@]}"
	trap - EXIT
	for address in $2; do
		last=$(answers "/run/pings.$address" | tail -1)
		equals "$address: $(answers "/run/pings.$address" | wc -l) answers" "$address: $last answers"
	done
}

# holds_nothing HCA: userspace has released all that it had on that adapter.
holds_nothing() {
	local name
	for name in pds cqs qps srqs ahs mrs attachments; do
		equals "$name $(counter "$1" "live_$name")" "$name 0" || return
	done
}
