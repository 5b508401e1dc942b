# Process 1 of the emulated KVM host: runs the job on its disk (vdb), and packs what the job leaves onto vdc.
set -e
trap 'reboot -f' EXIT
export PATH=/opt/venv/bin:/usr/sbin:/usr/bin

mount -t sysfs sys /sys
mount -t cgroup2 cgroup /sys/fs/cgroup
mount -t tmpfs run /run
mkdir /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
for module in /modules/*.ko; do
    insmod "$module"
done
ip link set lo up

mount -t ext4 -o noatime,noinit_itable,nobarrier /dev/vdb /srv
chown -R 0:0 /srv/guest /srv/firecracker
mkdir -m 1777 /srv/tmp /srv/results
mkdir -m 700 /srv/home
# A link, not a mount: the data folder makes hard links to the guest's files, and those cannot cross a mount.
export TMPDIR=/srv/tmp HOME=/srv/home PYTHONUTF8=1 PYTHONUNBUFFERED=1 RESULTS=/srv/results
export FUMEHOOD_GUEST=/srv/guest FUMEHOOD_FIRECRACKER=/srv/firecracker

cd /srv/fumehood
status=0
sh /srv/job < /dev/null > "$(echo /dev/vport*p1)" 2>&1 || status=$?
echo $status > /srv/results/.status
tar -c -f /dev/vdc -C /srv/results .
sync
