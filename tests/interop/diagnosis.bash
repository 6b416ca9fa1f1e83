# shellcheck shell=bash
# common.sh, and more for scenarios that expect "doctor" and "up" to refuse.
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"

# A command that the driver runs under, such as one that drops privileges.
wrapper=()

# doctor STATUS [OPTION...]: leaves the JSON in /run/report.
doctor() {
	local status=0
	"${wrapper[@]}" "$IPOIB" doctor --json "${@:2}" >/run/report || status=$?
	cat /run/report >>"$LAB_OUT/doctor.log"
	equals $status "$1"
}

finding() { jq -r --arg name "$1" '.checks[] | select(.name == $name) | join(" ")' /run/report; }

# blames CHECK WORDS...: that check, and no other, failed with those words.
blames() {
	equals "$(jq -r '[.checks[] | select(.status == "failed" and .remedy).name] | join(" ")' /run/report)" "$1"
	contains "$(finding "$1")" "${@:2}"
}

# both_refuse CHECK WORDS OPTION...: "up" exits 1 with the same words, and leaves nothing behind.
both_refuse() {
	local output status=0
	doctor 1 "${@:3}"
	blames "$1" "$2"
	output=$(timeout 60 "${wrapper[@]}" "$IPOIB" up tap0 "${@:3}" 2>&1) || status=$?
	echo "$output" >>"$LAB_OUT/up.log"
	((status != TIMED_OUT)) || return "$TIMED_OUT"
	equals $status 1
	contains "$output" "$2"
	[[ ! -e /sys/class/net/tap0 ]]
	holds_nothing vib1
}
