#!/bin/bash
# Installs, upgrades or removes Fumehood on this host: checks the bundle, then runs its playbook with its own Ansible.
set -euo pipefail
umask 022
unset "${!FUMEHOOD_@}" # The caller's own would steer the commands that the playbook runs.

usage() {
    cat <<'END'
Usage: sudo ./install.sh [OPTION]...

Installs Fumehood from this bundle, or upgrades it. A later run remembers the names, the port and the certificates.

  --name HOST          the name by which people reach the console (default: this host's)
  --port N             its HTTPS port (default: 443)
  --certificate FILE   the site's certificate chain, in PEM (default: a self-signed one)
  --key FILE           that certificate's key, in PEM, with no passphrase
  --sandbox-domain NAME        serve sandboxes' ports at *.NAME; `none` stops that
  --sandbox-certificate FILE   a certificate chain for *.NAME (default: a self-signed one)
  --sandbox-key FILE           that certificate's key
  --site FILE          a site.yaml to apply
  --drain-timeout S    how long an upgrade waits for tasks (default: 600)
  --check              check the bundle and the host, and change nothing
  --uninstall          remove Fumehood, and keep its data, settings and backups
  --purge              with --uninstall: delete those too
END
}

refuse() {
    echo "install.sh: $1" >&2
    exit 2
}

bundle=$(dirname "$(readlink -f "$0")")
declare -A given=()
action=install
while (($#)); do
    [[ $1 == --*=* ]] && set -- "${1%%=*}" "${1#*=}" "${@:2}"
    case $1 in
    --name | --port | --drain-timeout | --sandbox-domain)
        [[ -n ${2-} ]] || refuse "$1 needs a value"
        given[${1#--}]=$2
        shift
        ;;
    --certificate | --key | --site | --sandbox-certificate | --sandbox-key)
        [[ -f ${2-} ]] || refuse "$1 needs a file, and '${2-}' is not one"
        given[${1#--}]=$(readlink -f -- "$2")
        shift
        ;;
    --check | --uninstall)
        [[ $action == install ]] || refuse "give either --check or --uninstall"
        action=${1#--}
        ;;
    --purge) given[purge]=true ;;
    -h | --help) usage && exit ;;
    *) refuse "unknown option '$1'; see --help" ;;
    esac
    shift
done
[[ ! -v given[purge] || $action == uninstall ]] || refuse "--purge goes with --uninstall"
[[ ${given[certificate]+x} == "${given[key]+x}" ]] || refuse "--certificate and --key go together"
[[ ${given[sandbox-certificate]+x} == "${given[sandbox-key]+x}" ]] || refuse "--sandbox-certificate and --sandbox-key go together"
[[ ${given[drain-timeout]-0} =~ ^[0-9]+$ ]] || refuse "--drain-timeout needs a whole number of seconds"
[[ -f $bundle/SHA256SUMS ]] ||
    refuse "$bundle has no SHA256SUMS. Run the install.sh of an unpacked bundle, which \`fumehood bundle\` builds."
((EUID == 0)) || refuse "run this as root: sudo ./install.sh"

# Opened for reading, so that a refusal leaves no file behind.
exec {lock}</opt
flock --nonblock "$lock" || refuse "another install.sh is running on this host"

echo "Checking the bundle and this host"
[[ $action == uninstall ]] && checks=(bundle) || checks=(bundle host)
SANDBOX_DOMAIN=${given[sandbox-domain]-} \
    bash "$bundle/ansible/scripts/preflight.sh" "$bundle" "${given[name]-}" "${given[port]-}" "${checks[@]}" >/dev/null
if [[ $action == check ]]; then
    echo "The bundle is whole, and this host is ready for it."
    exit
fi

if [[ $(dpkg-query --show --showformat '${db:Status-Status}' python3 2>/dev/null) != installed ]]; then
    echo "Installing Python from the bundle"
    bash "$bundle/ansible/scripts/packages.sh" "$bundle" python3 >/dev/null
fi

# Not in /tmp, which a hardened host mounts noexec.
work=$(mktemp -d /opt/.fumehood-installer.XXXXXX)
trap 'rm -rf "$work"' EXIT
tar -xzf "$bundle/ansible.tar.gz" -C "$work"

# As JSON that Ansible never reads as a template, whatever characters a file's name has.
options=(bundle "$bundle" verified true)
for option in "${!given[@]}"; do options+=("${option//-/_}" "${given[$option]}"); done
/usr/bin/python3 -I - "${options[@]}" >"$work/options.json" <<'END'
import json, sys
pairs = zip(sys.argv[1::2], sys.argv[2::2])
json.dump({f"fumehood_{name}": {"__ansible_unsafe": value} for name, value in pairs}, sys.stdout)
END

export LC_ALL=C.UTF-8 ANSIBLE_CONFIG=$bundle/ansible/ansible.cfg ANSIBLE_HOME=$work/home ANSIBLE_REMOTE_TMP=$work/tmp
# Through a pipe, since Ansible refuses a terminal that another program left non-blocking.
"$work/bin/python" -I -W ignore -m ansible playbook --inventory localhost, --connection local \
    --extra-vars "@$work/options.json" "$bundle/ansible/$action.yml" </dev/null 2>&1 {lock}<&- | cat
