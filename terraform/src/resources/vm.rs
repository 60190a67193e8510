//! The resource `gpucloud_vm`. `vm_spec.rs` has the attributes that node pools share, and `vm_power.rs` has the waits.

use gpucloud_api::v1::vm::{OnPreempt, State};
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::Invalid;
use gpucloud_common::openssh::parse_public_keys;
use tonic::Code;

use super::vm_power::{self, get, is_up};
use super::{ResourceApi, ResourceType, Update, api_enum_name, declare, not_found, vm_spec};
use crate::kind::{COUNT, Kind, NAME, PRICE, TEXT, port_key};
use crate::normalize::AttributeError;
use crate::object;
use crate::operation::{Operation, Result};
use crate::schema::{Change, optional, optional_computed, output};
use crate::value::{Object, Value};

pub const EXAMPLE: &str = include_str!("../../examples/spot-vm.tf");

fn normalize_ssh_keys(texts: &[String]) -> Result<Vec<String>, Invalid> {
    let keys = texts.iter().map(|text| parse_public_keys(text)).collect::<Result<Vec<_>, _>>()?;
    Ok(keys.into_iter().flatten().map(|key| key.line).collect())
}

pub fn resource_type() -> ResourceType {
    // These outputs can change whenever the VM starts or stops.
    let run_output = |name, kind, description| output(name, kind, description).follows(&["running"]).follows_restarts();
    let mut attributes =
        vec![optional_computed("name", NAME, "The VM's name. Defaults to a generated name.").requires_replace()];
    attributes.extend(vm_spec::attributes());
    attributes.extend([
        optional(
            "on_preempt",
            Kind::Choice(&["stop", "delete", "requeue", "suspend"]),
            "What happens to the VM when it is evicted. Only `delete` loses its disk.",
        )
        .default_value("stop")
        .needs("spot")
        .requires_restart(),
        optional(
            "on_idle",
            Kind::Choice(&["stop", "suspend"]),
            "What happens to the VM when its idle timeout runs out.",
        )
        .default_value("stop"),
        optional(
            "ssh_keys",
            Kind::Texts(normalize_ssh_keys),
            "Public keys that can log in to this VM, besides its owner's `gpucloud_ssh_key`s.",
        )
        .requires_replace(),
        optional("cluster", Kind::Reference, "The Kubernetes cluster that the VM joins.").requires_replace(),
        optional(
            "queue",
            Kind::Bool,
            "Whether to wait in the queue, instead of failing, if there is no free capacity.",
        )
        .unreadable(),
        optional(
            "running",
            Kind::Bool,
            "If true, each apply starts the VM, and if false, each apply stops it. If unset, the VM starts once, \
             and an apply leaves it stopped after an eviction or a timeout.",
        ),
        optional(
            "on_stop",
            Kind::Choice(&["shutdown", "suspend"]),
            "What `running = false` does. A VM that is suspended goes on where it was when it next runs. \
             Defaults to `shutdown`.",
        )
        .unreadable(),
        run_output("state", TEXT, "The VM's state, such as `RUNNING` or `STOPPED`."),
        run_output("host", TEXT, "The name of the VM's host."),
        run_output("host_address", TEXT, "The address at which the VM's published ports are reached."),
        run_output("hourly_price", PRICE, "What the VM costs each hour now, if it is rented."),
        output(
            "host_ports",
            Kind::Map(COUNT.into()),
            "The host's port for each published port, by keys such as `22` or `53/udp`.",
        )
        .follows(&["ports"]),
        output("ip_address", TEXT, "The VM's address on its tenant's network."),
        output("ssh_user", TEXT, "The user name for SSH."),
        output("ssh_host_key", TEXT, "The VM's SSH host key, for `known_hosts`.").follows(&["running"]),
    ]);
    let description =
        "A virtual machine. An apply waits until SSH works and, in a cluster, until the VM's Node is ready.";
    declare("vm", description, EXAMPLE, attributes, VmApi)
}

struct VmApi;

fn request(wanted: &Object) -> Result<CreateVmRequest> {
    Ok(CreateVmRequest {
        name: wanted.text("name"),
        on_preempt: OnPreempt::from_str_name(&api_enum_name(wanted, "on_preempt")).unwrap_or_default().into(),
        ssh_keys: wanted["ssh_keys"].texts(),
        queue: wanted.flag("queue"),
        suspends_when_idle: wanted["on_idle"].text() == "suspend",
        ..vm_spec::request(wanted)?
    })
}

/// Builds a request with only what has changed, because sending a size that the cloud chose would pin that size.
fn update_request(update: &Update<'_>) -> Result<UpdateVmRequest> {
    let new = request(update.new)?;
    let has = |name| update.changes_any(&[name]);
    let has_gpu = update.changes_any(&["gpu", "min_vram"]);
    Ok(UpdateVmRequest {
        vm: update.new.text("id"),
        gpu: has_gpu.then_some(new.gpu),
        gpu_count: None,
        min_vram_mib: if has_gpu { new.min_vram_mib } else { None },
        vcpus: if has("vcpus") { new.vcpus } else { None },
        memory_mib: if has("memory") { new.memory_mib } else { None },
        disk_mib: if has("disk") { new.disk_mib } else { None },
        spot: has("spot").then_some(new.spot),
        on_preempt: if update.changes_any(&["spot", "on_preempt"]) { new.on_preempt } else { 0 },
        ports: has("ports").then_some(Ports { values: new.ports }),
        limits: new.limits,
        shares: has("shares").then_some(ShareMounts { values: new.shares }),
        labels: has("labels").then_some(Strings { values: new.labels }),
        tags: has("tags").then_some(Strings { values: new.tags }),
        secrets: has("secrets").then_some(Strings { values: new.secrets }),
        priority: Some(new.priority),
        timeouts: new.timeouts,
        mig: has("mig").then_some(Strings { values: new.mig }),
        max_price_micros: new.max_price_micros,
        lift_max_price: new.max_price_micros.is_none(),
        suspends_when_idle: has("on_idle").then_some(new.suspends_when_idle),
    })
}

