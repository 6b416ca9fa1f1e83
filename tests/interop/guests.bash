# shellcheck shell=bash
# For scenarios with more than the two customary nodes. Source it after common.sh.
# A guest is a namespace with an interface eth0. Guest N has a MAC that ends in N.

# batch NETNS COMMAND...: several "ip" commands in one process, since the guest is slow to start one.
batch() { ip -n "$1" -batch - <<<"$(printf '%s\n' "${@:2}")"; }

# set_sysctl NETNS NAME=VALUE...
set_sysctl() { inside "$1" sysctl -qw "${@:2}"; }

guest_mac() { printf '52:54:00:00:00:%02x' "$1"; }

# plug_guests N...: makes namespaces gN, joined by veth to the bridge br0 in "ours".
plug_guests() {
	local n namespaces=() links=()
	for n; do
		namespaces+=("netns add g$n")
		links+=("link add to$n up master br0 mtu 2044 type veth peer eth0 netns g$n mtu 2044 address $(guest_mac "$n")")
	done
	ip -batch - <<<"$(printf '%s\n' "${namespaces[@]}")"
	batch ours "${links[@]}"
}

# configure_guest N [IP_COMMAND...]: gives it 10.0.0.N and fd00::N.
configure_guest() {
	batch "g$1" 'link set lo up' "address add 10.0.0.$1/24 brd + dev eth0" \
		"address add fd00::$1/64 dev eth0 nodad" 'link set eth0 up' "${@:2}"
}

# all_answer NETNS ADDRESS...: each answers one of twenty pings, a second apart.
# fping's status is 1 when the time ran out, and greater for an error.
all_answer() {
	inside "$1" fping --unreach --retry 20 --timeout 1000 --backoff 1 "${@:2}" >&2 ||
		return $(($? == 1 ? TIMED_OUT : 1))
}

# address_of NETNS INTERFACE PATTERN: the usable address that matches.
address_of() {
	[[ $(ip -n "$1" -o address show dev "$2" -tentative) =~ \ inet6?\ ($3)/ ]] && echo "${BASH_REMATCH[1]}"
}

# await_address NETNS INTERFACE PATTERN
await_address() { wait_for 60 address_of "$@"; }

# link_address_of NETNS IP: what that namespace's neighbour cache has for it.
link_address_of() {
	[[ $(ip -n "$1" neigh show "$2") =~ lladdr\ ([0-9a-f:]+) ]] && echo "${BASH_REMATCH[1]}"
}

# all_differ WORD...
all_differ() {
	local word
	local -A seen=()
	for word; do seen[$word]=1; done
	equals "${#seen[@]} different in: $*" "$# different in: $*"
}

# spawn NAME NETNS COMMAND...: runs it in the background until "finish NAME", logging to NAME.log.
spawn() {
	: >"$LAB_OUT/$1.log"
	ip netns exec "${@:2}" >>"$LAB_OUT/$1.log" 2>&1 &
	echo $! >"/run/$1.spawned"
	disown $!
}

# finish NAME...
finish() {
	local name
	for name; do kill "$(<"/run/$name.spawned")"; done
	for name; do wait_for 20 process_is_gone "$(<"/run/$name.spawned")"; done
}

# logged NAME TEXT
logged() { [[ $(<"$LAB_OUT/$1.log") == *"$2"* ]]; }

# start_other [OPTION...]: a second instance of the driver, in the namespace "other". It shares our
# port rather than Linux's, because the kernel leaves groups on behalf of its whole port.
start_other() { driver_up other --mac 02:00:00:00:00:03 "$@"; }

# In place of the clients' own scripts, which start dozens of processes.
cat >/run/configure <<'SCRIPT'
#!/bin/sh
case $1$reason in
bound | renew) exec ip address replace "$ip/$mask" brd + dev "$interface" ;;
BOUND6) exec ip address replace "$new_ip6_address/128" dev "$interface" ;;
esac
SCRIPT
chmod +x /run/configure
UDHCPC=(udhcpc --foreground --script /run/configure --retries 30 --timeout 2)

# start_dhcpv6_client NETNS INTERFACE
start_dhcpv6_client() {
	await_address "$1" "$2" 'fe80[0-9a-f:]+' >/dev/null
	spawn dhclient "$1" dhclient -6 -d -v -sf /run/configure -lf /run/dhclient.leases --no-pid "$2"
}

# lease NETNS INTERFACE: asks anew, with no memory of an earlier lease, and prints the address.
lease() {
	local log
	ip -n "$1" -4 address flush dev "$2"
	log=$(inside "$1" "${UDHCPC[@]}" --interface "$2" --quit --now 2>&1) || true
	[[ $log =~ lease\ of\ ([0-9.]+) ]] || { echo "$log" >&2 && return 1; }
	echo "${BASH_REMATCH[1]}"
}

# start_dnsmasq NAME NETNS OPTION...
start_dnsmasq() {
	spawn "$1" "$2" dnsmasq --keep-in-foreground --conf-file=/dev/null --port=0 --user=root --no-ping \
		--pid-file= --dhcp-leasefile="/run/$1.leases" --log-dhcp --log-facility=- "${@:3}"
	wait_for 30 listening "$2" -u 67
}

# listen NAME NETNS INTERFACE GROUP: collects what is sent to a group's port 9.
listen() {
	local address=UDP4-RECV:9,reuseaddr,bind=$4,ip-add-membership=$4:$3
	[[ $4 != *:* ]] || address="UDP6-RECV:9,reuseaddr,bind=[$4],ipv6-join-group=[$4]:$3"
	spawn "$1" "$2" socat -u "$address" -
}

# say NETNS INTERFACE ADDRESS WORD: one datagram to port 9.
say() {
	local address=UDP4-DATAGRAM:$3:9,broadcast
	[[ $3 != *:* ]] || address="UDP6-DATAGRAM:[$3]:9"
	inside "$1" socat -u - "$address,so-bindtodevice=$2" <<<"$4"
}

says_and_is_heard() { say "${@:2}" && logged "$1" "$5"; }

# hears LISTENER NETNS INTERFACE GROUP: something that NETNS says from now on arrives.
hears() { wait_for 30 says_and_is_heard "$@" "$2-$EPOCHREALTIME"; }
