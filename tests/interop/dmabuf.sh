#!/bin/bash
# Pools in dma-bufs from Linux's own exporters. The adapter and its provider's verb are stand-ins.
# kernel: 6.12
# cargo: test --no-run --lib --package ipoib-netstack --package ipoib
# shellcheck source=diagnosis.bash
. "$(dirname "$0")/diagnosis.bash"

exporters() { awk -v name="$1" '$5 == name' /sys/kernel/debug/dma_buf/bufinfo | wc -l; }

with_the_verb() { export LD_PRELOAD=$LAB_BUILD/dmabuf-verb.so; }

# carries_traffic DEVICE EXPORTER [OPTION...]
carries_traffic() {
	with_the_verb
	doctor 0 --device vib1 --pool-memory "dmabuf:$1" "${@:3}"
	start_ours --pool-memory "dmabuf:$1" "${@:3}"
	equals "$(exporters "$2")" 1
	# Each pool is an attachment, which an ordinary registration of the mapping would not be.
	equals "$(grep -c '^\s*vib.1$' /sys/kernel/debug/dma_buf/bufinfo)" 2
	wait_reachable
	transfers ours linux 10.0.0.1 256
	transfers linux ours fd00::2 256
	driver_stop ours
	wait_for 10 holds_nothing vib1
	equals "$(exporters "$2")" 0
}

a_provider_without_the_verb_is_refused() {
	both_refuse pool_memory 'has no ibv_reg_dmabuf_mr' --device vib1 --pool-memory dmabuf:/dev/udmabuf
	equals "$(counter vib1 mrs_registered)" 0
}

# The verdict takes an inline send, whose address must be the CPU's and not the adapter's.
an_unreadable_dmabuf_is_named() {
	with_the_verb
	knob vib1 no_read 1
	both_refuse dma_probe 'though it can write it' --device vib1 --pool-memory dmabuf:/dev/udmabuf
}

the_library_takes_a_descriptor() { contains "$("$PROGRAM" --ignored dmabuf 2>&1)" '1 passed'; }

start_sm
start_linux
check a_provider_without_the_verb_is_refused
check udmabuf carries_traffic /dev/udmabuf udmabuf
check a_heap_at_an_offset carries_traffic /dev/dma_heap/system system --pool-offset 0x3000
check the_library_takes_a_descriptor
check the_adapters_saw_no_misuse assert_clean vib0 vib1
check an_unreadable_dmabuf_is_named
