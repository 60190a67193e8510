#!/bin/bash
# Puts Kubernetes's programs and CoreDNS among the image's files.
set -euo pipefail
version=${SETTING_KUBERNETES#v} pinned=$SETTING_KUBERNETES_CHECKSUM
programs=(kubeadm kubelet kubectl kube-proxy kube-apiserver kube-controller-manager kube-scheduler)
target=$PWD/usr/local/bin
mkdir -p "$target"
work=$(mktemp -d -p "$PWD")
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() {
    echo "E: $*" >&2
    exit 1
}

check() {
    local what=$1 expected=$2 found
    found=$(sha256sum | cut -d' ' -f1)
    echo "$what: SHA-256 $found" >&2
    [[ $found == "${expected:-$found}" ]] || fail "$what should have the SHA-256 $expected, and not $found"
}

download() {
    curl --fail --silent --show-error --location --remote-name "$1" ||
        fail "cannot fetch $1; give --set kubernetes_mirror=URL, or install micromamba"
}

# It checks each package against its channel's index.
from_conda_forge() {
    micromamba create --yes --quiet --no-deps --always-copy --prefix "$work/conda" --channel conda-forge "$@" >&2 ||
        fail "micromamba cannot install $*"
}

[[ $version =~ ^1\.([0-9]+)\.[0-9]+$ && ${BASH_REMATCH[1]} -ge 31 ]] ||
    fail "the setting kubernetes must be a whole version from 1.31.0 on, and not $version"
has_conda=$(command -v micromamba || true)

if [[ -n $has_conda && -z $SETTING_KUBERNETES_MIRROR ]]; then
    from_conda_forge kubernetes-{node,client,server}="$version"
    [[ $version != 1.34.3 ]] || pinned=${pinned:-e515a7e8a45f3a1095d0b14aee9655c98fff61baa37a153acf569b56a4c77719}
    mv "${programs[@]/#/conda/bin/}" "$target"
else
    mirror=${SETTING_KUBERNETES_MIRROR:-https://dl.k8s.io} archive=kubernetes-server-linux-amd64.tar.gz
    download "${mirror%/}/v$version/$archive"
    download "${mirror%/}/v$version/$archive.sha256"
    read -r published _ <"$archive.sha256" || true
    check "the release" "${published:-none}" <"$archive"
    tar -xzf "$archive" -C "$target" --strip-components=3 "${programs[@]/#/kubernetes/server/bin/}"
fi
(cd "$target" && cat "${programs[@]}") | check "Kubernetes $version" "$pinned"

if [[ -n $has_conda ]]; then
    rm -rf conda
    from_conda_forge coredns=1.8.4
    check CoreDNS c14c6f4a6aeabacd6fd5e4c29fd0047b008a87aa81bab68f952d202e0ba04ea7 <conda/bin/coredns
    mv conda/bin/coredns "$target"
else
    download https://github.com/coredns/coredns/releases/download/v1.12.1/coredns_1.12.1_linux_amd64.tgz
    check CoreDNS 886206d686363cd7d71c62ac47287692b954da3dfc9bcbffedd80d4b69358001 <coredns_1.12.1_linux_amd64.tgz
    tar -xzf coredns_1.12.1_linux_amd64.tgz -C "$target" coredns
fi
