#!/bin/bash
# What real adapters and their hosts do that the other scenarios' do not, and the conformance
# suite on Soft-RoCE, which is a second implementation of the verbs.
# cargo: test --no-run --lib --package ipoib-netstack --package ipoib
# shellcheck source=diagnosis.bash
. "$(dirname "$0")/diagnosis.bash"
# shellcheck source=lib/recovery.sh
. "$(dirname "$0")/lib/recovery.sh"

# The longest name that the kernel allows has 63 characters, and libibumad's has 19.
LONG_NAME=ibp175s0f1v127_with_a_long_name

# unit_test NAME: one of the library's tests that need the lab.
unit_test() {
	local output
	output=$("$PROGRAM" --ignored --nocapture "$1" 2>&1) || true
	echo "$output" >>"$LAB_OUT/unit-tests.log"
	contains "$output" 'test result: ok. 1 passed'
	grep '^does not apply' <<<"$output" || true
}

# The kernel changes the mode only while there is no other namespace, so this comes first.
another_namespace_is_told_to_move_the_adapter() {
	rdma system set netns exclusive
	wrapper=(unshare --net)
	doctor 1 --device vib1
	blames device 'rdma dev set'
	wrapper=(unshare --net --mount sh -c 'mount -t sysfs sysfs /sys && exec "$@"' -)
	doctor 1
	blames device 'rdma dev set'
}

# add_roce NUMBER...: OpenSM sees only the first 32 adapters by name, so these sort after ours.
add_roce() {
	local n
	for n; do echo "link add roce$n type dummy"; done | ip -batch -
	for n; do echo "link add xroce$n type rxe netdev roce$n"; done | rdma -b -
}

has_link_local_address() { [[ $(ip -6 address show dev "$1" scope link -tentative) ]]; }

soft_roce_conforms() {
	add_roce 0
	ip link set roce0 mtu 9000 up
	wait_for 20 has_link_local_address roce0
	unit_test soft_roce_conforms
}

doctor_advises_a_command_that_works() {
	local advice
	read -ra advice < <("$IPOIB" doctor --device vib1 | sed -n 's/^Ready for .ipoib \(.*\).\.$/\1/p')
	equals "${advice[*]}" 'up eib0 --device vib1'
	"$IPOIB" "${advice[@]}" &
	wait_for 60 grep -qsx 1 /sys/class/net/eib0/carrier
	kill $!
	wait $!
}

is_shared() { IS_SHARED=$1 unit_test the_lab_port_is_shared_as_the_scenario_says; }

# memberships: "MGID JOIN_STATE" for each group that vib1 is in, as OpenSM has it.
memberships() {
	saquery -C vib0 --smkey 1 MCMR --gid "$(port_attr vib1 gids/0)" |
		awk -F '[.]+' '/MGID/ { group = $2 } /JoinState/ { print group, $2 }' | sort
}

is_member() { grep -qx "$1 $2" <(memberships); }

sm_errors() { grep -c "ERR $1" "$LAB_OUT/opensm.log" || true; }

# sends_to_linux NUMBER: makes us a send-only member of a group that Linux's ib0 listens to.
sends_to_linux() {
	ip -n linux address add "239.0.0.$1/32" dev ib0 autojoin
	flood ours -i 0.2 -I ib0 "239.0.0.$1"
	wait_for 60 is_member "ff12:401b:ffff::f00:$1" 0x4
	stop_floods
}

a_missing_group_is_no_flood_in_the_subnet_managers_log() {
	local refusals
	start_ours
	is_shared true
	inside ours sysctl -q net.ipv6.conf.ib0.disable_ipv6=1
	flood ours -i 0.2 -I ib0 239.0.0.1
	await_status ours '.drops.no_listener > 0'
	refusals=$(driver_status ours .counters.sa_refusals)
	await_status ours ".counters.sa_refusals >= $refusals + 4"
	stop_floods
	(($(sm_errors '1B10.* ff12:401b:ffff::f00:1 ') <= 1))
	sends_to_linux 1
}

a_driver_that_was_alone_leaves_every_group() {
	is_member ff12:401b:ffff::ffff:ffff 0x1
	driver_stop ours
	equals "$(memberships)" ''
	is_shared false
}

