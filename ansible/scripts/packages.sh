#!/bin/bash
# Installs Debian packages from the bundle alone, and leaves the host's own apt sources and lists as they are.
# Usage: packages.sh BUNDLE [PACKAGE]...      (by default, all that the appliance needs)
set -euo pipefail
export LC_ALL=C DEBIAN_FRONTEND=noninteractive

bundle=$1
shift
(($#)) && packages=("$@") || mapfile -t packages <"$bundle/debs/wanted.txt"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/none"
ln -s "$bundle/debs" "$work/debs"
# The bundle's manifest vouches for these packages.
echo "deb [trusted=yes] file:$work/debs ./" >"$work/sources.list"
apt=(apt-get -q -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/none"
    -o Dir::State::Lists="$work/lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=
    -o APT::Sandbox::User=root -o Acquire::Languages=none -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-confold)

# Debian's nginx would start a default site on port 80. Fumehood runs its own instance, so where it brings nginx in,
# that one stays off.
if [[ " ${packages[*]} " == *" nginx "* && ! -e /usr/sbin/nginx ]]; then
    systemctl --quiet mask nginx.service
fi

"${apt[@]}" update >/dev/null
"${apt[@]}" install --yes --no-install-recommends --no-remove "${packages[@]}"
