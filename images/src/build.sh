#!/bin/bash
# Builds an image in WORK, as root (real or mapped) and as the first process of a PID namespace of its own.
# WORK/layers/N hold the recipes. Steps go to stdout and everything else to stderr. Closing stdin abandons the build.
set -euo pipefail
work=$1 suite=$2 components=$3 packages=$4 owner=$5
export PATH=$PATH:/usr/sbin:/sbin LC_ALL=C.UTF-8
umask 022
cd "$work"

bootstrap() {
    # Those two variables name files outside the new root.
    local hooks=() layer enter="env -u APT_CONFIG -u TMPDIR chroot"
    # shellcheck disable=SC2016 # mmdebstrap expands $1, the new root
    for layer in layers/*; do
        hooks+=(--customize-hook="mkdir -p \"\$1/boot/gpucloud\" && cp -r $layer/files/. \"\$1\""
            --customize-hook="cp $layer/setup.sh \"\$1/setup.sh\" && $enter \"\$1\" bash /setup.sh && rm \"\$1/setup.sh\"")
    done
    mmdebstrap --mode=unshare --variant=minbase --architectures=amd64 --components="$components" --include="$packages" \
        --keyring=/usr/share/keyrings/debian-archive-keyring.gpg "${hooks[@]}" "$suite" "$work/tree" </dev/null 2>&1 |
        while IFS= read -r line; do
            echo "$line" >&2
            case $line in
            "I: downloading packages"*) echo "downloading Debian $suite" ;;
            "I: installing essential"*) echo "installing the core packages" ;;
            "I: installing remaining"*) echo "installing the kernel and the other packages" ;;
            "step: "*) echo "${line#step: }" ;;
            "I: cleaning package lists"*) echo "finishing the system" ;;
            esac
        done
}

build() {
    bootstrap
    # These are copies of the building machine's own.
    rm -f tree/etc/{resolv.conf,hostname} tree/var/lib/dbus/machine-id
    : >tree/etc/machine-id
    mv tree/boot/gpucloud/{kernel,initramfs} .
    rm -rf facts
    mv tree/boot/gpucloud facts
    # shellcheck disable=SC2016 # dpkg-query expands these
    dpkg-query --admindir=tree/var/lib/dpkg --show --showformat='${db:Status-Status} ${Package}=${Version}\n' |
        sed -n 's/^installed //p' >facts/packages
    echo "writing the disk"
    # Tight, since the guest grows it, but with the journal and the inode density of a large disk.
    mke2fs -q -t ext4 -T default -b 4096 -m 1 -J size=64 -L root -d tree root \
        "$(($(du -sm tree | cut -f1) * 5 / 4 + 160))M" >&2
    chmod 644 kernel initramfs root
    chown -R "$owner" kernel initramfs root facts
}

clean() {
    kill -KILL -1 2>/dev/null || true
    wait 2>/dev/null
    rm -rf --one-file-system tree
}

rm -rf --one-file-system tree
trap clean EXIT
build &
{
    cat >/dev/null
    exit 1
} <&0 &
wait -n
