# shellcheck shell=bash
# How the runner judges what a boot left in its folder OUT. This runs on the host, because tshark
# is slow in the guest. Results are lines that start with "ok" or "FAILED", as the guest's are.

# Errors, not the warnings that any retransmission or reset earns.
MALFORMED='_ws.malformed || _ws.expert.severity >= error'
# A Rust program's panic or abort, and the guest kernel's panic or warning.
PANIC='panicked at |fatal runtime error|Kernel panic|WARNING: CPU:'

# inspect_logs SCENARIO OUT
inspect_logs() {
	local status=0
	grep -rE --text --exclude='*.pcap' --max-count 3 -- "$PANIC" "$2" || status=$?
	if ((status == 1)); then
		echo "ok $1/nothing_panicked"
	else
		echo "FAILED $1/nothing_panicked"
	fi
}

# packets CAPTURE FILTER [TSHARK_OPTION...]. Port 9 carries arbitrary bytes, in which tshark would
# now and then find some protocol, by a guess or by the sender's port, and call it malformed.
packets() {
	tshark -n -r "$1" -Y "$2" -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE \
		-o tcp.check_checksum:TRUE -d tcp.port==9,data -d udp.port==9,data "${@:3}" 2>"$1.tshark.log"
}

# expect_packets NAME CAPTURE some|none FILTER
expect_packets() {
	local found
	if found=$(packets "$2" "$4") && [[ ($3 == some && $found) || ($3 == none && -z $found) ]]; then
		echo "ok $1"
	else
		echo "expected $3 of: $4"
		head <<<"$found"
		echo "FAILED $1"
	fi
}

# expect_traffic NAME CAPTURE: without IPoIB packets from both ports, any check for "none" would
# pass. The subnet manager's packets are always there, so they do not count.
expect_traffic() {
	local senders
	if senders=$(packets "$2" 'arp || ip || ipv6' -T fields -e infiniband.lrh.slid | sort -u | wc -l) &&
		((senders >= 2)); then
		echo "ok $1"
	else
		echo "expected IPoIB packets from both ports, and found them from $senders"
		echo "FAILED $1"
	fi
}

# inspect_captures SCENARIO OUT
inspect_captures() {
	local scenario=$1 out=$2 capture name expected filter
	for capture in "$out"/*.pcap; do
		[[ -e $capture ]] || continue
		name=$scenario/$(basename "$capture" .pcap)_capture
		expect_traffic "${name}_holds_packets" "$capture"
		expect_packets "${name}_is_well_formed" "$capture" none "$MALFORMED"
	done
	[[ -e $out/wire-checks ]] || return 0
	while read -r name capture expected filter; do
		expect_packets "$scenario/$name" "$out/$capture.pcap" "$expected" "$filter"
	done <"$out/wire-checks"
}

# only_timed_out SCENARIO OUT FAILURE...: whether a busy host could explain every failure.
# If not, it says why.
only_timed_out() {
	local scenario=$1 out=$2 failure objection=''
	for failure in "${@:3}"; do
		if [[ $failure != *' (timed out)' ]]; then
			objection="$failure is not a time-out"
		elif [[ $failure == "$scenario (timed out)" ]] && compgen -G "$out/*.pcap" >/dev/null; then
			objection='it ended before its check_wire lines, so its capture may hold a wrong packet'
		fi
	done
	if compgen -G "$out/*.exit" >/dev/null; then
		objection='a driver exited unexpectedly'
	fi
	[[ -z $objection ]] || { echo "# $scenario gets no second boot: $objection" && false; }
}
