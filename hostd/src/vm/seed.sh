#!/bin/sh
# cloud-init runs this at each boot of an imported image, before it starts sshd.
set -e
home=/run/gpucloud
[ ! -e $home/agent ] || exit 0
mkdir -p $home
# A file system of its own, since /run may be mounted noexec.
mount -t tmpfs -o mode=755,nosuid,nodev gpucloud $home
mkdir $home/disk
mount -t vfat -o ro,umask=077 /dev/vdb $home/disk
cp $home/disk/agent $home/disk/*.json $home/
umount $home/disk
chmod 755 $home/agent
chmod 644 $home/boot.json
if [ -d /run/systemd/system ]; then
    systemd-run --no-block --unit gpucloud-agent --property DefaultDependencies=no --property Restart=on-failure \
        --property Conflicts=shutdown.target --property Before=shutdown.target --property KillMode=process \
        $home/agent serve
else
    setsid $home/agent serve </dev/null >/dev/kmsg 2>&1 &
fi
