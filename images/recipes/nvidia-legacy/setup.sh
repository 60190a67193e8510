#!/bin/bash
exec bash /usr/lib/gpucloud/install-nvidia nvidia-kernel-dkms
