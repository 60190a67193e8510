#!/bin/bash
# Starts the control plane, or starts it again, with new certificates. kubeadm configures it, but its programs run as
# services and not as pods, which needs no registry and no kubelet.
set -Eeuo pipefail
server=$1 tunnel_name=$2 pods=$3 own_pod_address=$4
# The cloud mounts the control plane's two volumes at these paths.
state=/var/lib/kubernetes claims=/srv/claims
log=/var/log/gpucloud-control-plane.log
exec 3>&2 &>"$log"
trap 'tail -n 3 "$log" | grep -v "stack trace" >&3' ERR
umask 077
export KUBECONFIG=/etc/kubernetes/admin.conf
cd /etc/kubernetes

await() {
    local what=$1
    shift
    for _ in {1..600}; do
        "$@" &>/dev/null && return
        sleep 0.5
    done
    echo "$what" && false
}

serve() {
    local unit=$1
    shift
    systemd-run --collect --unit "$unit" --property Restart=always --property RestartSec=2 --property TimeoutStopSec=10 \
        --property "RequiresMountsFor=$state" "$@"
}

serve_as_in_manifest() {
    local flags
    mapfile -t flags < <(sed -n 's/^    - --/--/p' "manifests/$1.yaml")
    serve "$1" "$1" "${flags[@]}"
}

phase() {
    kubeadm init phase "$@" --config kubeadm.yaml
}

await "its volume of state is not mounted" mountpoint "$state"
await "its volume for claims is not mounted" mountpoint "$claims"
chown root: "$state" "$claims"
mkdir -p "$state/pki"
ln -sfnT "$state/pki" pki
cp /run/gpucloud/ca.{crt,key} pki/

cat >kubeadm.yaml <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: ${server%:*}}
nodeRegistration: {criSocket: "unix:///run/containerd/containerd.sock"}
# Each node gets a token of its own.
bootstrapTokens: [{ttl: 1s}]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $(kubeadm version --output short)
controlPlaneEndpoint: "$server"
encryptionAlgorithm: ECDSA-P256
networking: {podSubnet: $pods, serviceSubnet: 10.96.0.0/16}
apiServer:
  certSANs: ["$tunnel_name"]
  # This machine reaches pods, but no Service.
  extraArgs: [{name: enable-aggregator-routing, value: "true"}]
controllerManager: {extraArgs: [{name: leader-elect, value: "false"}]}
scheduler: {extraArgs: [{name: leader-elect, value: "false"}]}
END
rm -f ./*.conf pki/{apiserver*,front-proxy-client.*} pki/etcd/{server,peer,healthcheck-client}.*
phase certs all
phase kubeconfig all
phase control-plane all
kubeadm kubeconfig user --client-name system:coredns --config kubeadm.yaml >coredns.conf
sync

systemctl stop coredns kube-{scheduler,controller-manager,apiserver} || true
systemctl stop kube-etcd || true
serve kube-etcd --property Type=notify --property Before=kube-apiserver.service etcd --data-dir "$state/etcd" \
    --{listen,advertise}-client-urls=https://127.0.0.1:2379 --client-cert-auth --listen-peer-urls "unix://$state/peer:0" \
    --cert-file "$PWD/pki/etcd/server.crt" --key-file "$PWD/pki/etcd/server.key" --trusted-ca-file "$PWD/pki/etcd/ca.crt"
serve_as_in_manifest kube-apiserver
await "the API server is not ready; see \`journalctl -u kube-apiserver\`" \
    curl --fail --max-time 20 --cacert pki/ca.crt "https://$server/readyz"
serve_as_in_manifest kube-controller-manager
serve_as_in_manifest kube-scheduler

# Before Kubernetes 1.34, kubeadm's last step here fails, because this machine is not a node.
phase upload-config all || kubectl get configmap kubelet-config --namespace kube-system
phase bootstrap-token
kubectl apply --server-side --force-conflicts --validate=false --filename - <<END
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "gpucloud:node-proxier"}
roleRef: {kind: ClusterRole, name: "system:node-proxier"}
subjects: [{kind: Group, name: "system:nodes"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "gpucloud:coredns"}
rules: [{apiGroups: ["", discovery.k8s.io], resources: [endpoints, endpointslices, namespaces, pods, services], verbs: [list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "gpucloud:coredns"}
roleRef: {kind: ClusterRole, name: "gpucloud:coredns"}
subjects: [{kind: User, name: "system:coredns"}]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system, labels: {k8s-app: kube-dns}}
spec: {clusterIP: 10.96.0.10, ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53, protocol: TCP}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kube-dns, namespace: kube-system, labels: {kubernetes.io/service-name: kube-dns}}
addressType: IPv4
endpoints: [{addresses: [$own_pod_address]}]
ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53, protocol: TCP}]
END
# Root owns the files of claims that were made without squashing, so a cluster that has such claims stays that way.
if ! kubectl get configmap gpucloud-claims --namespace kube-system; then
    squash=true
    compgen -G "$claims/pvc-*" && [[ ! -e $state/has-claim-settings ]] && squash=false
    kubectl create configmap gpucloud-claims --namespace kube-system --from-literal={clients=nodes,root-squash=$squash}
    touch "$state/has-claim-settings"
fi
# This is done only once, so that the cluster's users can choose another default.
if [[ ! -e $state/has-storage-class ]]; then
    kubectl apply --server-side --validate=false --filename - <<END
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: standard, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
provisioner: gpucloud/nfs
END
    touch "$state/has-storage-class"
fi

cat >Corefile <<END
. {
    bind $own_pod_address
    errors
    kubernetes cluster.local in-addr.arpa {
        kubeconfig /run/credentials/coredns.service/coredns.conf system:coredns@kubernetes
        pods insecure
        fallthrough in-addr.arpa
    }
    forward . /etc/resolv.conf
    cache 5
}
END
serve coredns --property DynamicUser=yes --property AmbientCapabilities=CAP_NET_BIND_SERVICE \
    --property=LoadCredential={Corefile:"$PWD"/Corefile,coredns.conf:"$PWD"/coredns.conf} \
    coredns -conf /run/credentials/coredns.service/Corefile

sed -n 's/^ *client-.*-data: //p' admin.conf | while read -r part; do base64 --decode <<<"$part"; done >/run/gpucloud/admin.new
mv /run/gpucloud/admin.{new,pem}
