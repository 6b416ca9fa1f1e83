#!/bin/bash
# Each kind of pool memory, broken DMA paths, and adapters with less to offer.
# shellcheck source=diagnosis.bash
. "$(dirname "$0")/diagnosis.bash"

# broken_dma KNOB WORDS
broken_dma() {
	knob vib1 "$1" 1
	# shellcheck disable=SC2064
	trap "knob vib1 $1 0" EXIT
	both_refuse dma_probe "$2" --device vib1
}

# carries_traffic POOL_MEMORY
carries_traffic() {
	doctor 0 --device vib1 --pool-memory "$1"
	start_ours --pool-memory "$1"
	wait_reachable
	transfers ours linux 10.0.0.1 256
	transfers linux ours 10.0.0.2 256
	[[ $1 != *huge* ]] || grep -q '^VmFlags:.* dc .*ht' "/proc/$(driver_pid ours)/smaps"
	driver_stop ours
}

a_pool_file_is_private_and_survives_a_crash() {
	start_ours --pool-memory file:/dev/shm/pool
	wait_reachable
	doctor 1 --device vib1 --pool-memory file:/dev/shm/pool
	blames pool_memory 'in use'
	kill -KILL "$(driver_pid ours)"
	driver_exits ours 137
	[[ -s /dev/shm/pool ]]
	start_ours --pool-memory file:/dev/shm/pool
	wait_reachable
	driver_stop ours
}

a_file_with_data_is_untouched() {
	echo precious >/dev/shm/notes
	both_refuse pool_memory 'holds data' --device vib1 --pool-memory file:/dev/shm/notes
	equals "$(</dev/shm/notes)" precious
}

memory_that_cannot_be_pinned() {
	both_refuse pool_memory 'cannot be registered' --device vib1 --pool-memory file:/dev/vib_bar
}

too_little_locked_memory() {
	wrapper=(prlimit --memlock=65536 setpriv --bounding-set -ipc_lock)
	both_refuse locked_memory 'need 4325376 bytes of locked memory, and the limit is 65536' --device vib1
	blames locked_memory LimitMEMLOCK=8M '--ulimit memlock=8388608'
	wrapper=(prlimit --memlock=8388608 setpriv --bounding-set -ipc_lock)
	doctor 0 --device vib1
}

an_adapter_without_srqs_serves_one_station() {
	knob vib1 no_srq 1
	trap 'knob vib1 no_srq 0' EXIT
	carries_traffic heap
}

a_port_that_needs_a_grh_on_everything() {
	knob vib1 grh_required 1
	trap 'knob vib1 grh_required 0' EXIT
	carries_traffic heap
}

holds_no_device() { [[ -z $(find "/proc/$(driver_pid ours)/fd" -lname '*infiniband*') ]]; }

removal_is_not_held_up() {
	start_ours
	timeout 30 rmmod vib
	wait_for 20 driver_logged ours 'adapter is gone'
	wait_for 20 fails has_carrier ours ib0
	wait_for 20 holds_no_device
	driver_stop ours
}

start_sm --sweep 0
start_linux

check too_little_locked_memory
mkdir /run/huge
mount -t hugetlbfs none /run/huge
check missing_huge_pages both_refuse pool_memory vm.nr_hugepages --device vib1 --pool-memory hugepages
check an_empty_hugetlbfs both_refuse pool_memory vm.nr_hugepages --device vib1 --pool-memory file:/run/huge/pool
echo 4 >/proc/sys/vm/nr_hugepages
check huge_pages carries_traffic hugepages
check a_hugetlbfs_file carries_traffic file:/run/huge/pool
check a_shared_memory_file carries_traffic file:/dev/shm/pool
check a_pool_file_is_private_and_survives_a_crash
check a_file_with_data_is_untouched
check memory_that_cannot_be_pinned
check an_adapter_without_srqs_serves_one_station
check a_port_that_needs_a_grh_on_everything
check the_adapters_saw_no_misuse assert_clean vib0 vib1

check unreadable_memory broken_dma no_read 'cannot read'
check stale_reads broken_dma stale_reads coherent
check lost_writes broken_dma lost_writes 'cannot write'

check removal_is_not_held_up
