use gpucloud_api::v1::node_pool_service_client::NodePoolServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::invalid;

use super::{Calls, Declared, Update, cluster, declare, machine, vm_power};
use crate::job::{Job, Result};
use crate::kind::{COUNT, Kind, NAME};
use crate::meaning::Fault;
use crate::object;
use crate::schema::{Attribute, Presence, optional, required};
use crate::value::{Object, Value};

pub fn declared() -> Declared {
    let at_least_one = |wanted: &Object| wanted["min"].int::<u32>().map_or(Value::Unknown, |min| min.max(1).into());
    let mut attributes = vec![
        required("name", NAME, "Unique in its cluster.").fixed(),
        required("cluster", Kind::Reference, "The one that its nodes join.").fixed(),
        optional("min", COUNT, "The fewest nodes.").or(0),
        optional("max", COUNT, "The most nodes. `min`, and at least 1, by default.").derived(at_least_one),
        optional("autoscale", Kind::Bool, "Whether pending pods get nodes, and empty nodes go.").or(true),
        optional("scale_down_delay", Kind::Seconds(0..=u32::MAX), "For which a node must have been empty.").or(600),
    ];
    // The cloud chooses for each node by itself.
    attributes.extend(machine::attributes().into_iter().map(|it| {
        let presence = if it.is_left_to_the_cloud() { Presence::Null } else { it.presence };
        Attribute { presence, only_grows: false, ..it }.fixed()
    }));
    let about = "Like nodes of a cluster, which come and go with its pods. An apply does not wait for them to join.";
    declare(("node_pool", cluster::EXAMPLE), about, attributes, Nodes)
}

fn scaling(wanted: &Object) -> Option<Scaling> {
    let [min, max, scale_down_delay_s] = ["min", "max", "scale_down_delay"].map(|it| wanted[it].int());
    Some(Scaling { min, max, scale_down_delay_s, autoscale: Some(wanted.flag("autoscale")) })
}

async fn get(job: &Job<'_>, meant: &Object) -> Result<NodePool> {
    let (cluster, node_pool) = meant["id"].text().split_once('/').unwrap_or(("", meant["id"].text()));
    let request = GetNodePoolRequest { node_pool: node_pool.to_owned(), cluster: cluster.to_owned() };
    call!(job.client, NodePoolServiceClient.get_node_pool, request).await
}

struct Nodes;

#[tonic::async_trait(?Send)]
impl Calls for Nodes {
    fn check(&self, wanted: &Object) -> Result<(), Fault> {
        match wanted["min"].int::<u32>().zip(wanted["max"].int()) {
            Some((min, max)) if min > max => Err(("max", invalid!("it is {max}, which is below min"))),
            _ => machine::check(wanted),
        }
    }

    async fn review(&self, job: &Job<'_>, wanted: &Object, changed: &[&str]) -> Result<(), Fault> {
        machine::review(job, wanted, changed).await
    }

    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let request = CreateNodePoolRequest {
            name: wanted.text("name"),
            vm: Some(machine::request(wanted)?),
            scaling: scaling(wanted),
        };
        Ok(object! { "id": call!(job.client, NodePoolServiceClient.create_node_pool, request).await?.id })
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let pool = get(job, meant).await?;
        let (mut spec, scaling) = (pool.vm.unwrap_or_default(), pool.scaling.unwrap_or_default());
        // The cloud sets a size for a large image, which must not replace the pool at each apply.
        spec.disk_mib.take_if(|_| meant["disk"].is_null() && !meant["name"].is_null());
        Ok(machine::meaning(spec).with(object! {
            "id": pool.id,
            "name": pool.name,
            "min": scaling.min,
            "max": scaling.max,
            "autoscale": scaling.autoscale,
            "scale_down_delay": scaling.scale_down_delay_s,
        }))
    }

    async fn update(&self, job: &Job<'_>, Update { new, .. }: &Update<'_>) -> Result {
        let request =
            UpdateNodePoolRequest { node_pool: new.text("id"), cluster: String::new(), scaling: scaling(new) };
        call!(job.client, NodePoolServiceClient.update_node_pool, request).await.map(drop)
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        let NodePool { id, nodes, .. } = get(job, meant).await?;
        let request = DeleteNodePoolRequest { node_pool: id, cluster: String::new() };
        call!(job.client, NodePoolServiceClient.delete_node_pool, request).await?;
        for node in nodes {
            vm_power::until_gone(job, &node.vm_id).await?;
        }
        Ok(())
    }

    fn locate(&self, id: &str) -> Object {
        let (tenant, id) = id.split_once('/').filter(|(_, rest)| rest.contains('/')).unwrap_or(("", id));
        object! { "tenant": tenant, "id": id }
    }

    fn import_form(&self) -> &'static str {
        "[TENANT/]CLUSTER/NAME"
    }
}
