use std::time::{Duration, Instant};

use clap::Subcommand;
use gpucloud_api::SIMULATED_VMM;
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::units::format_mib;

use crate::error::{Exit, Result};
use crate::output::{Fields, Show};
use crate::power;
use crate::session::Session;
use crate::wait::{Waiting, poll};

const POLL: Duration = Duration::from_millis(250);

#[derive(Subcommand)]
pub enum Command {
    /// List the hosts, and what each has free
    #[command(visible_alias = "ls")]
    List,
    /// Show one host
    Get { host: String },
    /// Change a host's labels and its power budget
    Update {
        host: String,
        /// For `vm create --label`; VMs that start together prefer hosts with one value of rack; may be repeated
        #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',')]
        label: Vec<String>,
        #[arg(long, value_name = "KEY", value_delimiter = ',')]
        remove_label: Vec<String>,
        /// The one tenant that a host with --net user serves [default: the tenant named default]
        #[arg(long, value_name = "TENANT")]
        only_tenant: Option<String>,
        #[command(flatten)]
        power: power::Flags,
    },
    /// Keep new VMs off a host; those that run there stay
    Cordon { host: String },
    /// Let VMs onto a cordoned or drained host again
    Uncordon { host: String },
    /// Cordon a host, preempt its spot VMs, move what is stopped or idle to other hosts, and wait for that
    Drain {
        host: String,
        #[command(flatten)]
        waiting: Waiting,
    },
    /// Take a host out of the cloud and lock it out; nothing on the machine is touched
    #[command(visible_alias = "rm")]
    Remove {
        host: String,
        /// Give up its VMs, volumes and shares although it is reachable
        #[arg(long)]
        force: bool,
    },
    /// Delete a VM, a volume or a share that a host has and the cloud does not know; `host get` lists them
    DeleteOrphan {
        host: String,
        /// A name or an id
        orphan: String,
        #[command(flatten)]
        waiting: Waiting,
    },
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::List => output
            .list(&list!(client, HostServiceClient.list_hosts, ListHostsRequest, hosts).await?, "There is no host."),
        Command::Get { host } => output.one(&get(session, host).await?),
        Command::Update { host, label, remove_label, only_tenant, power } => {
            let change = UpdateHostRequest {
                host: String::new(),
                add_labels: label,
                remove_labels: remove_label,
                power: power.given(),
                only_tenant: only_tenant.unwrap_or_default(),
            };
            if change == UpdateHostRequest::default() {
                return Err(Exit::Usage.because("nothing to change; give --label, --power-limit or another flag"));
            }
            let host = call!(client, HostServiceClient.update_host, UpdateHostRequest { host, ..change }).await?;
            power::warn_if_over(host.power_watts, host.power.as_ref().and_then(|power| power.limit_watts));
            output.one(&host)
        }
        Command::Cordon { host } => {
            output.one(&call!(client, HostServiceClient.cordon_host, CordonHostRequest { host }).await?)
        }
        Command::Uncordon { host } => {
            output.one(&call!(client, HostServiceClient.uncordon_host, UncordonHostRequest { host }).await?)
        }
        Command::Drain { host, waiting } => {
            let host = call!(client, HostServiceClient.drain_host, DrainHostRequest { host }).await?;
            let is_drained = |host: &Host| host.active_spot_vms + host.departures == 0;
            let host =
                until(session, host, waiting, "its spot VMs have gone and what can move has moved", is_drained).await?;
            if is_drained(&host) && host.vms - host.active_vms + host.volumes + host.shares > 0 {
                eprintln!(
                    "These stay, being in use, having nowhere to go, or having failed to move: {} stopped VMs, {} volumes, {} shares.",
                    host.vms - host.active_vms,
                    host.volumes,
                    host.shares
                );
            }
            if host.active_vms > host.active_spot_vms {
                eprintln!("On-demand VMs go on running there: {}.", host.active_vms - host.active_spot_vms);
            }
            output.one(&host)
        }
        Command::Remove { host, force } => {
            let Host { id, name, vms, volumes, shares, .. } = get(session, host).await?;
            let loss = match vms + volumes + shares {
                0 => String::new(),
                _ => format!(", and give up its VMs ({vms}), volumes ({volumes}) and shares ({shares})"),
            };
            output.confirm(&format!("remove the host {name} from the cloud{loss}"))?;
            let removed = call!(client, HostServiceClient.remove_host, RemoveHostRequest { host: id, force }).await?;
            output.json_or(&removed, || Ok(()))
        }
        Command::DeleteOrphan { host, orphan, waiting } => {
            output.confirm(&format!("delete the orphan {orphan} on {host}, with all files"))?;
            let request = DeleteOrphanRequest { host, orphan: orphan.clone() };
            let host = call!(client, HostServiceClient.delete_orphan, request).await?;
            let is_gone = |host: &Host| host.orphans.iter().all(|orphan| !orphan.deleting);
            let host = until(session, host, waiting, "the orphan is gone", is_gone).await?;
            if host.orphans.iter().any(|kept| kept.id == orphan.trim() && !kept.deleting) {
                let cause =
                    format!("its host has kept {orphan}; a running VM may use it, and the host's log says more");
                return Err(Exit::Failed.because(cause));
            }
            output.one(&host)
        }
    }
}

