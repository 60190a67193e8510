//! Several daemons in one sandbox. Each is on a machine: a network namespace on a LAN, with a data directory of its name.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Deref;
use std::path::Path;
use std::process::Command;
use std::thread;

use gpucloud_client::{Client, Context};
use rustix::process::{Pid, Signal, kill_process};

use crate::{Background, Run, Sandbox, eventually, program, run};

pub struct Cluster {
    daemons: BTreeMap<String, Background>,
    /// A machine's position gives its address.
    machines: Vec<String>,
    has_lan: bool,
    sandbox: Sandbox,
}

impl Deref for Cluster {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Cluster {
    pub const CONTROLLERS: [&str; 3] = ["c1", "c2", "c3"];

    /// The sandbox itself is on the LAN too. The operator's config is that of the first machine.
    pub fn on_a_lan() -> Self {
        let mut cluster = Self::on_loopback();
        cluster.has_lan = true;
        cluster.sh("mkdir -p /run/netns; mount -t tmpfs none /run/netns
            ip link add lan up type bridge; ip address add 10.9.0.254/24 dev lan");
        cluster
    }

    /// With every machine at a loopback address of the sandbox.
    pub fn on_loopback() -> Self {
        Self { daemons: BTreeMap::new(), machines: Vec::new(), has_lan: false, sandbox: Sandbox::enter() }
    }

    /// Starts [`CONTROLLERS`](Self::CONTROLLERS), of which the first gets `flags`.
    pub fn with_controllers(mut self, flags: &str) -> Self {
        let listen = self.endpoint("c1");
        self.start("c1", &format!("controller --name c1 --listen {listen} {flags}"));
        self.add_controller("c2");
        self.add_controller("c3");
        self
    }

    /// Returns once it votes.
    pub fn add_controller(&mut self, name: &str) {
        let listen = if self.has_lan { String::new() } else { format!("--listen {}", self.endpoint(name)) };
        self.start(name, &format!("controller --name {name} {listen} --join {}", self.join_token("controller")));
        self.await_voters();
    }

    /// On the machine `fleet`. `hosts` are rows of name, model, GPUs, vCPUs and MiB.
    pub fn with_simulated_hosts(mut self, hosts: &str) -> Self {
        self.write("hosts.csv", format!("name,gpu_model,gpus,vcpus,memory_mib\n{hosts}"));
        self.start("fleet", &format!("host --simulate hosts.csv --join {}", self.join_token("host")));
        self
    }

    pub fn join_token(&self, role: &str) -> String {
        self.ctl(&format!("join-token create --role {role}")).ok()
    }

    /// Makes the machine if it is new.
    pub fn address(&mut self, name: &str) -> String {
        if !self.machines.iter().any(|known| known == name) {
            self.machines.push(name.to_owned());
            if self.machines.len() == 1 {
                self.use_config_of(name);
            }
            if self.has_lan {
                self.sh(&format!(
                    "ip netns add {name}; ip link add to-{name} up master lan type veth peer name eth0 netns {name}
                     ip -n {name} address add {}/24 dev eth0; ip -n {name} link set eth0 up; ip -n {name} link set lo up",
                    self.known_address(name)
                ));
            }
        }
        self.known_address(name)
    }

    fn known_address(&self, name: &str) -> String {
        let position = self.machines.iter().position(|known| known == name).expect("there is such a machine");
        format!("{}.{}", if self.has_lan { "10.9.0" } else { "127.0.0" }, position + 1)
    }

    pub fn endpoint(&mut self, name: &str) -> String {
        format!("{}:7443", self.address(name))
    }

    pub fn use_config_of(&self, name: &str) {
        self.sh(&format!("ln -sfn {name} data"));
    }

    /// Moves a machine to a network of its own, to which the LAN has no route. The sandbox is its router.
    pub fn put_behind_nat(&mut self, name: &str) {
        self.address(name);
        self.sh(&format!(
            "ip link set to-{name} nomaster; ip address add 192.168.8.1/24 dev to-{name}
             ip -n {name} address flush dev eth0; ip -n {name} address add 192.168.8.2/24 dev eth0
             ip -n {name} route add default via 192.168.8.1; echo 1 >/proc/sys/net/ipv4/ip_forward
             nft 'table ip nat {{ chain out {{ type nat hook postrouting priority 100; iif to-{name} masquerade; }}; }}'"
        ));
    }

    /// One of our programs, on that machine. On a LAN it has mounts of its own.
    pub fn on(&mut self, name: &str, ours: &str, arguments: &str) -> Command {
        let mut command = self.program_on(name, &program(ours));
        command.args(arguments.split_whitespace());
        command
    }

    pub(crate) fn program_on(&mut self, name: &str, program: &Path) -> Command {
        self.address(name);
        let mut command = self.command(if self.has_lan { Path::new("nsenter") } else { program });
        if self.has_lan {
            command.arg(format!("--net=/run/netns/{name}")).args(["unshare", "--mount"]).arg(program);
        }
        command
    }

    /// On that machine, with its data directory.
    pub fn gpucloudd(&mut self, name: &str, arguments: &str) -> Command {
        self.on(name, "gpucloudd", &format!("{arguments} --data-dir {name}"))
    }

    /// Kills any daemon of that machine, and starts one without waiting for it.
    pub fn spawn(&mut self, name: &str, arguments: &str) {
        self.kill(name);
        let log = File::create(self.path(&format!("{name}.log"))).unwrap();
        let daemon = self.gpucloudd(name, arguments).stderr(log).spawn().unwrap();
        self.daemons.insert(name.to_owned(), Background(daemon));
    }

    #[track_caller]
    pub fn start(&mut self, name: &str, arguments: &str) {
        self.spawn(name, arguments);
        self.await_log(name, "INFO ready");
    }

    /// Of its latest daemon.
    pub fn log(&self, name: &str) -> String {
        self.read(&format!("{name}.log"))
    }

    #[track_caller]
    pub fn await_log(&mut self, name: &str, text: &str) {
        eventually(&format!("{name} logs {text:?}"), || {
            let has_exited = self.daemons.get_mut(name).unwrap().has_exited();
            let is_there = self.log(name).contains(text);
            assert!(is_there || !has_exited, "{name} exited");
            is_there
        });
    }

    /// Asserts that its daemon ends with exit code 1, and names `cause`.
    #[track_caller]
    pub fn await_failure(&mut self, name: &str, cause: &str) {
        let mut daemon = self.daemons.remove(name).unwrap();
        eventually(&format!("{name} exits"), || daemon.has_exited());
        let log = self.log(name);
        let last = log.lines().last().unwrap_or_default();
        assert!(daemon.0.wait().unwrap().code() == Some(1) && last.contains(cause), "{log}");
    }

    /// `kill -9`.
    pub fn kill(&mut self, name: &str) {
        self.daemons.remove(name);
    }

    pub fn pid(&self, name: &str) -> u32 {
        self.daemons[name].0.id()
    }

    pub fn signal(&self, name: &str, signal: Signal) {
        kill_process(Pid::from_child(&self.daemons[name].0), signal).unwrap();
    }

    /// Gives the machine a firewall that drops incoming packets by `rule`, in place of any that it had.
    pub fn drop_incoming(&self, name: &str, rule: &str) {
        self.heal(name);
        let table = format!("table ip cut {{ chain in {{ type filter hook input priority 0; {rule} drop; }}; }}");
        self.sh(&format!("ip netns exec {name} nft '{table}'"));
    }

    /// Nothing that `others` send reaches `name`.
    pub fn deafen(&self, name: &str, others: &[&str]) {
        let addresses: Vec<_> = others.iter().map(|other| self.known_address(other)).collect();
        self.drop_incoming(name, &format!("ip saddr {{ {} }}", addresses.join(", ")));
    }

    pub fn heal(&self, name: &str) {
        self.sh(&format!("ip netns exec {name} nft 'table ip cut; delete table ip cut'"));
    }

    /// gcloudctl, at that controller alone.
    pub fn ctl_at(&self, name: &str, arguments: &str) -> Run {
        self.ctl(&format!("--endpoint {}:7443 {arguments}", self.known_address(name)))
    }

    pub fn client_at(&self, name: &str) -> Client {
        Client::new(&Context { endpoint: Some(self.known_address(name)), ..self.context() }).unwrap()
    }

    /// Waits until there is one.
    pub fn leader(&self) -> String {
        let mut controllers = serde_json::Value::Null;
        eventually("there is a leader", || {
            let listed = self.ctl("controller list -o json");
            listed.succeeded().then(|| controllers = listed.json()).is_some()
        });
        let leader = controllers.as_array().unwrap().iter().find(|controller| controller["leader"] == true);
        leader.unwrap()["name"].as_str().unwrap().to_owned()
    }

    /// Of [`CONTROLLERS`](Self::CONTROLLERS).
    pub fn all_but(name: &str) -> [&'static str; 2] {
        Self::CONTROLLERS.into_iter().filter(|other| *other != name).collect::<Vec<_>>().try_into().unwrap()
    }

    pub fn await_voters(&self) {
        eventually("every controller votes and answers", || {
            let listed = self.ctl("controller list -o json");
            let is_in = |controller: &serde_json::Value| controller["voter"] == true && controller["reachable"] == true;
            listed.succeeded() && listed.json().as_array().unwrap().iter().all(is_in)
        });
    }

    /// As a power cut would: the daemon, and every VM's keeper and VMM.
    pub fn cut_power(&mut self, name: &str) {
        self.kill(name);
        self.kill_vmms_of(name);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for name in self.machines.clone() {
            self.cut_power(&name);
        }
        if thread::panicking() && fs::exists(self.home()).unwrap() {
            eprintln!("{}", run(self.command("sh").args(["-c", "tail -n 25 *.log */host/vms/*/vmm.log"])).stdout);
        }
    }
}
