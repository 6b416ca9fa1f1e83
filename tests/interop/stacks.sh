#!/bin/bash
# Other stacks than the kernel's and bare smoltcp answer Linux: lwIP through the C library, and tokio.
# packages: curl dnsmasq-base
# prepare: ../../c/build-lwip
# cargo: build --example tokio
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"

lwip_answers_pings() {
	"$PREPARED/lwip" vib1:1 10.0.0.2 >"$LAB_OUT/lwip.driver.log" 2>&1 &
	wait_for 60 reaches linux -W 1 10.0.0.2
	reaches linux -s 2016 -M 'do' 10.0.0.2
	kill $!
	wait $!
	holds_nothing vib1
}

page() { inside linux curl --silent --fail --noproxy '*' --max-time 20 "$@"; }

hyper_serves_several_clients() {
	ip netns exec linux dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --leasefile-ro \
		--dhcp-range=10.0.0.77,10.0.0.77 2>"$LAB_OUT/dnsmasq.log" &
	"$PROGRAM" --device vib1 >"$LAB_OUT/tokio.driver.log" 2>&1 &
	wait_for 90 reaches linux -W 1 10.0.0.77
	equals "$(page --parallel --parallel-immediate 'http://10.0.0.77/[1-20]' | grep -c 'You asked for')" 20
}

# Linux fragments the request, and must be able to join the answer.
large_pings_are_reassembled_and_fragmented() {
	wait_for 30 reaches linux -W 1 10.0.0.77
	reaches linux -s 9000 10.0.0.77
}

start_sm
start_linux
check lwip_answers_pings
check hyper_serves_several_clients
check large_pings_are_reassembled_and_fragmented
