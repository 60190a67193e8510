//! A machine: a runtime with a clock of its own, and the controller or the hosts that run on it.

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpucloud_api::gpu::Catalogue;
use gpucloud_api::link::JoinHostsRequest;
use gpucloud_api::link::join_hosts_request::Applicant;
use gpucloud_api::v1::CreateJoinTokenRequest;
use gpucloud_api::v1::join_token::Role;
use gpucloud_api::v1::join_token_service_client::JoinTokenServiceClient;
use gpucloud_client::token::Token;
use gpucloud_client::{Client, call};
use gpucloud_common::node::{NodeKey, Protocols};
use gpucloud_controlplane::{Ambient, Config, Controller, End, Identity, Store, System, genesis};
use gpucloud_hostd::{Backend, Candidate, Membership, SimulatedHost, parse_fleet};
use gpucloud_raft::StateMachine;
use gpucloud_state::store::{Record, record};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::sleep;

use crate::chance;
use crate::disk::Disk;
use crate::network::{Net, endpoint};

pub const STEP: Duration = Duration::from_millis(10);
const START_MS: i64 = 1_800_000_000_000;
const PAUSE: Duration = Duration::from_millis(200);

/// The time of day, which can jump.
pub struct Clock(pub AtomicI64);

impl Ambient for Clock {
    fn now_ms(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }

    fn entropy(&self) -> [u8; 8] {
        chance::any().to_le_bytes()
    }

    /// A certificate has one of three lengths, which the seed does not decide. Taking only one keeps the compactions in place.
    fn new_ca(&self, generation: usize) -> anyhow::Result<(Vec<u8>, Vec<u8>)> {
        loop {
            let (certificate, key) = System.new_ca(generation)?;
            if certificate.len().is_multiple_of(3) {
                return Ok((certificate, key));
            }
        }
    }
}

/// What a controller's machine keeps through a crash.
#[derive(Default)]
pub struct Files {
    pub identity: Option<Identity>,
    pub disk: Disk,
    pub has_lost_its_store: bool,
    pub is_locked_out: bool,
}

pub struct Machine {
    pub number: usize,
    pub clock: Arc<Clock>,
    /// `None` while it is off.
    pub runtime: Option<Runtime>,
    pub files: Arc<Mutex<Files>>,
    pub newest_protocol: u32,
    pub membership: Arc<Mutex<Option<Arc<Membership>>>>,
    pub hosts: Vec<Arc<SimulatedHost>>,
    /// The time that it has missed while frozen.
    missed: Duration,
    key: NodeKey,
    net: Net,
}

impl Machine {
    pub fn new(number: usize, net: &Net) -> Self {
        Self {
            number,
            clock: Arc::new(Clock(START_MS.into())),
            runtime: None,
            files: Arc::default(),
            newest_protocol: 1,
            membership: Arc::default(),
            hosts: Vec::new(),
            missed: Duration::ZERO,
            key: NodeKey::generate(),
            net: net.clone(),
        }
    }

    pub fn power_on(&mut self) -> &Runtime {
        self.runtime.insert(Builder::new_current_thread().enable_time().start_paused(true).build().unwrap())
    }

    pub fn power_off(&mut self) {
        let disk = self.files.lock().unwrap().disk.after_power_cut();
        self.net.crash(self.number);
        (self.runtime, self.hosts) = (None, Vec::new());
        self.files.lock().unwrap().disk = disk;
    }

    pub fn step(&mut self, is_frozen: bool) {
        self.clock.0.fetch_add(STEP.as_millis() as i64, Ordering::Relaxed);
        if is_frozen {
            self.missed += STEP;
        } else if let (Some(runtime), missed) = (&self.runtime, std::mem::take(&mut self.missed)) {
            runtime.block_on(async {
                if !missed.is_zero() {
                    tokio::time::advance(missed).await;
                }
                sleep(STEP).await;
            });
        }
    }

    fn config(&self) -> Config {
        Config {
            address: endpoint(self.number),
            protocols: Protocols { oldest: 1, newest: self.newest_protocol },
            // So small that most runs compact, and a controller that was away needs a snapshot.
            min_log_bytes: 2000,
            ambient: self.clock.clone(),
            network: self.net.port(self.number),
        }
    }

