//! `gpucloudd up`, `controller` and `host`: a controller, this machine's hosts, or both.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use gpucloud_api::link::join_hosts_request::Applicant;
use gpucloud_api::link::node_service_client::NodeServiceClient;
use gpucloud_api::link::{ConfigureRequest, JoinHostsRequest};
use gpucloud_client::call;
use gpucloud_client::token::Token;
use gpucloud_controlplane::{Controller, End, Home};
use gpucloud_hostd::{Backend, Candidate, LocalHost, Membership, SimulatedHost};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tonic::{Code, Status};

use crate::address;
use crate::data_dir::DataDir;
use crate::service::{Service, notify_started};
use crate::settings::{Role, Settings};
use crate::startup::{ControllerPlan, HostsPlan, Plan};

/// Longer than a client retries, so that it reports the cause and not a refused connection.
const LAST_WORDS: Duration = Duration::from_secs(6);

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file with a key for each flag; flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Once it is ready, go on as the package's systemd service, in /var/lib/gpucloud, now and at each boot
    #[arg(long, conflicts_with_all = ["config", "data_dir"])]
    service: bool,
    #[command(flatten)]
    settings: Box<Settings>,
}

pub async fn run(role: Role, Args { config, service, settings }: Args) -> Result<()> {
    let (service, mut settings) = match service {
        true => Service::pause(*settings).map(|(service, settings)| (Some(service), settings))?,
        false => (None, settings.over_file(config.as_deref())?),
    };
    let dir = DataDir::at(settings.data_dir.clone())?;
    let early_lock = if dir.has_been_used()? { Some(dir.lock().await?) } else { None };
    if dir.settings().exists() {
        settings = settings.over(Settings::read(&dir.settings())?);
    }
    let plan = Plan::new(role, &settings, &dir).await?;
    let lock = match early_lock {
        Some(lock) => lock,
        None => dir.lock().await?,
    };
    // Only the end of the process may release it: background work goes on until then.
    std::mem::forget(lock);
    plan.remember(settings, &dir)?;

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // systemd follows SIGTERM with SIGHUP in a login session, which would cut the guests' shutdown short.
    let _hangup = signal(SignalKind::hangup())?;
    let when_ready = || service.as_ref().map_or(Ok(()), |service| service.take_over(role, &dir));
    tokio::select! {
        failure = serve(plan, &dir, when_ready) => return failure,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    if dir.host().exists() && gpucloud_hostd::is_shutting_down().await {
        tracing::info!("the machine is shutting down, so its guests are shut down first");
        // In this very process, which systemd waits for, and without the tasks that tend the VMs.
        return Err(Command::new("/proc/self/exe")
            .arg0("gpucloudd")
            .args(["down", "--data-dir"])
            .arg(dir.path())
            .exec()
            .into());
    }
    tracing::info!("exiting; any VMs keep running until `gpucloudd down --data-dir {}`", dir.path().display());
    Ok(())
}

/// Returns only with a failure.
async fn serve(
    Plan { controller, hosts, token, name }: Plan,
    dir: &DataDir,
    when_ready: impl Fn() -> Result<()>,
) -> Result<()> {
    // First, so that VMs' deadlines are kept even while no controller answers.
    let hosts = match hosts {
        Some(plan) => Some(Hosts::start(plan, name.is_none(), dir).await?),
        None => None,
    };
    let Some(ControllerPlan { config, listener, public, cloud_settings, rejoins }) = controller else {
        let mut hosts = hosts.context("there is nothing to run")?;
        if let Some(token) = &token {
            hosts.join_with(token).await?;
        }
        notify_started();
        let links = hosts.link(None).await?;
        tracing::info!("ready, and linked to the cloud");
        when_ready()?;
        return Err(links.until_all_ended().await);
    };

    let (home, name, address) = (dir.home(), name.unwrap_or_default(), config.address.clone());
    match (&token, home.is_occupied(), rejoins) {
        (Some(token), false, _) | (Some(token), _, true) => home.join(&config, &name, token).await?,
        (None, _, true) => home.rejoin(&config).await?,
        (None, false, _) => home.found(&config, &name).await?,
        (_, true, false) => {}
    }
    let own_endpoint = address::reachable(listener.local_addr()?).to_string();
    let controller = home.start(config).await?;
    controller.listen(listener, public)?;
    notify_started();

    let has_hosts = hosts.is_some();
    let control = async {
        match home.run(&controller).await {
            End::LockedOut(cause) if has_hosts => {
                tracing::warn!("{cause}");
                Ok(())
            }
            End::LockedOut(cause) | End::Incompatible(cause) => bail!(cause),
            End::Failed(cause) => {
                tracing::error!("{cause}");
                tokio::time::sleep(LAST_WORDS).await;
                bail!("{cause}. Nothing that it acknowledged is lost; start it again once the cause is mended")
            }
        }
    };
    let open = async {
        introduce(&home, &controller, &cloud_settings, &address).await?;
        let links = match hosts {
            Some(mut hosts) => {
                hosts.join_through(&controller).await?;
                Some(hosts.link(Some(own_endpoint)).await?)
            }
            None => None,
        };
        controller.open();
        match dir.admin_config() {
            config if config.exists() => {
                tracing::info!("ready on {address}; to use it: export GCLOUDCTL_CONFIG={}", config.display());
            }
            _ => tracing::info!("ready on {address}"),
        }
        when_ready()?;
        if let Some(links) = links {
            tracing::warn!("{:#}", links.until_all_ended().await);
        }
        Ok(())
    };
    tokio::try_join!(control, open)?;
    bail!("neither its controller nor its host is in the cloud any more")
}

/// Waits for a leader, and gives it this machine's settings for the cloud.
async fn introduce(home: &Home, controller: &Controller, settings: &ConfigureRequest, address: &str) -> Result<()> {
    let (client, mut has_warned) = (controller.own_client(), false);
    while let Err(failure) = call!(client, NodeServiceClient.configure, settings.clone()).await {
        only_if_unavailable(failure)?;
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("waiting for a quorum; the other controllers must be up, and reach this one at {address}");
        }
    }
    home.commit_new_token(controller).await.ok();
    Ok(())
}

