//! The disk that a guest gets at each boot: the agent, its settings, the VM's SSH host key, and what the VM is to do.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use gpucloud_agent::cluster::{self, Membership, PodNetwork, Role};
use gpucloud_agent::job::{self, Job, WORKDIR_OFFSET};
use gpucloud_agent::{AGENT_FILE, BOOT_FILE, Boot, Card, Driver, Gpus, HOST_KEY_FILE, Mount, SCRUB_FILE, SEED_DIR};
use gpucloud_api::link::{ClusterOrder, JobOrder, VmOrder, node_order};
use gpucloud_api::v1::manifest;
use gpucloud_common::{files, guest, openssh};

use super::job_log::{self, JOB_LOG};
use super::seed;
use crate::data_dir::VmDir;
use crate::records::PinnedImage;
use crate::vmm::{HANDOVER_DISK, Share};

const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));
const SCRUB: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/scrub"));

/// A name, a mode and the content. Programs are borrowed: glibc would keep a freed copy's megabytes in each of its arenas.
pub type HandoverFile = (String, u32, Cow<'static, [u8]>);

#[derive(Default)]
pub struct Handover {
    pub order: VmOrder,
    pub image: PinnedImage,
    pub vsock: bool,
    pub shares: Vec<Share>,
    /// The real GPUs, in the order in which the guest finds them.
    pub cards: Vec<Card>,
    pub workdir: Option<PathBuf>,
    pub scrubs: bool,
}

impl Handover {
    /// Makes the host key at the VM's first boot.
    pub fn write(&self, dir: &VmDir) -> Result<()> {
        files::write_private_once(&dir.file(HOST_KEY_FILE), openssh::generate_private_key)?;
        let order = &self.order;
        let host_key = fs::read_to_string(dir.file(HOST_KEY_FILE))?;
        let mut files_for_guest: Vec<HandoverFile> = vec![
            (AGENT_FILE.into(), 0o755, AGENT.into()),
            (BOOT_FILE.into(), 0o644, serde_json::to_vec(&self.boot())?.into()),
            (HOST_KEY_FILE.into(), 0o600, host_key.clone().into_bytes().into()),
        ];
        // The agent also checks with this program that each card can run a kernel.
        let has_driven_cards = !self.cards.is_empty() && self.image.driver() != manifest::Driver::NoDriver;
        files_for_guest.extend(has_driven_cards.then(|| (SCRUB_FILE.into(), 0o755, SCRUB.into())));
        if let Some(job) = &order.job {
            files_for_guest.push((job::FILE.into(), 0o600, serde_json::to_vec(&self.job(job, dir))?.into()));
        }
        if let Some(order) = &order.cluster {
            files_for_guest.push((
                cluster::FILE.into(),
                0o600,
                serde_json::to_vec(&membership(order.clone())?)?.into(),
            ));
        }
        let mut disk =
            File::options().read(true).write(true).create(true).truncate(true).open(dir.file(HANDOVER_DISK))?;
        if self.image.is_imported() {
            seed::write(&mut disk, order, &host_key, files_for_guest)?;
        } else {
            let seed = seed::of_user(order).into_iter().filter(|_| !order.user_data.is_empty());
            files_for_guest.extend(seed.map(|(name, mode, content)| (format!("{SEED_DIR}/{name}"), mode, content)));
            write_archive(&mut disk, files_for_guest)?;
        }
        if let Some(workdir) = &self.workdir {
            ensure!(disk.metadata()?.len() <= WORKDIR_OFFSET, "the handover is too large");
            disk.seek(SeekFrom::Start(WORKDIR_OFFSET))?;
            io::copy(&mut File::open(workdir)?, &mut disk)?;
            disk.set_len(disk.metadata()?.len().next_multiple_of(512))?;
        }
        Ok(())
    }

    fn boot(&self) -> Boot {
        let order = &self.order;
        let max_open_files = crate::share::max_open_files();
        let of_host = self.shares.iter().map(|it| Mount {
            max_open_files,
            tag: it.name.clone(),
            path: format!("/mnt/{}", it.name),
            read_only: true,
        });
        let of_tenant = order.shares.iter().map(|it| Mount {
            tag: it.id.clone(),
            path: it.path.clone(),
            read_only: it.read_only,
            max_open_files,
        });
        let driver = match self.image.driver() {
            manifest::Driver::NoDriver => None,
            manifest::Driver::Nvidia => Some(Driver::Nvidia),
            manifest::Driver::Amd => Some(Driver::Amd),
        };
        Boot {
            vm_id: order.id.clone(),
            name: order.name.clone(),
            instance_type: order.instance_type.clone(),
            spot: order.spot,
            address: Ipv4Addr::from_bits(order.ip_address),
            prefix_length: guest::PREFIX_LENGTH,
            gateway: guest::GATEWAY,
            resolver: guest::RESOLVER,
            mtu: guest::MTU,
            lan: !order.bridge.is_empty() && !self.image.is_imported(),
            vsock: self.vsock,
            shares: of_host.chain(of_tenant).collect(),
            imported: self.image.is_imported(),
            is_scrub_vm: self.scrubs,
            gpus: Gpus { driver, count: self.cards.len(), mig: order.mig.clone(), cards: self.cards.clone() },
        }
    }

    fn job(&self, job: &JobOrder, dir: &VmDir) -> Job {
        let JobOrder { id, name, command, env, container, run, rank, nodes, first_address, .. } = job.clone();
        let volumes = self.order.volumes.iter().map(|volume| volume.path.clone()).filter(|path| !path.is_empty());
        Job {
            id,
            name,
            command,
            env: String::from_utf8_lossy(&env).split_terminator('\0').map(String::from).collect(),
            container,
            mounts: self.boot().shares.into_iter().map(|share| share.path).chain(volumes).collect(),
            has_workdir: self.workdir.is_some(),
            run,
            rank,
            nodes,
            first_address: Ipv4Addr::from_bits(first_address),
            log_length: job_log::length(&dir.file(JOB_LOG)),
        }
    }
}

fn membership(ClusterOrder { server, ca, ca_key, tunnel_name, node }: ClusterOrder) -> Result<Membership> {
    let role = match node {
        None => Role::ControlPlane { ca_key: String::from_utf8(ca_key)?, tunnel_name },
        Some(node) => Role::Node(cluster::Node {
            pod_network: match node.pod_network() {
                node_order::PodNetwork::Routed => PodNetwork::Routed,
                node_order::PodNetwork::AddOn => PodNetwork::AddOn,
                node_order::PodNetwork::Local => PodNetwork::Local,
            },
            token: node.token,
            provider_id: node.provider_id,
            labels: node.labels,
            taints: node.taints,
            resource: node.resource,
            replicas: node.replicas,
            is_on_lan: node.is_on_lan,
            published_port: node.published_port.try_into()?,
        }),
    };
    Ok(Membership { server, ca, role })
}

fn write_archive(disk: &mut File, files_for_guest: Vec<HandoverFile>) -> io::Result<()> {
    let mut archive = tar::Builder::new(disk);
    for (name, mode, content) in files_for_guest {
        let mut header = tar::Header::new_gnu();
        header.set_mode(mode);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, &*content)?;
    }
    archive.finish()
}

/// Empty before the first boot.
pub fn public_host_key(dir: &VmDir) -> String {
    let private = fs::read_to_string(dir.file(HOST_KEY_FILE)).unwrap_or_default();
    openssh::public_half(&private).map(|key| key.line).unwrap_or_default()
}
