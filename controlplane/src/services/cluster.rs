use std::ops::RangeInclusive;

use gpucloud_api::timestamp;
use gpucloud_api::v1::cluster::State as ClusterState;
use gpucloud_api::v1::cluster_service_server::ClusterService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::{self, ClusterId, MAX_NAME_LENGTH, VolumeId};
use gpucloud_common::invalid;
use gpucloud_common::units::{GIB, format_mib};
use gpucloud_planner::placement::place_new;
use gpucloud_state::store::command::Action;
use gpucloud_state::{CLAIMS_PATH, State, store};
use prost::Message;
use tonic::{Request, Response, Status};

use super::call::{Call, Reply, paginate};
use super::storage::checked_size;
use super::{Api, cluster_view, vm_image};
use crate::kubernetes::client::Kube;
use crate::kubernetes::{authority, kubeconfig, members, tunnel};

const CONTROL_PLANE: &str = "-control";
const MIN_MEMORY_MIB: u32 = GIB;
/// etcd's own limit is 2 GiB, and compacting takes as much again.
const STATE_MIB: u32 = 4 * GIB;
const DEFAULT_STORAGE_MIB: u32 = 10 * GIB;
/// The least is Kubernetes's.
const TTL_S: RangeInclusive<u32> = 600..=7 * 86_400;
const DEFAULT_TTL_S: u32 = 12 * 3600;

impl<T: Message> Call<T> {
    fn new_cluster(&self, name: &str) -> Result<store::Cluster, Status> {
        ids::check_name("cluster", name)?;
        Ok(store::Cluster {
            id: ClusterId::from_entropy(self.leader.ambient.entropy()).to_string(),
            name: name.to_owned(),
            tenant_id: self.tenant().to_owned(),
            owner_id: self.user().to_owned(),
            ..store::Cluster::default()
        })
    }

    fn view(&self, state: &State, cluster: &store::Cluster) -> Cluster {
        cluster_view::cluster(state, &self.leader.sights.current(state, cluster), cluster)
    }

    fn reply_with_cluster(&self, name: &str) -> Reply<Cluster> {
        self.reply(|state| Ok(self.view(state, state.kubernetes.clusters.find(self.tenant(), name)?)))
    }
}

impl Call<CreateClusterRequest> {
    fn control_plane(&self, cluster: &store::Cluster) -> Result<store::Vm, Status> {
        let CreateClusterRequest { name, vcpus, memory_mib, image, .. } = self.message.clone();
        if name.len() + CONTROL_PLANE.len() > MAX_NAME_LENGTH {
            Err(invalid!("a cluster's name can have at most {} characters", MAX_NAME_LENGTH - CONTROL_PLANE.len()))?;
        }
        if memory_mib.is_some_and(|mib| mib < MIN_MEMORY_MIB) {
            Err(invalid!("a control plane needs a --memory of at least {}", format_mib(MIN_MEMORY_MIB)))?;
        }
        let vm = self.new_vm(&CreateVmRequest {
            name: name + CONTROL_PLANE,
            vcpus,
            memory_mib,
            image,
            ..Default::default()
        })?;
        let node = store::Node { cluster_id: cluster.id.clone(), is_control_plane: true, ..Default::default() };
        let vm = store::Vm { node: Some(node.into()), ..vm };
        self.leader.read(|state| vm_image::check_suits(state, &vm))?;
        Ok(vm)
    }

    async fn plan(&self) -> Result<Action, Status> {
        let cluster = self.new_cluster(&self.message.name)?;
        self.leader.read(|state| state.kubernetes.clusters.check_name(&cluster))?;
        let (mut vm, mut volumes) = (self.control_plane(&cluster)?, Vec::new());
        let storage_mib = checked_size(self.message.storage_mib.unwrap_or(DEFAULT_STORAGE_MIB))?;

        // Its volumes do not exist yet, so a larger disk stands for them.
        let mut trial = vm.clone();
        trial.spec.get_or_insert_default().disk_mib = Some(storage_mib.saturating_add(2 * STATE_MIB));
        let look = self.leader.placer.look(move |state, fleet, _| place_new(state, fleet, &[trial]).map(drop));
        look.await?.map_err(|refusal| {
            let cause = refusal.message.trim_end_matches(", or add --queue");
            gpucloud_common::Rejection::new(
                refusal.kind,
                format!("for its control plane and that one's volumes: {cause}"),
            )
        })?;

        // The agent knows these paths.
        for (suffix, size_mib, path) in
            [("state", STATE_MIB, "/var/lib/kubernetes"), ("claims", storage_mib, CLAIMS_PATH)]
        {
            let volume_id = VolumeId::from_entropy(self.leader.ambient.entropy()).to_string();
            volumes.push(store::Store {
                size_mib,
                ..self.new_store(volume_id.clone(), &format!("{}-{suffix}", cluster.name))?
            });
            vm.volumes.push(store::Attachment { volume_id, path: path.to_owned(), ..Default::default() });
        }
        let (ca, key) = authority::generate().map_err(|error| Status::internal(error.to_string()))?;
        let sealed_secret = self.seal(key.as_bytes())?;
        let cluster = Some(store::Cluster { ca, sealed_secret, control_plane: Some(vm), ..cluster });
        Ok(Action::CreateCluster(store::CreateCluster { cluster, volumes }))
    }
}