fn only_if_unavailable(failure: Status) -> Result<()> {
    (failure.code() == Code::Unavailable).then_some(()).ok_or_else(|| anyhow!("{}", failure.message()))
}

struct Hosts {
    machine: Candidate,
    local: Option<LocalHost>,
    simulated: Vec<SimulatedHost>,
    request: JoinHostsRequest,
}

impl Hosts {
    async fn start(plan: HostsPlan, is_unnamed: bool, dir: &DataDir) -> Result<Self> {
        fn applicant(host: &impl Backend) -> Applicant {
            Applicant { id: host.id().to_string(), name: host.inventory().name }
        }
        let local = match plan.local {
            Some(config) => Some(LocalHost::start(&dir.host(), config).await.context("cannot start the host")?),
            None => None,
        };
        let hosts = local.iter().map(applicant).chain(plan.simulated.iter().map(applicant)).collect();
        let request = JoinHostsRequest { hosts, may_rename: is_unnamed && local.is_some(), ..Default::default() };
        Ok(Self { machine: plan.machine, local, simulated: plan.simulated, request })
    }

    async fn join_with(&mut self, token: &Token) -> Result<()> {
        match self.machine.join_with(token, self.request.clone()).await {
            // Its VMs need it, and the cloud may well still know it.
            Err(error) if self.machine.has_joined() => tracing::warn!("--join is ignored: {error:#}"),
            outcome => outcome?,
        }
        Ok(())
    }

    async fn join_through(&mut self, controller: &Controller) -> Result<()> {
        let (client, pin) = (controller.own_client(), controller.cloud_pin());
        while let Err(failure) = self.machine.join_through(&client, &pin, self.request.clone()).await? {
            only_if_unavailable(failure)?;
        }
        Ok(())
    }

    /// Returns once each has linked, or has been turned away.
    async fn link(self, own_controller: Option<String>) -> Result<Links> {
        let membership = self.machine.into_member(own_controller);
        let mut links = Links { membership, running: JoinSet::new(), linking: Vec::new(), has_linked: false };
        if let Some(local) = self.local {
            links.add(local).await;
        }
        for simulated in self.simulated {
            links.add(simulated).await;
        }
        links.settle().await;
        if links.has_linked { Ok(links) } else { Err(links.until_all_ended().await) }
    }
}

struct Links {
    membership: Arc<Membership>,
    running: JoinSet<anyhow::Error>,
    linking: Vec<oneshot::Receiver<()>>,
    has_linked: bool,
}

impl Links {
    async fn add(&mut self, host: impl Backend) {
        /// More at once would only queue for their handshakes.
        const AT_ONCE: usize = 64;
        let (linked, linking) = oneshot::channel();
        self.running.spawn(gpucloud_hostd::serve(Arc::new(host), self.membership.clone(), linked));
        self.linking.push(linking);
        if self.linking.len() == AT_ONCE {
            self.settle().await;
        }
    }

    async fn settle(&mut self) {
        for linking in self.linking.drain(..) {
            self.has_linked |= linking.await.is_ok();
        }
    }

    /// Returns why the last one ended.
    async fn until_all_ended(mut self) -> anyhow::Error {
        while let Some(ended) = self.running.join_next().await {
            match ended.unwrap_or_else(Into::into) {
                last if self.running.is_empty() => return last,
                cause => tracing::warn!("{cause:#}"),
            }
        }
        anyhow!("there is no host")
    }
}
