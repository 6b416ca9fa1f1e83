#!/bin/bash
# The suite that the software adapter passes, on the verbs adapter.
# cargo: test --no-run --test fabric
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"

conforms() {
	local output name
	output=$(IPOIB_TEST_PORTS=$1 "$PROGRAM" --ignored --nocapture named_ports_conform 2>&1) || true
	echo "$output" >>"$LAB_OUT/conformance.log"
	contains "$output" 'test result: ok. 1 passed'
	# The suite provokes each of these once.
	for name in protection_errors length_errors qkey_violations; do
		equals "$name $(counter "$1" $name)" "$name 1"
	done
	for name in ah_destroyed_early cq_overflows send_queue_full recv_queue_full mrs_remote_access; do
		equals "$name $(counter "$1" $name)" "$name 0"
	done
	holds_nothing "$1"
}

start_sm
check with_a_shared_receive_queue conforms vib1
knob vib0 no_srq 1
check with_one_queue_pair_at_a_time conforms vib0
