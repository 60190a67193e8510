//! `ClusterService`: creating a Kubernetes cluster or attaching an existing one, and giving users access to it.
//!
//! The control plane of a cluster that the cloud creates is one ordinary VM with two volumes.

use std::ops::RangeInclusive;

use gpucloud_api::timestamp;
use gpucloud_api::v1::cluster::State as ClusterState;
use gpucloud_api::v1::cluster_service_server::ClusterService;
use gpucloud_api::v1::*;
use gpucloud_common::ids::{self, ClusterId, MAX_NAME_LENGTH};
use gpucloud_common::units::{GIB, format_mib};
use gpucloud_common::{Invalid, Rejection, invalid};
use gpucloud_planner::placement::check_new_vm_fits;
use gpucloud_state::proto::command::Action;
use gpucloud_state::proto::{AuditEvent, CreateCluster};
use gpucloud_state::{self as records, Attachment, CLAIMS_PATH, Owner, State, StoreKind};
use prost::Message;
use tonic::{Request, Response, Status};

use super::views;
use crate::kubernetes::client::KubeClient;
use crate::kubernetes::{authority, kubeconfig, tunnel, users};
use crate::services::Api;
use crate::services::compute::vm_image;
use crate::services::request::{Call, Reply, internal_error, paginate};
use crate::services::storage::store::check_store_size;

const CONTROL_PLANE_SUFFIX: &str = "-control";
const MIN_CONTROL_PLANE_MEMORY_MIB: u32 = GIB;
/// etcd's own limit is 2 GiB, and compacting takes as much again.
const STATE_VOLUME_MIB: u32 = 4 * GIB;
/// Where the control plane mounts its volume for state. The agent knows this path.
const STATE_PATH: &str = "/var/lib/kubernetes";
const DEFAULT_CLAIMS_VOLUME_MIB: u32 = 10 * GIB;
/// Kubernetes issues no token for less than ten minutes.
const KUBECONFIG_TTL_S: RangeInclusive<u32> = 600..=7 * 86_400;
const DEFAULT_KUBECONFIG_TTL_S: u32 = 12 * 3600;

#[tonic::async_trait]
impl ClusterService for Api {
    async fn create_cluster(&self, request: Request<CreateClusterRequest>) -> Reply<Cluster> {
        let call = Call::new(request)?;
        let id = call.run_once(async |request| call.leader.commit(request, call.plan_cluster().await?).await).await?;
        call.reply_with_cluster(&id)
    }

    async fn attach_cluster(&self, request: Request<AttachClusterRequest>) -> Reply<Cluster> {
        let call = Call::new(request)?;
        let mut cluster = call.new_cluster(&call.message.name)?;
        let access = kubeconfig::parse(&call.message.kubeconfig, &call.message.context)?;
        cluster.sealed_secret = call.seal(&access.credential.encode_to_vec())?;
        cluster.server = access.server;
        cluster.ca = access.ca;
        let id = call
            .commit(|state| match state.kubernetes.clusters.find(call.tenant_id(), &cluster.name) {
                // Attaching a cluster again replaces its address and its credential.
                Ok(old) if old.is_attached() => {
                    call.caller.check_owns(state, &old.owned())?;
                    old.check_not_deleting()?;
                    Ok(Action::ReattachCluster(records::Cluster { id: old.id.clone(), ..cluster }.into()))
                }
                _ => Ok(Action::CreateCluster(CreateCluster { cluster: Some(cluster.into()), volumes: Vec::new() })),
            })
            .await?;
        call.reply_with_cluster(&id)
    }

    async fn get_cluster(&self, request: Request<GetClusterRequest>) -> Reply<Cluster> {
        let call = Call::new(request)?;
        call.reply_with_cluster(&call.message.cluster)
    }

    async fn list_clusters(&self, request: Request<ListClustersRequest>) -> Reply<ListClustersResponse> {
        let call = Call::new(request)?;
        call.reply(|state| {
            let list_from = |first: &str| {
                state
                    .kubernetes
                    .clusters
                    .in_scope(call.tenant_id(), first)
                    .map(|cluster| call.cluster_view(state, cluster))
            };
            let (clusters, next_page_token) = paginate(&call.message.page, list_from, |cluster| cluster.name.clone());
            Ok(ListClustersResponse { clusters, next_page_token })
        })
    }

    async fn delete_cluster(&self, request: Request<DeleteClusterRequest>) -> Reply<DeleteClusterResponse> {
        let call = Call::new(request)?;
        let id = call
            .commit(|state| {
                let cluster = call.find_owned_cluster(state, &call.message.cluster)?;
                Ok(Action::DeleteCluster(cluster.id.to_string()))
            })
            .await?;
        Ok(Response::new(DeleteClusterResponse { id }))
    }

    async fn create_kubeconfig(&self, request: Request<CreateKubeconfigRequest>) -> Reply<Kubeconfig> {
        let call = Call::new(request)?;
        let cluster =
            call.read(|state| state.kubernetes.clusters.find(call.tenant_id(), &call.message.cluster).cloned())?;
        let ttl_s = call.message.ttl_s.unwrap_or(DEFAULT_KUBECONFIG_TTL_S);
        if !KUBECONFIG_TTL_S.contains(&ttl_s) {
            return Err(Status::invalid_argument("--ttl must be from 10m to 7d"));
        }
        if cluster.is_attached() {
            return Err(Status::failed_precondition(format!(
                "{} is attached, and the cloud gives out no access to it; use that cluster's own kubeconfig",
                cluster.name
            )));
        }
        let token = call.issue_cluster_token(&cluster, ttl_s).await?;
        call.audit(AuditEvent::on(&cluster.owned(), "kubeconfig")).await?;
        Ok(Response::new(Kubeconfig {
            tls_server_name: tunnel::make_server_name(&call.leader.keys().secrets, &cluster.id, &call.caller.token),
            certificate_authority: cluster.ca,
            token,
            expire_time: Some(timestamp(call.leader.now_ms() + i64::from(ttl_s) * 1000)),
            cluster: cluster.name,
        }))
    }
}

