#!/bin/bash
set -euo pipefail
chmod 755 /usr/local/bin/{kube*,coredns}
# A cluster's network add-on puts its own plugins beside these.
mkdir -p /opt/cni/bin /etc/cni/net.d /etc/kubernetes/manifests /etc/kubernetes/kubelet.d
cp --link /usr/lib/cni/* /opt/cni/bin/

# The image of each pod's sandbox. With busybox it can also try a cluster that reaches no registry.
make_sandbox_image() (
    cd "$(mktemp -d)"
    mkdir -p root/{bin,tmp}
    cp /usr/bin/{busybox,catatonit} root/bin/
    busybox --list | grep -vx busybox | xargs -I{} ln -s busybox root/bin/{}
    tar -C root -cf layer.tar .
    cat >config.json <<END
{"architecture": "amd64", "os": "linux", "config": {"Cmd": ["/bin/catatonit", "-P"], "Env": ["PATH=/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum layer.tar | cut -d' ' -f1)"]}}
END
    echo '[{"Config": "config.json", "RepoTags": ["localhost/sandbox:1"], "Layers": ["layer.tar"]}]' >manifest.json
    tar -cf /usr/lib/gpucloud/sandbox.tar manifest.json config.json layer.tar
    rm -r "$PWD"
)
make_sandbox_image

apt-mark hold containerd
# A control plane needs no containerd, and a node no etcd or NFS server.
systemctl disable containerd.service nfs-server.service nfs-client.target nfs-blkmap.service nftables.service
systemctl mask etcd.service rpcbind.service rpcbind.socket rpc-statd.service rpc-statd-notify.service nfs-idmapd.service
