#!/bin/bash
# Runs inside the new image, after its packages and files are in place.
set -euo pipefail

modules_dir=$(echo /usr/lib/modules/*)
version=${modules_dir##*/}

# The uncompressed kernel boots through PVH, seconds faster under emulation. The x86 boot protocol gives the
# payload's place; the payload ends in four bytes that hold its uncompressed size.
extract_kernel() {
    local image=/boot/vmlinuz-$version setup_sectors offset length
    setup_sectors=$(od -An -tu1 -j 497 -N 1 "$image")
    offset=$(od -An -tu4 -j 584 -N 4 "$image")
    length=$(od -An -tu4 -j 588 -N 4 "$image")
    dd if="$image" iflag=skip_bytes,count_bytes skip=$(((setup_sectors + 1) * 512 + offset)) count=$((length - 4)) \
        bs=1M status=none | zstd -dq >/boot/gpucloud/kernel
}

make_initramfs() {
    local tree number=10 applet module
    tree=$(mktemp -d)
    mkdir "$tree"/{bin,dev,modules,root}
    cp /usr/bin/busybox "$tree/bin/"
    for applet in insmod mkdir mount switch_root tar; do
        ln -s busybox "$tree/bin/$applet"
    done
    install -m 755 /usr/lib/gpucloud/loader "$tree/init"
    for module in $(modprobe -S "$version" --show-depends -a virtio_pci virtio_blk virtio_net virtio_console veth ext4 |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }'); do
        number=$((number + 1))
        xz -dc "$module" >"$tree/modules/$number.ko"
    done
    (cd "$tree" && find . | busybox cpio -o -H newc) >/boot/gpucloud/initramfs
    rm -r "$tree"
}

extract_kernel
make_initramfs
# The kernel comes from outside the disk, so its modules must stay as they are.
dpkg-query --show --showformat='${db:Status-Status} ${Package}\n' 'linux-image-*' | sed -n 's/^installed //p' |
    xargs apt-mark hold

useradd --create-home --shell /bin/bash --groups adm,sudo,video,render cloud
echo 'cloud ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/gpucloud
chmod 440 /etc/sudoers.d/gpucloud
mkdir -p /etc/gpucloud/preempt.d /var/lib/cloud/seed
ln -s /run/gpucloud/seed /var/lib/cloud/seed/nocloud
printf '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n' >/etc/hosts
echo 'LANG=C.UTF-8' >/etc/locale.conf
rm /etc/ssh/ssh_host_*
# These run a shell at every login, only to print the kernel's version.
sed -i '/pam_motd/d' /etc/pam.d/sshd

systemctl disable ssh.service sshd-keygen.service
systemctl enable ssh.service gpucloud-agent.service serial-getty@ttyS0.service
# Masked: timers that would use the network, a /tmp that would be mounted over an early login's files, and units
# with nothing to do in this guest.
systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer e2scrub_reap.service tmp.mount \
    getty@tty1.service getty-static.service sshd-keygen.service ldconfig.service systemd-firstboot.service \
    systemd-hwdb-update.service systemd-journal-catalog-update.service systemd-sysusers.service \
    systemd-update-done.service systemd-pstore.service systemd-remount-fs.service sys-kernel-config.mount \
    sys-kernel-debug.mount sys-kernel-tracing.mount modprobe@{configfs,drm,efi_pstore}.service
# SSH needs none of these, and under emulation each competes with it for seconds.
for unit in systemd-{journald,modules-load,random-seed,sysctl,udev-trigger,udev-load-credentials}.service \
    systemd-tmpfiles-setup-dev-early.service kmod-static-nodes.service modprobe@.service dev-{hugepages,mqueue}.mount; do
    mkdir -p "/etc/systemd/system/$unit.d"
    printf '[Unit]\nAfter=ssh.service\n' >"/etc/systemd/system/$unit.d/gpucloud.conf"
done
# iproute2 brings libbpf, and systemd then spends a sixth of the boot probing for features that no unit here uses.
# This empty file makes PID 1 alone behave as on a Debian without the library.
mkdir /usr/lib/gpucloud/without-bpf
touch /usr/lib/gpucloud/without-bpf/libbpf.so.1
mkdir -p /etc/systemd/system-generators /etc/tmpfiles.d
for generator in /usr/lib/systemd/system-generators/*; do
    [[ $generator == *fstab* ]] || ln -s /dev/null "/etc/systemd/system-generators/${generator##*/}"
done
# Logins must work before the boot has finished, and must not have their files in /tmp removed by it.
ln -s /dev/null /etc/tmpfiles.d/systemd-nologin.conf
ln -s /dev/null /etc/tmpfiles.d/tmp.conf
