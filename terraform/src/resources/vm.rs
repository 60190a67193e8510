use gpucloud_api::v1::vm::{OnPreempt, State};
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::Invalid;
use gpucloud_common::openssh::parse_public_keys;
use tonic::Code;

use super::vm_power::{self, get, is_up};
use super::{Calls, Declared, Update, declare, gone, machine, shouted};
use crate::job::{Job, Result};
use crate::kind::{COUNT, Kind, NAME, PRICE, TEXT, port_key};
use crate::meaning::Fault;
use crate::object;
use crate::schema::{Change, chosen, optional, output};
use crate::value::{Object, Value};

pub const EXAMPLE: &str = include_str!("../../examples/spot-vm.tf");

fn key_lines(texts: &[String]) -> Result<Vec<String>, Invalid> {
    let keys = texts.iter().map(|text| parse_public_keys(text)).collect::<Result<Vec<_>, _>>()?;
    Ok(keys.into_iter().flatten().map(|key| key.line).collect())
}

pub fn declared() -> Declared {
    let of_this_run = |name, kind, about| output(name, kind, about).follows(&["running"]).follows_restarts();
    let mut attributes = vec![chosen("name", NAME, "Made up by default.").fixed()];
    attributes.extend(machine::attributes());
    attributes.extend([
        optional("on_preempt", Kind::Choice(&["stop", "delete", "requeue"]), "Only `delete` loses its disk.")
            .or("stop")
            .needs("spot")
            .restarts(),
        optional("ssh_keys", Kind::Texts(key_lines), "Public keys besides its owner's `gpucloud_ssh_key`s.").fixed(),
        optional("cluster", Kind::Reference, "The Kubernetes cluster that it joins.").fixed(),
        optional("queue", Kind::Bool, "Whether a start waits for room, where it would fail.").unreadable(),
        optional(
            "running",
            Kind::Bool,
            "Whether each apply starts it or stops it. Without this it starts once, and an apply leaves it stopped if it \
             was preempted or timed out.",
        ),
        of_this_run("state", TEXT, "Such as `RUNNING` or `STOPPED`."),
        of_this_run("host", TEXT, "The name of its host."),
        of_this_run("host_address", TEXT, "Where its published ports are."),
        of_this_run("hourly_price", PRICE, "What it costs now, if it is on an offer."),
        output("host_ports", Kind::Map(COUNT.into()), "By its own ports, as `22` or `53/udp`.").follows(&["ports"]),
        output("ip_address", TEXT, "On its tenant's network."),
        output("ssh_user", TEXT, "Whom to log in as."),
        output("ssh_host_key", TEXT, "For `known_hosts`.").follows(&["running"]),
    ]);
    let about = "A VM. It is created once SSH works and, in a cluster, its Node is ready.";
    declare(("vm", EXAMPLE), about, attributes, Machine)
}

struct Machine;

fn request(wanted: &Object) -> Result<CreateVmRequest> {
    Ok(CreateVmRequest {
        name: wanted.text("name"),
        on_preempt: OnPreempt::from_str_name(&shouted(wanted, "on_preempt")).unwrap_or_default().into(),
        ssh_keys: wanted["ssh_keys"].texts(),
        queue: wanted.flag("queue"),
        ..machine::request(wanted)?
    })
}

/// Only what has changed, since to fix a size that the cloud chose is a change too.
fn changes(update: &Update<'_>) -> Result<UpdateVmRequest> {
    let (new, has) = (request(update.new)?, |name| update.has(&[name]));
    let has_gpu = update.has(&["gpu", "min_vram"]);
    Ok(UpdateVmRequest {
        vm: update.new.text("id"),
        gpu: has_gpu.then_some(new.gpu),
        gpu_count: None,
        min_vram_mib: new.min_vram_mib.filter(|_| has_gpu),
        vcpus: new.vcpus.filter(|_| has("vcpus")),
        memory_mib: new.memory_mib.filter(|_| has("memory")),
        disk_mib: new.disk_mib.filter(|_| has("disk")),
        spot: has("spot").then_some(new.spot),
        on_preempt: if update.has(&["spot", "on_preempt"]) { new.on_preempt } else { 0 },
        ports: has("ports").then_some(Ports { values: new.ports }),
        limits: new.limits,
        shares: has("shares").then_some(ShareMounts { values: new.shares }),
        labels: has("labels").then_some(Strings { values: new.labels }),
        priority: Some(new.priority),
        timeouts: new.timeouts,
        mig: has("mig").then_some(Strings { values: new.mig }),
        max_price_micros: new.max_price_micros,
        lift_max_price: new.max_price_micros.is_none(),
    })
}

#[tonic::async_trait(?Send)]
impl Calls for Machine {
    fn check(&self, wanted: &Object) -> Result<(), Fault> {
        machine::check(wanted)
    }

    async fn review(&self, job: &Job<'_>, wanted: &Object, changed: &[&str]) -> Result<(), Fault> {
        machine::review(job, wanted, changed).await
    }

    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        Ok(object! { "id": call!(job.client, VmServiceClient.create_vm, request(wanted)?).await?.id })
    }

    async fn complete(&self, job: &Job<'_>, wanted: &Object) -> Result {
        match wanted["running"] {
            Value::Bool(false) => vm_power::stop(job, wanted["id"].text()).await,
            _ => vm_power::until_up(job, wanted["id"].text()).await,
        }
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let vm =
            Some(get(job, meant["id"].text()).await?).filter(|vm| vm.state() != State::Deleting).ok_or_else(gone)?;
        let mut spec = call!(job.client, VmServiceClient.get_vm_spec, GetVmSpecRequest { vm: vm.id.clone() }).await?;
        for (asked, got) in
            [(&mut spec.vcpus, vm.vcpus), (&mut spec.memory_mib, vm.memory_mib), (&mut spec.disk_mib, vm.disk_mib)]
        {
            *asked = asked.or(Some(got).filter(|size| *size > 0));
        }
        let own = object! {
            "running": (!meant["running"].is_null()).then(|| is_up(&vm)),
            "on_preempt": spec.on_preempt().as_str_name().to_lowercase(),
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
        Ok(machine::meaning(spec).with(own))
    }

    async fn update(&self, job: &Job<'_>, update: &Update<'_>) -> Result {
        let (id, request) = (update.new["id"].text(), changes(update)?);
        let (was_up, running) = (is_up(&get(job, id).await?), &update.new["running"]);
        let change = async || call!(job.client, VmServiceClient.update_vm, request.clone()).await.map(drop);
        let may_restart = update.changed.iter().any(|it| it.change == Change::Restart);
        // It is tried as it runs first, so that a change that is wrong in itself costs no restart.
        let (outcome, was_stopped) = match change().await {
            Err(refusal) if refusal.code() == Code::FailedPrecondition && may_restart => {
                vm_power::stop(job, id).await?;
                (change().await, true)
            }
            outcome => (outcome, false),
        };
        let power = match running {
            Value::Bool(false) if outcome.is_ok() => vm_power::stop(job, id).await,
            _ if (was_up && was_stopped) || (!was_up && update.new.flag("running") && outcome.is_ok()) => {
                vm_power::start(job, id, update.new.flag("queue")).await
            }
            _ => Ok(()),
        };
        outcome.and(power)
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        call!(job.client, VmServiceClient.delete_vm, DeleteVmRequest { vm: meant.text("id") }).await?;
        vm_power::until_gone(job, meant["id"].text()).await
    }
}