/// Does what `running = false` asks for.
async fn turn_off(operation: &Operation<'_>, wanted: &Object) -> Result {
    let id = wanted["id"].text();
    if wanted["on_stop"].text() == "suspend" {
        vm_power::suspend(operation, id).await
    } else {
        vm_power::stop(operation, id).await
    }
}

#[tonic::async_trait(?Send)]
impl ResourceApi for VmApi {
    fn validate(&self, wanted: &Object) -> Result<(), AttributeError> {
        vm_spec::validate(wanted)
    }

    async fn check_plan(
        &self,
        operation: &Operation<'_>,
        wanted: &Object,
        changed: &[&str],
    ) -> Result<(), AttributeError> {
        vm_spec::check_plan(operation, wanted, changed).await
    }

    async fn create(&self, operation: &Operation<'_>, wanted: &Object) -> Result<Object> {
        Ok(object! { "id": call!(operation.client, VmServiceClient.create_vm, request(wanted)?).await?.id })
    }

    async fn finish_create(&self, operation: &Operation<'_>, wanted: &Object) -> Result {
        match wanted["running"] {
            Value::Bool(false) => turn_off(operation, wanted).await,
            _ => vm_power::wait_until_up(operation, wanted["id"].text()).await,
        }
    }

    async fn read(&self, operation: &Operation<'_>, current: &Object) -> Result<Object> {
        let vm = get(operation, current["id"].text()).await?;
        if vm.state() == State::Deleting {
            return Err(not_found());
        }
        let mut spec =
            call!(operation.client, VmServiceClient.get_vm_spec, GetVmSpecRequest { vm: vm.id.clone() }).await?;
        // A size that the user left open is reported as the cloud chose it, once the cloud has.
        let if_chosen = |size: u32| if size > 0 { Some(size) } else { None };
        spec.vcpus = spec.vcpus.or(if_chosen(vm.vcpus));
        spec.memory_mib = spec.memory_mib.or(if_chosen(vm.memory_mib));
        spec.disk_mib = spec.disk_mib.or(if_chosen(vm.disk_mib));
        let running = if current["running"].is_null() { None } else { Some(is_up(&vm)) };
        let vm_only = object! {
            "running": running,
            "on_preempt": spec.on_preempt().as_str_name().to_lowercase(),
            "on_idle": if spec.suspends_when_idle { "suspend" } else { "stop" },
            "ssh_keys": spec.ssh_keys.clone(),
            "state": vm.state().as_str_name(),
            "host_ports": Object::from_iter(vm.ports.iter().map(|port| (port_key(port), port.host_port.into()))),
            "id": vm.id,
            "name": vm.name,
            "image": vm.image,
            "host": vm.host,
            "host_address": vm.host_address,
            "hourly_price": vm.terms.map(|terms| terms.hourly_micros),
            "ip_address": vm.ip_address,
            "ssh_user": vm.ssh_user,
            "ssh_host_key": vm.ssh_host_key,
        };
        Ok(vm_spec::to_object(spec).with(vm_only))
    }

    async fn update(&self, operation: &Operation<'_>, update: &Update<'_>) -> Result {
        let id = update.new["id"].text();
        let request = update_request(update)?;
        let was_up = is_up(&get(operation, id).await?);
        let send_update = async || call!(operation.client, VmServiceClient.update_vm, request.clone()).await.map(drop);
        let may_restart = update.changed.iter().any(|attribute| attribute.change == Change::Restart);

        // The update is first tried on the running VM, so that an invalid change costs no restart.
        let mut outcome = send_update().await;
        let must_stop =
            may_restart && outcome.as_ref().is_err_and(|refusal| refusal.code() == Code::FailedPrecondition);
        if must_stop {
            vm_power::stop(operation, id).await?;
            outcome = send_update().await;
        }

        // A VM that was stopped for the update is started again even if the update failed.
        let must_restart = was_up && must_stop;
        let must_start = !was_up && update.new.flag("running") && outcome.is_ok();
        let power_outcome = if update.new["running"] == Value::Bool(false) && outcome.is_ok() {
            turn_off(operation, update.new).await
        } else if must_restart || must_start {
            vm_power::start(operation, id, update.new.flag("queue")).await
        } else {
            Ok(())
        };
        outcome.and(power_outcome)
    }

    async fn delete(&self, operation: &Operation<'_>, current: &Object) -> Result {
        call!(operation.client, VmServiceClient.delete_vm, DeleteVmRequest { vm: current.text("id") }).await?;
        vm_power::wait_until_deleted(operation, current["id"].text()).await
    }
}
