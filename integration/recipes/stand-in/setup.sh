#!/bin/bash
set -euo pipefail
rustc --edition 2024 --crate-type cdylib -O -Cstrip=symbols /usr/src/cuda.rs -o /usr/lib/x86_64-linux-gnu/libcuda.so.1
apt-get purge --yes --auto-remove rustc
ldconfig
printf 'install nvidia /bin/true\ninstall nvidia-uvm /bin/true\n' >/etc/modprobe.d/stand-in.conf
ln -s true /usr/bin/nvidia-modprobe
chmod 755 /usr/bin/nvidia-smi
