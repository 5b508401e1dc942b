# Process 1 of a guest, in busybox's shell: mounts the workload's root, and runs the agent for as long as the VM lives.
# The drives are the system drive (vda), the image (vdb) and the scratch disk (vdc).
set -e
trap 'reboot -f' EXIT  # Both runtimes take a reboot as the end of the VM.
export PATH=/usr/sbin:/usr/bin

mount -t sysfs -o nosuid,nodev,noexec sys /sys
mount -t cgroup2 -o nosuid,nodev,noexec cgroup /sys/fs/cgroup
mount -t tmpfs -o nosuid,nodev,mode=755 run /run
mount -t tmpfs -o nosuid,nodev,mode=1777 tmp /tmp

mkdir -p /dev/pts /dev/shm
mount -t devpts -o nosuid,noexec,gid=5,mode=620,ptmxmode=666 devpts /dev/pts
mount -t tmpfs -o nosuid,nodev,mode=1777 shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
ln -s /proc/self/fd/1 /dev/stdout
ln -s /proc/self/fd/2 /dev/stderr

# busybox's own modprobe does not follow soft dependencies.
/usr/sbin/modprobe -a overlay nf_tables nft_chain_nat nft_redir

# Zeroing the inode tables would only fill the sparse file behind the scratch disk.
mount -t ext4 -o noatime,noinit_itable,nobarrier,discard /dev/vdc /scratch
mkdir -m 755 /scratch/upper /scratch/work
mkdir -m 700 /scratch/spool
mount -o bind /scratch/spool /spool
mount -t squashfs -o ro /dev/vdb /image
mount -t overlay -o noatime,redirect_dir=on,lowerdir=/image,upperdir=/scratch/upper,workdir=/scratch/work root /workload

# An image may lack these folders, or have a link or a file in their place.
for folder in proc sys dev; do
    if [ -L /workload/$folder ] || [ ! -d /workload/$folder ]; then
        rm -f /workload/$folder
        mkdir /workload/$folder
    fi
done
mount -t proc -o nosuid,nodev,noexec proc /workload/proc
mount -t sysfs -o nosuid,nodev,noexec sys /workload/sys
mount -o rbind /dev /workload/dev
if [ ! -e /workload/tmp ] && [ ! -L /workload/tmp ]; then
    mkdir -m 1777 /workload/tmp
fi
ip link set lo up

# Chromium and other runtimes reserve far more than they touch, which the default refuses in a small VM.
echo 1 > /proc/sys/vm/overcommit_memory
echo -1000 > /proc/self/oom_score_adj
ulimit -n 65536
export PYTHONPATH=/opt/fumehood PYTHONDONTWRITEBYTECODE=1 LANG=C.UTF-8

# The kernel passes on `link=serial` from its command line.
if [ "$link" = serial ]; then
    export FUMEHOOD_MULTIPLEXER=/run/multiplexer
    mkdir -m 700 $FUMEHOOD_MULTIPLEXER
    (
        until [ -e /dev/vport*p1 ]; do usleep 5000; done
        nice -n -10 python3 -S -m multiplexer /dev/vport*p1 $FUMEHOOD_MULTIPLEXER || :
        reboot -f
    ) &
else
    /usr/sbin/modprobe -a vmw_vsock_virtio_transport tcp_diag
fi

# The agent is not restarted: only its memory knows which commands have been started.
python3 -S -m agent