impl Call<CreateClusterRequest> {
    /// The command holds only a template of the control plane's VM. The cluster's reconciler creates that VM.
    async fn plan_cluster(&self) -> Result<Action, Status> {
        let mut cluster = self.new_cluster(&self.message.name)?;
        self.read(|state| state.kubernetes.clusters.check_name(&cluster))?;
        let mut vm = self.new_control_plane(&cluster)?;
        let claims_mib = self.message.storage_mib.unwrap_or(DEFAULT_CLAIMS_VOLUME_MIB);
        check_store_size("--storage", claims_mib)?;
        self.check_control_plane_fits(&vm, claims_mib).await?;

        let mut volumes = Vec::new();
        for (suffix, size_mib, path) in [("state", STATE_VOLUME_MIB, STATE_PATH), ("claims", claims_mib, CLAIMS_PATH)] {
            let mut volume = self.new_store(StoreKind::Volume, &format!("{}-{suffix}", cluster.name))?;
            volume.size_mib = size_mib;
            vm.volumes.push(Attachment {
                volume_id: volume.id.clone(),
                path: Some(path.to_owned()),
                ..Attachment::default()
            });
            volumes.push(volume.into());
        }
        let (ca, ca_key) = authority::generate_ca().map_err(internal_error)?;
        cluster.ca = ca;
        cluster.sealed_secret = self.seal(ca_key.as_bytes())?;
        cluster.control_plane = Some(vm);
        Ok(Action::CreateCluster(CreateCluster { cluster: Some(cluster.into()), volumes }))
    }

    fn new_control_plane(&self, cluster: &records::Cluster) -> Result<records::Vm, Status> {
        let CreateClusterRequest { name, vcpus, memory_mib, image, .. } = self.message.clone();
        let max_name_length = MAX_NAME_LENGTH - CONTROL_PLANE_SUFFIX.len();
        if name.len() > max_name_length {
            return Err(invalid!("a cluster's name can have at most {max_name_length} characters").into());
        }
        if memory_mib.is_some_and(|mib| mib < MIN_CONTROL_PLANE_MEMORY_MIB) {
            let minimum = format_mib(MIN_CONTROL_PLANE_MEMORY_MIB);
            return Err(invalid!("a control plane needs a --memory of at least {minimum}").into());
        }
        let request =
            CreateVmRequest { name: name + CONTROL_PLANE_SUFFIX, vcpus, memory_mib, image, ..Default::default() };
        let mut vm = self.new_vm(&request)?;
        let node =
            records::ClusterNode { cluster_id: cluster.id.clone(), is_control_plane: true, ..Default::default() };
        vm.node = Some(Box::new(node));
        self.read(|state| vm_image::check_image_suits(state, &vm))?;
        Ok(vm)
    }

    async fn check_control_plane_fits(&self, vm: &records::Vm, claims_mib: u32) -> Result<(), Status> {
        // The volumes do not exist yet, so the trial has one large disk that stands for them and for the root disk.
        let mut trial = vm.clone();
        trial.spec.disk_mib = Some(claims_mib.saturating_add(2 * STATE_VOLUME_MIB));
        let fits = self.leader.placer.inspect(move |state, fleet, _| check_new_vm_fits(state, fleet, &trial)).await?;
        fits.map_err(|Rejection { kind, message }| {
            Rejection::new(kind, format!("the cluster needs a VM and two volumes for its control plane: {message}"))
                .into()
        })
    }
}

impl Call<CreateKubeconfigRequest> {
    async fn issue_cluster_token(&self, cluster: &records::Cluster, ttl_s: u32) -> Result<String, Status> {
        let view = self.read(|state| self.cluster_view(state, cluster));
        let user = self.read(|state| state.access.users.require(self.user_id()).cloned())?;
        let issue = async {
            let mut kube = KubeClient::connect(&self.leader, cluster, 0).await?;
            users::issue_token(&mut kube, cluster, &user, ttl_s).await
        };
        issue.await.map_err(|error| {
            // Why a cluster is not ready says more than the failed call does.
            let cause = if view.state() == ClusterState::Ready { &error.message } else { &view.reason };
            Status::failed_precondition(format!(
                "the cluster {} is {}, and gave no token: {cause}",
                cluster.name,
                view.state().as_str_name()
            ))
        })
    }
}

impl<T> Call<T> {
    pub(super) fn find_owned_cluster<'a>(&self, state: &'a State, name: &str) -> Result<&'a records::Cluster, Status> {
        let cluster = state.kubernetes.clusters.find(self.tenant_id(), name)?;
        self.caller.check_owns(state, &cluster.owned())?;
        Ok(cluster)
    }

    fn new_cluster(&self, name: &str) -> Result<records::Cluster, Invalid> {
        ids::check_name("cluster", name)?;
        Ok(records::Cluster {
            id: ClusterId::from_entropy(self.leader.entropy()),
            name: name.to_owned(),
            tenant_id: self.tenant_id().clone(),
            owner: Owner::User(self.user_id().clone()),
            ..records::Cluster::default()
        })
    }

    fn cluster_view(&self, state: &State, cluster: &records::Cluster) -> Cluster {
        views::cluster_view(state, &self.leader.observed_clusters.current(state, cluster), cluster)
    }

    fn reply_with_cluster(&self, name: &str) -> Reply<Cluster> {
        self.reply(|state| Ok(self.cluster_view(state, state.kubernetes.clusters.find(self.tenant_id(), name)?)))
    }
}
