#!/bin/bash
set -euo pipefail
modules_dir=$(echo /usr/lib/modules/*)
# The driver is part of the kernel, and has its version.
modinfo -k "${modules_dir##*/}" --field vermagic amdgpu | cut -d' ' -f1 >/boot/gpucloud/driver_version
apt-mark hold firmware-amd-graphics
