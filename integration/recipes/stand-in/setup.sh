#!/bin/bash
set -euo pipefail
driver_version=580.95.05
libraries=/usr/lib/x86_64-linux-gnu

compile() {
    rustc --edition 2024 -O -Cpanic=abort -Cstrip=symbols "$@"
}

cd /usr/src/stand-in
compile --crate-type cdylib library.rs -o $libraries/libcuda.so.1
# A copy has its own state in a process that loads both libraries, and a link would not.
cp $libraries/libcuda.so.1 $libraries/libamdhip64.so.5
compile nvidia_smi.rs -o /usr/bin/nvidia-smi
compile gpu_poke.rs -o /usr/bin/gpu-poke
apt-get purge --yes --auto-remove rustc
ldconfig

ln -s true /usr/bin/nvidia-modprobe
chmod 755 /usr/bin/stand-in-module /usr/bin/nv-fabricmanager

echo $driver_version >/boot/gpucloud/driver_version
echo 13.0 >/boot/gpucloud/cuda_version
echo $driver_version >/etc/stand-in-fabric-manager-version
# An empty package puts Fabric Manager into the image's manifest, as the real package does.
package=$(mktemp -d)
mkdir "$package/DEBIAN"
cat >"$package/DEBIAN/control" <<END
Package: nvidia-fabricmanager
Version: $driver_version-1
Architecture: all
Maintainer: gpucloud
Description: a stand-in
END
dpkg-deb --build "$package" "$package.deb"
dpkg --install "$package.deb"
rm -r "$package" "$package.deb"
