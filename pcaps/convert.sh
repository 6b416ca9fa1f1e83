#!/bin/bash
# Makes pcaps/converted again from pcaps/tap. Needs tshark, editcap and mergecap.
set -euo pipefail
cd "$(dirname "$0")/converted"

# raw NAME SOURCE ENCAPSULATION: the IP packets, less their Ethernet headers.
raw() { tshark -r "../tap/$2.pcap" -Y 'not arp' -w - | editcap -F pcap -C 14 -L -T "$3" - "$1.pcap"; }

raw raw-ip dhcpcd rawip
raw raw-ipv4 ipv4 rawip4
raw raw-ipv6 ipv6 rawip6

# Wireshark wraps Ethernet in ERF only on the way to ERF's own file format.
erf=$(mktemp)
trap 'rm "$erf"' EXIT
mergecap -F erf -w "$erf" ../tap/ipv4.pcap
editcap -F nsecpcap "$erf" erf-ethernet.pcap

{
    head -c 1000 ../tap/udhcpc.pcap | gzip -n
    tail -c +1001 ../tap/udhcpc.pcap | gzip -n
    head -c 512 /dev/zero
} >padded.pcap.gz
