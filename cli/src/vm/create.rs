use std::time::Instant;

use gpucloud_api::v1::vm::State;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateVmsRequest, Preview, Vm, preview};
use gpucloud_client::call;
use gpucloud_common::units::format_mib;

use super::spec::Create;
use super::wait::Goal;
use crate::error::Result;
use crate::output::{Fields, Show};
use crate::session::Session;
use crate::wait::Waiting;
use crate::{cluster, gpu, image, market, ssh};

pub async fn run(args: &Create, session @ Session { client, output, .. }: &Session) -> Result {
    let several = CreateVmsRequest { vm: Some(args.request()?), count: args.count.unwrap_or(1) };
    if args.dry_run {
        return show_preview(session, &call!(client, VmServiceClient.preview_vms, several).await?);
    }
    // Without an agent, an imported image gets only the keys that there are at its first boot.
    if let Some(name) = several.vm.as_ref().map(|vm| &vm.image).filter(|name| !name.is_empty())
        && image::get(session, name).await.is_ok_and(|image| image.manifest.unwrap_or_default().has_firmware())
    {
        ssh::register_own_key(session).await?;
    }
    let created = match args.count {
        Some(_) => call!(client, VmServiceClient.create_vms, several).await?.vms,
        None => vec![call!(client, VmServiceClient.create_vm, several.vm.unwrap_or_default()).await?],
    };
    created.iter().for_each(|vm| tell_price(session, vm));
    ssh::config::refresh(session).await;
    let (start, mut vms) = (Instant::now(), Vec::new());
    let rest =
        || Waiting { timeout: args.waiting.timeout.map(|limit| limit.saturating_sub(start.elapsed())), ..args.waiting };
    for vm in created {
        let vm = if vms.is_empty() { args.waiting } else { rest() }.until(session, vm, Goal::Up).await?;
        cluster::wait::until_joined(session, rest(), &vm).await?;
        vms.push(vm);
    }
    if args.count.is_some() { output.list(&vms, "") } else { output.one(&vms[0]) }?;
    if vms[0].state() == State::Running && !vms[0].simulated && !output.is_json() {
        eprintln!("Log in with: gcloudctl vm ssh {}", vms[0].name);
    }
    Ok(())
}

/// Before the wait, so that Ctrl-C does not leave it unsaid.
pub fn tell_price(session: &Session, vm: &Vm) {
    if vm.terms.is_some() && !vm.is_for_files && vm.state() != State::Queued && !session.output.is_json() {
        eprintln!("{} costs {}: {}.", vm.name, market::hourly(&vm.terms), market::rates(&vm.terms));
    }
}

fn show_preview(Session { output, .. }: &Session, preview: &Preview) -> Result {
    output.json_or(preview, || match preview.vms.is_empty() {
        true => crate::output::write(format!("It would wait in the queue: {}.\n", preview.waiting_for).as_bytes()),
        false => {
            output.list(&preview.vms, "")?;
            crate::output::write(
                format!("Spot VMs that it would evict: {}. Nothing was created.\n", preview.evictions).as_bytes(),
            )
        }
    })
}

impl Show for preview::Place {
    fn row(&self) -> Fields {
        let sizes = self.sizes.unwrap_or_default();
        vec![
            ("Name", self.name.clone()),
            ("Host", self.host.clone()),
            ("GPUs", gpu::summary(self.gpus.iter().map(|gpu| (gpu.model.as_str(), gpu.kind())))),
            ("Addresses", self.gpus.iter().map(|gpu| gpu.address.as_str()).collect::<Vec<_>>().join(",")),
            ("vCPUs", sizes.vcpus.to_string()),
            ("Memory", format_mib(sizes.memory_mib)),
            ("Disk", format_mib(sizes.disk_mib)),
            ("Image", self.image.clone()),
            ("Price", market::hourly(&self.terms)),
        ]
    }
}
