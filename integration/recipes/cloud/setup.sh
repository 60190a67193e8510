#!/bin/bash
# Leaves /boot/head.img, the first 9 MiB of a 2 GiB disk that boots through a BIOS or UEFI. The root comes after it.
set -euo pipefail
cp /boot/vmlinuz-* /boot/gpucloud/kernel
cp /boot/initrd.img-* /boot/gpucloud/initramfs
rm /etc/ssh/ssh_host_*
systemctl enable systemd-networkd

cd "$(mktemp -d)"
cat >grub.cfg <<END
search --label root --set root
linux $(echo /boot/vmlinuz-*) root=LABEL=root rw console=ttyS0 quiet cryptomgr.notests
initrd $(echo /boot/initrd.img-*)
boot
END
modules=(part_msdos ext2 search linux boot)
grub-mkimage --format i386-pc --prefix / --config grub.cfg --output core.img biosdisk "${modules[@]}"
grub-mkimage --format x86_64-efi --prefix / --config grub.cfg --output BOOTX64.EFI efi_gop "${modules[@]}"

cat /usr/lib/grub/i386-pc/boot.img core.img >/boot/head.img
dd if=/dev/zero of=/boot/head.img bs=1 seek=440 count=70 conv=notrunc status=none
truncate --size 2G /boot/head.img
printf 'label: dos\nstart=1MiB,size=8MiB,type=ef\nstart=9MiB,type=83,bootable\n' | sfdisk --quiet --wipe never /boot/head.img
truncate --size 9M /boot/head.img
mformat -i /boot/head.img@@1M -T 16384 ::
mmd -i /boot/head.img@@1M ::EFI ::EFI/BOOT
mcopy -i /boot/head.img@@1M BOOTX64.EFI ::EFI/BOOT/