    /// Returns the operator's token.
    pub fn found(&mut self) -> Token {
        let genesis::Genesis { identity, mut state, token } = genesis::found(&self.config(), "").unwrap();
        let mut cloud = state.cloud.clone();
        cloud.settings.as_mut().unwrap().spot_notice_s = 2;
        state.import(Record { object: Some(record::Object::Cloud(cloud)) });
        let disk = self.files.lock().unwrap().disk.clone();
        self.power_on().block_on(async { open(disk).seed(identity.member.id, &state).await }).unwrap();
        self.files.lock().unwrap().identity = Some(identity);
        self.power_off();
        token
    }

    /// It joins or rejoins first, if it must.
    pub fn start_controller(&mut self, operator: Client) {
        let (config, files, net, number, key) =
            (self.config(), self.files.clone(), self.net.clone(), self.number, self.key.clone());
        self.power_on().spawn(async move {
            let identity = loop {
                let (known, is_lost) = files.lock().map(|it| (it.identity.clone(), it.has_lost_its_store)).unwrap();
                let joined = match known {
                    Some(identity) if !is_lost => break identity,
                    Some(old) => genesis::rejoin(&config, &old).await,
                    None => {
                        genesis::join(&config, "", key.clone(), &join_token(&operator, Role::Controller).await).await
                    }
                };
                match joined {
                    Ok(identity) => *files.lock().unwrap() = Files { identity: Some(identity), ..Files::default() },
                    Err(_) => sleep(PAUSE).await,
                }
            };
            let store = open(files.lock().unwrap().disk.clone());
            // A disk that fails this early stops the start, and the machine is restarted.
            let Ok(controller) = Controller::start(config, identity, store).await else { return };
            controller.open();
            net.0.lock().unwrap().listeners.insert(number, (Handle::current(), controller.clone()));
            match controller.run().await {
                End::LockedOut(_) => files.lock().unwrap().is_locked_out = true,
                End::Failed(cause) => assert!(cause.contains("simulated disk"), "{cause}"),
                End::Incompatible(cause) => panic!("{cause}"),
            }
        });
    }

    pub fn start_hosts(&mut self, operator: Client) {
        let rows = format!("name,gpu_model,gpus,vcpus,memory_mib\nh{0}a,t4,4,16,8192\nh{0}b,t4,2,8,4096", self.number);
        self.hosts = parse_fleet(&rows, &Catalogue::builtin()).unwrap().into_iter().map(Arc::new).collect();
        let (hosts, kept, network) = (self.hosts.clone(), self.membership.clone(), self.net.port(self.number));
        self.power_on().spawn(async move {
            let applicants =
                hosts.iter().map(|host| Applicant { id: host.id().to_string(), name: host.inventory().name });
            let request = JoinHostsRequest { hosts: applicants.collect(), ..Default::default() };
            if kept.lock().unwrap().is_none() {
                let mut candidate = Candidate::load(None, network).unwrap();
                candidate.protocols.newest = 2;
                while candidate.join_with(&join_token(&operator, Role::Host).await, request.clone()).await.is_err() {}
                *kept.lock().unwrap() = Some(candidate.into_member(None));
            }
            let membership = kept.lock().unwrap().clone().unwrap();
            let link = |host| gpucloud_hostd::serve(host, membership.clone(), tokio::sync::oneshot::channel().0);
            let (refusal, ..) = futures_util::future::select_all(hosts.into_iter().map(link).map(Box::pin)).await;
            panic!("{refusal}");
        });
    }
}

fn open(disk: Disk) -> Store {
    let database = redb::Database::builder().create_with_backend(disk).unwrap();
    Store::on_this_runtime(database, || {
        Duration::from_millis(chance::below(if chance::one_in(20) { 200 } else { 15 }) as u64)
    })
}

async fn join_token(operator: &Client, role: Role) -> Token {
    loop {
        let request = CreateJoinTokenRequest { role: role.into(), ..Default::default() };
        match call!(operator, JoinTokenServiceClient.create_join_token, request).await {
            Ok(created) => return Token::parse_for_joining(&created.token, role).unwrap(),
            Err(_) => sleep(PAUSE).await,
        }
    }
}
