#!/bin/bash
set -euo pipefail
repository=${SETTING_REPOSITORY%/}

echo "step: adding NVIDIA's repository"
# This package has the repository's key. Its source list is replaced, so that a mirror works too.
if ! curl --fail --silent --show-error --location --output /keyring.deb "$repository/cuda-keyring_1.1-1_all.deb"; then
    echo "E: cannot reach $repository; give a mirror with --set repository=URL, or use the recipe nvidia"
    exit 1
fi
dpkg --install /keyring.deb
rm -f /keyring.deb /etc/apt/sources.list.d/cuda-*
echo "deb [signed-by=/usr/share/keyrings/cuda-archive-keyring.gpg] $repository/ /" >/etc/apt/sources.list.d/cuda.list
apt-get update --error-on=any
[[ -z $SETTING_BRANCH ]] || apt-get install --yes "nvidia-driver-pinning-$SETTING_BRANCH"

bash /usr/lib/gpucloud/install-nvidia nvidia-kernel-open-dkms nvidia-driver-cuda nvidia-container-toolkit
nvidia-ctk runtime configure --runtime=docker
