//! All that `up`, `controller` and `host` check before anything is written, so that a refused start leaves nothing.

use std::sync::Arc;

use anyhow::{Result, ensure};
use gpucloud_api::link::ConfigureRequest;
use gpucloud_api::v1::join_token::Role as JoinAs;
use gpucloud_client::Tls;
use gpucloud_client::token::Token;
use gpucloud_common::{files, ids, invalid, text};
use gpucloud_controlplane::{Config, PublicCertificate};
use gpucloud_hostd::{Candidate, LocalConfig, SimulatedHost, parse_fleet};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;

use crate::address;
use crate::data_dir::DataDir;
use crate::settings::{Role, Settings, given};

pub struct Plan {
    pub controller: Option<ControllerPlan>,
    pub hosts: Option<HostsPlan>,
    /// For the controller if there is one, and else for the hosts.
    pub token: Option<Token>,
    /// Where somebody chose it.
    pub name: Option<String>,
}

pub struct ControllerPlan {
    pub config: Config,
    pub listener: TcpListener,
    pub public: Option<PublicCertificate>,
    pub cloud_settings: ConfigureRequest,
    pub rejoins: bool,
}

pub struct HostsPlan {
    pub machine: Candidate,
    pub local: Option<LocalConfig>,
    pub simulated: Vec<SimulatedHost>,
    fleet_text: Option<String>,
}

impl Plan {
    pub async fn new(role: Role, settings: &Settings, dir: &DataDir) -> Result<Self> {
        let join_as = if role == Role::Host { JoinAs::Host } else { JoinAs::Controller };
        let token = given(&settings.join).filter(|text| !text.is_empty());
        let token = token.map(|text| Token::parse_for_joining(text, join_as)).transpose()?;
        let name = given(&settings.name).map(str::to_owned).filter(|name| *name != crate::host::machine_name());
        name.as_deref()
            .map(|name| ids::check_name(if role == Role::Controller { "controller" } else { "host" }, name))
            .transpose()?;

        let machine = Candidate::load(Some(&dir.membership()), Arc::new(Tls))?;
        token.as_ref().map(|token| machine.check_cloud(token.cloud_pin())).transpose()?;
        match (role, token.is_some(), machine.has_joined()) {
            (Role::Host, false, false) => Err(invalid!(
                "this machine is in no cloud yet; give --join a token from `gcloudctl join-token create --role host`"
            ))?,
            (Role::Up | Role::Controller, false, true) if !dir.home().is_occupied() => Err(invalid!(
                "this data directory is that of a host; run `gpucloudd host`, or give --join a controller's token"
            ))?,
            _ => {}
        }
        let hosts = (role != Role::Controller).then(|| HostsPlan::new(machine, settings, dir)).transpose()?;
        // With a controller, both ends of each host's connection are in this process.
        raise_file_limit(
            hosts.as_ref().map_or(0, |hosts| hosts.simulated.len() * if role == Role::Up { 2 } else { 1 }),
        )?;
        let controller = match role {
            Role::Host => None,
            _ => Some(ControllerPlan::new(settings, token.as_ref(), dir).await?),
        };
        Ok(Self { controller, hosts, token, name })
    }

    /// Saves what a restart from the data directory alone needs.
    pub fn remember(&self, mut settings: Settings, dir: &DataDir) -> Result<()> {
        if let Some(controller) = &self.controller {
            settings.listen = Some(controller.listener.local_addr()?.to_string());
        }
        (settings.tls_cert, settings.tls_key) = settings.tls_paths()?.map(<(_, _)>::from).unzip();
        // The cloud keeps it, and one that it refuses would stop every later start.
        settings.currency = None;
        settings.image_cache = settings.image_cache.map(std::path::absolute).transpose()?;
        if let Some(local) = self.hosts.as_ref().and_then(|hosts| hosts.local.as_ref()) {
            settings.name = Some(local.name.clone());
            let shares = local.rules.shares.iter().map(|share| format!("{}={}", share.name, share.directory.display()));
            settings.host_share = settings.host_share.map(|_| shares.collect());
        }
        if let Some(text) = self.hosts.as_ref().and_then(|hosts| hosts.fleet_text.as_ref()) {
            files::write_private(&dir.simulated_hosts(), text)?;
            settings.simulate = dir.simulated_hosts().file_name().map(Into::into);
        }
        Ok(files::write_private(&dir.settings(), toml::to_string(&settings)?)?)
    }
}

impl ControllerPlan {
    async fn new(settings: &Settings, token: Option<&Token>, dir: &DataDir) -> Result<Self> {
        let (cloud_settings, rejoins) = (settings.of_the_cloud()?, settings.rejoin);
        let public = settings.tls_paths()?.map(PublicCertificate::open).transpose()?;
        let member = dir.home().identity().ok().map(|identity| identity.member);
        ensure!(
            !rejoins || token.is_some() || dir.home().is_occupied(),
            invalid!("--rejoin: there is no controller here")
        );
        if let Some((member, token)) = member.as_ref().zip(token).filter(|_| !rejoins) {
            ensure!(
                member.cloud_pin() == token.cloud_pin(),
                invalid!("this data directory is that of a controller of another cloud; choose another --data-dir")
            );
        }
        let (own_id, mut peers) = member.map(|member| (member.id, member.addresses)).unwrap_or_default();
        let earlier = peers.remove(&own_id);
        let peers: Vec<_> =
            token.into_iter().flat_map(|token| token.endpoints.clone()).chain(peers.into_values()).collect();
        let listener = address::listen(settings, &peers).await?;
        let config = Config::new(address::advertised(settings, listener.local_addr()?, &peers, earlier.as_deref())?);
        Ok(Self { config, listener, public, cloud_settings, rejoins })
    }
}

impl HostsPlan {
    fn new(machine: Candidate, settings: &Settings, dir: &DataDir) -> Result<Self> {
        let catalogue = settings.catalogue()?;
        let fleet_text = settings.simulate().map(text::read_file).transpose()?;
        let simulated = match settings.simulate().zip(fleet_text.as_ref()) {
            Some((path, text)) => {
                parse_fleet(text, &catalogue).map_err(|cause| invalid!("{}: {cause}", path.display()))?
            }
            None => Vec::new(),
        };
        let has_gpus = given(&settings.gpus).or(given(&settings.emulate_gpus)).is_some();
        // A machine that has been a host stays one: it may have VMs.
        let is_host = simulated.is_empty() || has_gpus || dir.host().exists();
        let local = is_host.then(|| crate::host::config(settings, catalogue, dir)).transpose()?;
        Ok(Self { machine, local, simulated, fleet_text })
    }
}

fn raise_file_limit(sockets: usize) -> Result<()> {
    let (maximum, needed) = (getrlimit(Resource::Nofile).maximum, sockets as u64 + 256);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let maximum = maximum.unwrap_or(u64::MAX);
    ensure!(maximum >= needed, "this needs {needed} open files; raise `ulimit -Hn` from {maximum}");
    Ok(())
}
