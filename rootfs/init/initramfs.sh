#!/bin/busybox sh
# The first program of a guest: loads the drivers for its drives, and hands over to the system drive.
set -e
export PATH=/bin
busybox mount -t proc proc /proc
busybox mount -t devtmpfs -o nosuid,mode=755 dev /dev
for module in /modules/*.ko; do
    insmod "$module"
done
mount -t squashfs -o ro /dev/vda /system
mount -o move /dev /system/dev
mount -o move /proc /system/proc
exec /bin/busybox switch_root /system /usr/bin/busybox sh /opt/fumehood/init/system.sh
