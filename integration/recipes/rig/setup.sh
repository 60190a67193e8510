#!/bin/bash
set -euo pipefail
# These start in the tests that need them, libvirt by its sockets.
systemctl disable libvirtd.service libvirt-guests.service nfs-server.service nfs-client.target nfs-blkmap.service \
    fsidd.service rpcbind.service rpcbind.socket
systemctl enable libvirtd.socket virtlogd.socket
