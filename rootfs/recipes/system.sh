# Finishes Debian's part of the system drive. mmdebstrap runs this with the new root as $1.
root=$1
export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"

# The kernel is unpacked rather than installed, which would pull in udev and an initramfs generator.
meta="linux-image-cloud-$(chroot "$root" dpkg --print-architecture)"
kernel=$(apt-cache depends "$meta" | sed -n 's/^ *Depends: \(linux-image-[0-9].*\)/\1/p' | head -n 1)
mkdir "$root/kernel"
(cd "$root/kernel" && apt-get -o APT::Sandbox::User=root download "$kernel" && dpkg-deb --extract ./*.deb files)
mv "$root"/kernel/files/boot/vmlinuz-* "$root/boot/vmlinuz"
mv "$root/kernel/files/usr/lib/modules" "$root/usr/lib/modules"
cp -r "$root"/kernel/files/usr/share/doc/* "$root/usr/share/doc/"
dpkg-deb --field "$root"/kernel/*.deb > "$root/boot/kernel.control"
rm -r "$root/kernel"

# Unpacking xz takes an emulated guest far longer than loading the module does.
find "$root/usr/lib/modules" -name '*.ko.xz' -print0 | xargs -0 -r -n 100 -P 2 xz --decompress
chroot "$root" depmod "$(ls "$root/usr/lib/modules")"

mkdir "$root/workload" "$root/scratch" "$root/image"
# /opt is appended to a copy of this drive, so that a change to the agent needs no new Debian.
rmdir "$root/opt"
