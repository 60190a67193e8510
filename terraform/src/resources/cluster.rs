use gpucloud_api::v1::cluster::State;
use gpucloud_api::v1::cluster_service_client::ClusterServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::spec::{MEMORY_MIB, STORE_MIB};
use gpucloud_common::text::describe;
use gpucloud_common::units::GIB;
use tonic::Status;

use super::{Calls, Declared, Update, declare, gone, machine, storage};
use crate::job::{Job, Result, if_found};
use crate::kind::{Kind, NAME, TEXT};
use crate::meaning::Fault;
use crate::object;
use crate::schema::{Change, chosen, optional, output, required};
use crate::value::Object;

pub const EXAMPLE: &str = include_str!("../../examples/cluster.tf");

pub fn declared() -> Declared {
    let of_its_vm =
        |name, kind| optional(name, kind, "Of its control plane.").excludes("kubeconfig").unreadable().fixed();
    let attributes = vec![
        required("name", NAME, "At most 55 characters.").fixed(),
        of_its_vm("vcpus", machine::VCPU_COUNT),
        of_its_vm("memory", Kind::Size(GIB..=*MEMORY_MIB.end())),
        of_its_vm("image", Kind::Reference),
        chosen("storage", Kind::Size(STORE_MIB), "For all of its claims. `10G` by default.")
            .excludes("kubeconfig")
            .only_grows(),
        optional("kubeconfig", TEXT, "The text of one, to attach a cluster that kubeadm has made elsewhere.")
            .sensitive()
            .unreadable()
            .changed_by(Change::Toggle),
        optional("context", TEXT, "The kubeconfig's current one by default.").needs("kubeconfig").unreadable(),
        output("state", TEXT, "Such as `READY`."),
        output("server", TEXT, "As its nodes reach it.").follows(&["kubeconfig", "context"]),
        output("version", TEXT, "Of Kubernetes.").follows(&["kubeconfig", "context"]),
    ];
    let about = "A Kubernetes cluster. Destroying it deletes its nodes, and its claims unless one is marked `Retain`. An attached cluster itself stays.";
    declare(("cluster", EXAMPLE), about, attributes, Kubernetes).holding_data()
}

pub async fn get(job: &Job<'_>, name: &str) -> Result<Cluster> {
    call!(job.client, ClusterServiceClient.get_cluster, GetClusterRequest { cluster: name.to_owned() }).await
}

fn progress(cluster: &Cluster) -> String {
    describe(&cluster.name, cluster.state().as_str_name(), &cluster.reason)
}

fn claims_of(name: &str) -> String {
    format!("{name}-claims")
}

async fn attach(job: &Job<'_>, wanted: &Object) -> Result<Cluster> {
    let [name, kubeconfig, context] = ["name", "kubeconfig", "context"].map(|it| wanted.text(it));
    call!(job.client, ClusterServiceClient.attach_cluster, AttachClusterRequest { name, kubeconfig, context }).await
}

struct Kubernetes;

#[tonic::async_trait(?Send)]
impl Calls for Kubernetes {
    async fn review(&self, job: &Job<'_>, wanted: &Object, changed: &[&str]) -> Result<(), Fault> {
        machine::review(job, wanted, changed).await
    }

    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let request = CreateClusterRequest {
            name: wanted.text("name"),
            vcpus: wanted["vcpus"].int(),
            memory_mib: wanted["memory"].int(),
            image: wanted.text("image"),
            storage_mib: wanted["storage"].int(),
        };
        let cluster = match wanted["kubeconfig"].is_null() {
            true => call!(job.client, ClusterServiceClient.create_cluster, request).await?,
            false => attach(job, wanted).await?,
        };
        Ok(object! { "id": cluster.id })
    }

    async fn complete(&self, job: &Job<'_>, wanted: &Object) -> Result {
        job.wait(async || match get(job, wanted["id"].text()).await? {
            cluster if cluster.state() == State::Starting => Ok((!cluster.simulated).then(|| progress(&cluster))),
            cluster if cluster.state() == State::Ready => Ok(None),
            cluster => Err(Status::aborted(progress(&cluster))),
        })
        .await
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let cluster =
            Some(get(job, meant["id"].text()).await?).filter(|it| it.state() != State::Deleting).ok_or_else(gone)?;
        let claims = if_found(storage::get_volume(job, &claims_of(&cluster.name)).await)?.filter(|_| !cluster.attached);
        Ok(object! {
            "state": cluster.state().as_str_name(),
            "id": cluster.id,
            "name": cluster.name,
            "storage": claims.map(|volume| volume.size_mib),
            "server": cluster.server,
            "version": cluster.version,
        })
    }

    async fn update(&self, job: &Job<'_>, update: &Update<'_>) -> Result {
        if update.has(&["storage"]) {
            return storage::grow_volume(job, &claims_of(update.new["name"].text()), &update.new["storage"]).await;
        }
        attach(job, update.new).await?;
        self.complete(job, update.new).await
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        call!(job.client, ClusterServiceClient.delete_cluster, DeleteClusterRequest { cluster: meant.text("id") })
            .await?;
        job.wait_until_gone(async || Ok(progress(&get(job, meant["id"].text()).await?))).await
    }
}