#[tonic::async_trait]
impl ClusterService for Api {
    async fn create_cluster(&self, request: Request<CreateClusterRequest>) -> Reply<Cluster> {
        let call = self.call(request)?;
        call.reply_with_cluster(
            &call.once(async |request| call.leader.commit(request, call.plan().await?).await).await?,
        )
    }

    async fn attach_cluster(&self, request: Request<AttachClusterRequest>) -> Reply<Cluster> {
        let call = self.call(request)?;
        let AttachClusterRequest { name, kubeconfig, context } = &call.message;
        let (new, access) = (call.new_cluster(name)?, kubeconfig::parse(kubeconfig, context)?);
        let sealed_secret = call.seal(&access.credential.encode_to_vec())?;
        let new = store::Cluster { server: access.server, ca: access.ca, sealed_secret, ..new };
        let id = call.commit(|state| match state.kubernetes.clusters.find(call.tenant(), name) {
            Ok(old) if old.is_attached() => {
                call.caller.check_owns(state, &old.owned()).and_then(|()| Ok(old.check_stays()?))?;
                Ok(Action::ReattachCluster(store::Cluster { id: old.id.clone(), ..new }))
            }
            _ => Ok(Action::CreateCluster(store::CreateCluster { cluster: Some(new), volumes: Vec::new() })),
        });
        call.reply_with_cluster(&id.await?)
    }

    async fn get_cluster(&self, request: Request<GetClusterRequest>) -> Reply<Cluster> {
        let call = self.call(request)?;
        call.reply_with_cluster(&call.message.cluster)
    }

    async fn list_clusters(&self, request: Request<ListClustersRequest>) -> Reply<ListClustersResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from =
                |first: &str| state.kubernetes.clusters.in_scope(call.tenant(), first).map(|it| call.view(state, it));
            let (clusters, next_page_token) = paginate(&call.message.page, from, |cluster| cluster.name.clone());
            Ok(ListClustersResponse { clusters, next_page_token })
        })
    }

    async fn delete_cluster(&self, request: Request<DeleteClusterRequest>) -> Reply<DeleteClusterResponse> {
        let call = self.call(request)?;
        let id =
            call.commit(|state| Ok(Action::DeleteCluster(call.own_cluster(state, &call.message.cluster)?.id.clone())));
        Ok(Response::new(DeleteClusterResponse { id: id.await? }))
    }

    async fn create_kubeconfig(&self, request: Request<CreateKubeconfigRequest>) -> Reply<Kubeconfig> {
        let call = self.call(request)?;
        let (cluster, shown, user) = self.core.read(|state| {
            let cluster = state.kubernetes.clusters.find(call.tenant(), &call.message.cluster)?;
            Ok::<_, Status>((
                cluster.clone(),
                call.view(state, cluster),
                state.access.users.require(call.user())?.clone(),
            ))
        })?;
        let (name, ttl_s) = (&cluster.name, call.message.ttl_s.unwrap_or(DEFAULT_TTL_S));
        if !TTL_S.contains(&ttl_s) {
            Err(invalid!("--ttl must be from 10m to 7d"))?;
        }
        if cluster.is_attached() {
            let message =
                format!("{name} is attached, and the cloud gives out no access to it; use that cluster's own");
            return Err(Status::failed_precondition(message));
        }
        let issue = async {
            members::admit(&mut Kube::connect(&call.leader, &cluster, 0).await?, &cluster, &user, ttl_s).await
        };
        let token = issue.await.map_err(|failure| {
            let cause = if shown.state() == ClusterState::Ready { &failure.message } else { &shown.reason };
            Status::failed_precondition(format!(
                "the cluster {name} is {}, and gave no token: {cause}",
                shown.state().as_str_name()
            ))
        })?;
        call.witness(store::Happening::to(&cluster.owned(), "kubeconfig")).await?;
        Ok(Response::new(Kubeconfig {
            tls_server_name: tunnel::server_name(&call.leader.keys().secrets, &cluster.id, call.caller.token.as_str()),
            certificate_authority: cluster.ca,
            token,
            expire_time: Some(timestamp(call.leader.ambient.now_ms() + i64::from(ttl_s) * 1000)),
            cluster: cluster.name,
        }))
    }
}
