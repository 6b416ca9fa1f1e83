# shellcheck shell=bash
# What the recovery scenarios share. They wait for conditions, never for time,
# and only the two promised limits are timed: 2 s to stop, 60 s on a shared port.

# --- Logs and status ---

# mark_log NETNS...: later looks at these logs start here.
mark_log() {
	local netns
	for netns; do wc -l <"$LAB_OUT/$netns.driver.log" >"/run/$netns.mark"; done
}

# complaints NETNS: the warnings and errors since the mark.
complaints() {
	local mark=0
	[[ ! -e /run/$1.mark ]] || mark=$(<"/run/$1.mark")
	sed -nE "$((mark + 1)),\$ { /^(warning|error): /p }" "$LAB_OUT/$1.driver.log"
}

has_complained() { [[ $(complaints "$1") == *"$2"* ]]; }

# complained_once NETNS TEXT. A thread of its own writes the log, which can lag behind the status.
complained_once() { wait_for 30 has_complained "$@" && equals "$(complaints "$1" | grep -cF -- "$2")" 1; }

# status_is NETNS JQ_CONDITION. jq alone would succeed on no input.
status_is() { [[ $(driver_status "$@" 2>/dev/null) == true ]]; }

# await_status NETNS JQ_CONDITION
await_status() { wait_for 60 status_is "$@"; }

lacks_carrier() { [[ $(ip -n "$1" link show ib0) == *NO-CARRIER* ]]; }

# goes_down NETNS REASON WORDS...: the carrier goes, and status and one log line
# give the same cause and remedy, in those words.
goes_down() {
	local explanation
	wait_for 60 explains "$@"
	complained_once "$1" "$explanation"
	wait_for 30 lacks_carrier "$1"
}

explains() {
	local filter="select(.state == \"down\" and .reason == \"$2\") | .cause + \"; \" + .remedy"
	explanation=$(driver_status "$1" "$filter" 2>/dev/null) && [[ $explanation ]] &&
		contains "$explanation" "${@:3}"
}

# No send slot is out, and every receive slot is posted or free.
has_all_buffers() {
	await_status "$1" '.pools | .send.free == .send.slots and
		.receive.posted > .receive.slots / 2 and .receive.posted + .receive.free == .receive.slots'
}

# --- Nodes and traffic ---

# start_node NETNS NETWORK HOST [OPTION...]: a driver with 10.0.NETWORK.HOST and
# fd00:NETWORK::HOST. It need not come up.
start_node() { driver_start "$1" --address "10.0.$2.$3/24" --address "fd00:$2::$3/64" "${@:4}"; }

# ping_each_way WAY LINUX OURS NETWORK [HOST]: Linux has host number 1.
ping_each_way() {
	local way=$1 linux=$2 ours=$3 prefix
	for prefix in "10.0.$4." "fd00:$4::"; do
		wait_for 60 "$way" "$linux" "$ours" "$prefix${5:-2}" || return
		wait_for 60 "$way" "$ours" "$linux" "${prefix}1" || return
	done
}

unaided() { reaches "$1" -W 1 "$3"; }

# With both caches empty, a ping needs the sender's and the receiver's groups.
afresh() { forget_neighbours "$1" "$2" && reaches "$1" -W 2 "$3"; }

# recovers [LINUX OURS NETWORK [HOST]]: IPv4 and IPv6 come back by themselves,
# and then ARP and neighbour discovery work too.
recovers() {
	(($#)) || set -- linux ours 0
	ping_each_way unaided "$@" && ping_each_way afresh "$@"
}

# flood NETNS [PING_OPTION...] ADDRESS: pings until stop_floods, or the end of the check.
floods=()
flood() {
	ip netns exec "$1" ping -n -q -f -i 0.01 "${@:2}" >>"$LAB_OUT/flood.log" 2>&1 &
	floods+=($!)
	trap stop_floods EXIT
}

stop_floods() {
	((${#floods[@]})) || return 0
	kill "${floods[@]}" || true
	wait "${floods[@]}" || true
	floods=()
}

# snmp NETNS NAME: one of the kernel's protocol counters.
snmp() {
	local value
	read -r _ value _ < <(inside "$1" nstat -asz "$2" | tail -n 1)
	echo "$value"
}

# exceeds NUMBER COMMAND...: the command prints a greater one.
exceeds() { (($("${@:2}") > $1)); }

# --- Stopping ---

# stops_in_time NETNS: SIGTERM ends it, with status 0, within 2 s. Only builtins
# run meanwhile, since starting a program is slow in the guest.
stops_in_time() {
	local pid started elapsed_ms=0 never
	pid=$(driver_pid "$1")
	exec {never}<> <(:)
	started=${EPOCHREALTIME/./}
	kill "$pid"
	while kill -0 "$pid" 2>/dev/null && ((elapsed_ms <= 2000)); do
		elapsed_ms=$(((${EPOCHREALTIME/./} - started) / 1000))
		read -rt 0.01 -u "$never" || true
	done
	exec {never}<&-
	echo "  $1 stopped after $elapsed_ms ms"
	driver_exits "$1" 0
	((elapsed_ms <= 2000)) || return "$TIMED_OUT"
}

# restart_sm [OPENSM_OPTION...]
restart_sm() { { [[ ! -e /run/lab/opensm.pid ]] || stop_sm; } && start_sm "$@"; }