beside_the_kernel_it_leaves_only_as_a_sender() {
	local kernels
	kernel_peer sharer ib1 10.0.0.3/24
	ip -n sharer address add 239.0.0.3/32 dev ib1 autojoin
	wait_for 60 is_member ff12:401b:ffff::f00:3 0x1
	is_shared true
	kernels=$(memberships | grep ' 0x1$')
	start_ours
	sends_to_linux 2
	# The kernel listens to this group and we send to it, so the port has both bits.
	flood ours -i 0.2 -I ib0 239.0.0.3
	wait_for 60 is_member ff12:401b:ffff::f00:3 0x5
	stop_floods
	driver_stop ours
	memberships >/run/memberships
	# The kernel sends with the bit 0x8, and we with 0x4.
	fails grep -v ' 0x[189]$' /run/memberships
	fails grep -vxFf <(sed 's/0x9$/0x1/' /run/memberships) <<<"$kernels"
	wait_for 60 afresh linux sharer 10.0.0.3
	equals "$(sm_errors 1B25)" 0
	ip -n sharer link set ib1 down
	is_shared false
}

a_port_without_a_guid_is_waited_for() {
	local mac
	driver_up ours
	mac=$(driver_status ours .mac)
	driver_stop ours
	knob vib1 no_guid 1
	doctor 1 --device vib1
	blames port_state 'has no GUID' port_guid
	mark_log ours
	driver_start ours
	wait_for 30 driver_logged ours 'has no GUID'
	knob vib1 no_guid 0
	wait_carrier ours
	equals "$(driver_status ours .mac)" "$mac"
	complained_once ours 'has no GUID'
	driver_stop ours
}

# This kernel knows no XDR, so a file stands in for what a newer one shows in sysfs.
an_xdr_port_shows_its_whole_rate() {
	local rate=/sys/class/infiniband/vib1/ports/1/rate
	echo '800 Gb/sec (4X XDR)' >/run/rate
	wrapper=(unshare --mount sh -c "mount --bind /run/rate $rate && exec \"\$@\"" -)
	knob vib1 active_speed 128
	doctor 0 --device vib1
	knob vib1 active_speed 4
	contains "$(finding port_state)" '800 Gb/s'
}

# The driver reads the port each second meanwhile, so the sleep spans three such looks.
a_missing_pkey_is_not_looked_for_until_the_port_changes() {
	local queries
	driver_start ours --pkey 0x8001
	await_status ours '.reason == "pkey_missing"'
	queries=$(counter vib1 pkey_queries)
	sleep 3
	equals "$(counter vib1 pkey_queries)" "$queries"
	partitions 'Default=0x7fff, ipoib : ALL=full;' 'Late=0x0001, ipoib : ALL=full;'
	wait_carrier ours
	driver_stop ours
}

datagrams_that_found_no_buffer_show_in_status() {
	local before
	start_ours
	wait_reachable
	before=$(counter vib1 drop_no_recv)
	kill -STOP "$(driver_pid ours)"
	flood linux -l 100 -s 20000 10.0.0.2
	wait_for 60 exceeds "$before" counter vib1 drop_no_recv || true
	stop_floods
	kill -CONT "$(driver_pid ours)"
	wait_reachable
	exceeds "$before" counter vib1 drop_no_recv
	await_status ours ".adapter_counters.port_wide_no_receive_buffer == $(counter vib1 drop_no_recv)"
	driver_stop ours
}

# OpenSM itself could not open umad64, so its port gets umad63.
a_long_name_and_umad64_open() {
	ip -n linux link set ib0 down
	stop_sm
	rmmod vib
	add_roce {1..62}
	modprobe vib
	start_sm
	equals "$(</sys/class/infiniband_mad/umad64/ibdev)" vib1
	rdma dev set vib1 name $LONG_NAME
	doctor 0 --device $LONG_NAME
}

check another_namespace_is_told_to_move_the_adapter
wait_for 30 rdma system set netns shared 2>/dev/null
modprobe -a dummy rdma_rxe
check soft_roce_conforms

start_sm
check doctor_advises_a_command_that_works
start_linux
check guests_cost_one_command_a_turn unit_test guests_cost_the_adapter_one_command_a_turn
check a_missing_group_is_no_flood_in_the_subnet_managers_log
check a_driver_that_was_alone_leaves_every_group
check beside_the_kernel_it_leaves_only_as_a_sender
check a_port_without_a_guid_is_waited_for
check an_xdr_port_shows_its_whole_rate
check a_missing_pkey_is_not_looked_for_until_the_port_changes
check datagrams_that_found_no_buffer_show_in_status
check everything_is_released holds_nothing vib1
check the_adapters_saw_no_misuse assert_clean vib0 vib1
check a_late_answer_is_waited_for unit_test the_kernel_remembers_a_request
check a_long_name_and_umad64_open