async fn get(session: &Session, host: String) -> Result<Host> {
    Ok(call!(session.client, HostServiceClient.get_host, GetHostRequest { host }).await?)
}

async fn until(
    session: &Session,
    mut host: Host,
    waiting: Waiting,
    goal: &str,
    is_met: fn(&Host) -> bool,
) -> Result<Host> {
    let start = Instant::now();
    if !(waiting.no_wait || is_met(&host)) {
        eprintln!("{}: waiting until {goal}", host.name);
    }
    while !(waiting.no_wait || is_met(&host)) {
        if host.state() == host::State::Unreachable {
            return Err(
                Exit::Failed.because(format!("{} is unreachable; it gets the order when it is back", host.name))
            );
        }
        if waiting.timeout.is_some_and(|limit| start.elapsed() >= limit) {
            return Err(Exit::TimedOut.because(format!("timed out waiting until {goal}; the work goes on")));
        }
        host = poll(POLL, async || get(session, host.id.clone()).await).await?;
    }
    Ok(host)
}

impl Show for Host {
    fn row(&self) -> Fields {
        let (free, all) = (self.free.unwrap_or_default(), self.capacity.unwrap_or_default());
        let sizes = |free, all| format!("{}/{}", format_mib(free), format_mib(all));
        let free_gpus = self.gpus.iter().filter(|gpu| gpu.state() == gpu::State::Free).count();
        let remark = match (self.orphans.is_empty(), self.warnings.is_empty()) {
            (false, _) => " (orphans)",
            (_, false) => " (warning)",
            _ => "",
        };
        vec![
            ("Name", self.name.clone()),
            ("State", format!("{}{remark}", self.state().as_str_name())),
            ("GPUs", crate::gpu::summary(self.gpus.iter().map(|gpu| (gpu.model.as_str(), gpu.kind())))),
            ("Free GPUs", format!("{free_gpus}/{}", self.gpus.len())),
            ("Free vCPUs", format!("{}/{}", free.vcpus, all.vcpus)),
            ("Free memory", sizes(free.memory_mib, all.memory_mib)),
            (
                "Free disk",
                if self.vmm == SIMULATED_VMM { "unlimited".into() } else { sizes(free.disk_mib, all.disk_mib) },
            ),
        ]
    }

    fn details(&self) -> Fields {
        let orphan = |orphan: &host::Orphan| {
            let state = if orphan.running { "running" } else { "stopped" };
            let gpus = orphan.gpus.iter().map(|address| format!(", {address}")).collect::<String>();
            ("Orphan", format!("{} {} ({state}, {}{gpus})", orphan.id, orphan.name, format_mib(orphan.disk_mib)))
        };
        let more = vec![
            ("VMs", format!("{}, of which {} hold a place", self.vms, self.active_vms)),
            ("Storage", format!("{} volumes, {} shares", self.volumes, self.shares)),
            (
                "Cordoned",
                if self.draining {
                    "yes, and being drained"
                } else if self.cordoned {
                    "yes"
                } else {
                    ""
                }
                .to_owned(),
            ),
            ("Version", self.version.clone()),
            ("Id", self.id.clone()),
            ("Pool", self.pool.clone()),
            ("Labels", self.labels.join(", ")),
            ("Power", power::describe(self)),
            ("VMM", self.vmm.clone()),
            ("Why that VMM", self.vmm_reason.clone()),
            ("Confinement", self.confinement.clone()),
            ("Accelerator", self.accel.clone()),
            ("Network", self.net.clone()),
            ("Serves only", self.only_tenant.clone()),
            ("Address", self.address.clone()),
            ("Overlay", self.overlay.clone()),
            ("Images", self.images.join(", ")),
        ];
        let warnings = self.warnings.iter().map(|warning| ("Warning", warning.clone())).collect();
        [self.row(), more, warnings, self.orphans.iter().map(orphan).collect()].concat()
    }
}
