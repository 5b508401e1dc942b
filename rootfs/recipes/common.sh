# Runs last for every recipe: leaves no trace of the machine that built it, or of its mirror.
rm -f "$1/etc/apt/sources.list" "$1"/etc/apt/sources.list.d/* "$1/etc/apt/apt.conf.d/99mmdebstrap"
rm -f "$1/etc/resolv.conf" "$1/etc/hostname"
find "$1/var/lib/apt/lists" "$1/var/cache/apt" "$1/var/log" -type f -delete
printf 'sandbox\n' > "$1/etc/hostname"
printf '127.0.0.1 localhost\n::1 localhost\n' > "$1/etc/hosts"
: > "$1/etc/resolv.conf"
