#!/bin/bash
exec bash /usr/lib/gpucloud/install-nvidia nvidia-open-kernel-dkms
