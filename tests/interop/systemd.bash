# shellcheck shell=bash
# common.sh, and more for scenarios that run the package under a real systemd and udev. Those are in
# the guest's first network namespace, where our interface then is too.
# shellcheck source=common.sh
. "$(dirname "$0")/common.sh"
# shellcheck source=guests.bash
. "$(dirname "$0")/guests.bash"

DOCS=$(dirname "$0")/../../docs

# sd COMMAND...: runs it beside systemd.
sd() { nsenter --target "$(</run/systemd.pid)" --pid --mount --cgroup "$@"; }

# The host's own services stay off, as do those that are slow or that the lab replaces.
install_package() {
	local unit
	rm -f /etc/systemd/system/*.wants/* /usr/sbin/policy-rc.d /etc/network/interfaces.d/*
	for unit in systemd-{tmpfiles-setup,logind,remount-fs,journal-catalog-update,firstboot,udev-trigger}.service \
		systemd-{sysusers,update-utmp,random-seed,binfmt,repart,ask-password-wall}.service \
		systemd-tmpfiles-clean.timer getty.target {ldconfig,opensm}.service; do
		ln -sf /dev/null "/etc/systemd/system/$unit"
	done
	dpkg --no-triggers --install "$PREPARED/new.deb" >&2
}

boot_systemd() {
	env -i container=lab unshare --pid --fork --mount-proc --cgroup sh -c \
		'mount -t cgroup2 cgroup2 /sys/fs/cgroup; exec /lib/systemd/systemd --system --unit=multi-user.target' \
		>"$LAB_OUT/systemd.out" 2>&1 &
	disown $!
	wait_for 20 pgrep --parent $! >/run/systemd.pid
	wait_for 120 test -S /run/systemd/private
	sd timeout 200 systemctl is-system-running --wait >&2 || (($? != TIMED_OUT)) || return "$TIMED_OUT"
	trap 'sd journalctl --no-pager >"$LAB_OUT/journal.log"' EXIT
}

# property UNIT NAME
property() { sd systemctl show --value --property "$2" "$1"; }

# recipe PAGE HEADING: the first block of code under that heading of docs/PAGE.md, for the lab's adapters.
recipe() {
	awk -v heading="## $2" '$0 == heading { found = 1 } found && /^```/ && ++fences == 2 { exit }
		fences == 1 && !/^```/' "$DOCS/$1.md" | sed 's/mlx5_0/vib1/; s/mlx5_1/vib0/' | grep .
}

# follow PAGE HEADING
follow() { recipe "$@" >/run/recipe && sd bash -eu /run/recipe >>"$LAB_OUT/recipes.log"; }

# pings [PING_OPTION...] ADDRESS: one from the first namespace is answered.
pings() { ping -n -q -c 1 -W 1 "$@" >/dev/null; }
