# Finishes the image `base`. mmdebstrap runs this with the new root as $1.
chroot "$1" useradd --uid 1000 --user-group --create-home --shell /bin/bash user
# The VM is the boundary, not the account, and agents' scripts expect `sudo apt-get install` to work.
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' > "$1/etc/sudoers.d/user"
chmod 0440 "$1/etc/sudoers.d/user"

# A sandbox is thrown away, so pip may install anywhere. The exclusion keeps an upgrade from bringing the marker back.
rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED
printf 'path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED\nforce-unsafe-io\n' > "$1/etc/dpkg/dpkg.cfg.d/sandbox"
printf 'Acquire::Languages "none";\n' > "$1/etc/apt/apt.conf.d/50sandbox"
