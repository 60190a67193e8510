//! Preempts a process that keeps a running checksum on its card, while another tenant uses that card in between.

use gpucloud_integration::{Background, Cloud, Machines, Rig, Sandbox, built_image, eventually};
use serde_json::{Value, json};

use super::{SMALL, for_each_vmm};
use crate::jobs::await_job;
use crate::suspend::Operator;

const OTHER: &str = "other --tenant other";
/// Prints the first word of the VM's card. `gpu-sum` has its block there, which begins with the text "the ".
pub const FIRST_WORD: &str = "card=$(lspci -Dd 1234:1111 | cut -c-12); sudo setpci -s $card COMMAND=2:2 &&
    sudo busybox devmem $(head -1 /sys/bus/pci/devices/$card/resource | cut -c-18) 32";
pub const TRAINERS_WORD: &str = "0x20656874";

/// The host `h1` must have two cards of `model`, and the host `h2` one. Only one card at a time is offered.
fn preempt_five_times(cloud: &impl Operator, model: &str) {
    let gpus = cloud.cli("gpu list -o json").json();
    let cards: Vec<_> = gpus.as_array().unwrap().iter().filter(|gpu| gpu["host"] == "h1").collect();
    let change_card =
        |verb: &str, card: &Value| cloud.cli(&format!("gpu {verb} h1/{}", card["id"].as_str().unwrap())).ok();
    change_card("reclaim", cards[1]);
    cloud.cli("host cordon h2").ok();
    cloud.cli("tenant create other").ok();
    cloud.cli("volume create data --size 64M").ok();
    let shape = format!("--gpu {model} --vcpus 1 {SMALL}");
    cloud.cli(&format!("vm create trainer {shape} --spot --on-preempt suspend --volume data")).ok();
    cloud.install_driver("trainer");
    cloud.start_sum("trainer");

    let mut places = Vec::new();
    for round in 1..=5 {
        assert_eq!(
            cloud.run_in("trainer", &format!("echo {round} >>/mnt/data/rounds; {FIRST_WORD}")).ok(),
            TRAINERS_WORD
        );
        cloud.await_obstacle("trainer", "");
        cloud.cli(&if round == 1 { format!("vm create {OTHER} {shape}") } else { format!("vm start {OTHER}") }).ok();
        let trainer = cloud.cli("vm wait trainer --state queued -o json").json();
        assert!(trainer["saved_memory_mib"].as_u64().unwrap() > 0, "{trainer}");
        assert_eq!(cloud.run_in(OTHER, &format!("{FIRST_WORD}; {FIRST_WORD} 0xBADC0DE")).ok(), "0x00000000");

        let stop_other = || cloud.cli(&format!("vm stop {OTHER} --force")).ok();
        match round {
            4 => change_card("release", cards[1]),
            5 => cloud.cli("host uncordon h2").ok(),
            _ => stop_other(),
        };
        let trainer = cloud.cli("vm wait trainer --state running -o json").json();
        places.push(json!([trainer["host"], trainer["gpus"][0]["address"]]));
        if round >= 4 {
            stop_other();
        }
        if round == 4 {
            change_card("reclaim", cards[0]);
        }
        cloud.await_next_round("trainer");
    }
    assert_eq!(places[2..4], [0, 1].map(|card| json!(["h1", cards[card]["address"]])));
    assert_eq!(places[4][0], "h2");
    cloud.finish_sum("trainer");
    assert_eq!(cloud.run_in("trainer", "sync; xargs </mnt/data/rounds").ok(), "1 2 3 4 5");

    // The VM is on its tenant's network on the new host too.
    cloud.cli("host cordon h2").ok();
    cloud.cli(&format!("vm create peer --vcpus 1 {SMALL}")).ok();
    eventually("it reaches a VM on its old host", || cloud.run_in("trainer", "ping -c1 -W20 peer").succeeded());
}

#[test]
fn a_checksum_on_an_emulated_gpu_survives_five_preemptions() {
    let mut cloud = Machines::on_a_lan();
    built_image("base");
    let listen = cloud.endpoint("h1");
    cloud.start(
        "h1",
        &format!("up --name h1 --listen {listen} --accel tcg --no-egress --overlay vxlan --emulate-gpus t4x2"),
    );
    let token = cloud.join_token("host");
    cloud.start(
        "h2",
        &format!("host --name h2 --accel tcg --no-egress --overlay vxlan --emulate-gpus t4x1 --join {token}"),
    );
    preempt_five_times(&*cloud, "t4");
}

for_each_vmm!(a_checksum_on_a_passed_through_card_survives_five_preemptions);
fn a_checksum_on_a_passed_through_card_survives_five_preemptions(vmm: &str) {
    let rig = Rig::for_vmm(vmm, &Rig::cards(3));
    rig.sh("ip netns add h2; ip link add lan up type veth peer name eth0 netns h2; ip address add 10.9.0.1/24 dev lan
        ip -n h2 address add 10.9.0.2/24 dev eth0; ip -n h2 link set eth0 up; ip -n h2 link set lo up")
        .ok();
    rig.up(&format!("--name h1 --listen 10.9.0.1 --gpus 01:00.0,02:00.0 --vmm {vmm}"));
    rig.sh(&format!(
        "token=$(gcloudctl join-token create --role host)
         setsid nsenter --net=/run/netns/h2 gpucloudd host --name h2 --data-dir two --config cloud.toml \\
             --gpus 03:00.0 --vmm {vmm} --join $token </dev/null >two.log 2>&1 &
         until grep -qs 'linked' two.log; do kill -0 $!; sleep .3; done"
    ))
    .ok();
    preempt_five_times(&rig, "rigcard");
}

#[test]
fn a_job_goes_on_in_its_first_run_and_an_idle_vm_sleeps_until_it_is_used() {
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4x1 --no-egress");
    cloud.ctl(&format!("vm create box --gpu t4 --vcpus 1 {SMALL}")).ok();
    cloud.install_driver("box");
    cloud.ctl("vm stop box").ok();
    cloud.ctl("image create cuda --from-vm box").ok();

    let job = format!("job run -d --name train --gpu t4 --vcpus 1 {SMALL} --image cuda --spot --on-preempt suspend");
    cloud.ctl(&format!("{job} sudo gpu-sum 150")).ok();
    let log = || cloud.ctl("job logs train").stdout;
    eventually("it has begun", || log().contains("round 3"));
    // The second preemption comes as soon as the job has been given its card again.
    for state in ["RUNNING", "STARTING"] {
        eventually(&format!("the job's VM is {state}"), || cloud.state("train") == state);
        cloud.ctl("vm preempt train --no-wait").ok();
    }
    await_job(&cloud, "train", "SUCCEEDED");
    let rounds: String = (0..150).map(|round| format!("round {round}\n")).collect();
    assert_eq!((log(), &cloud.json("job get train")["run"]), (rounds + "the sum is right\n", &json!(1)));
    assert!(cloud.ctl("events").ok().contains("vm.suspended"));

    cloud.ctl(&format!("vm create notebook --vcpus 1 {SMALL} --idle-timeout 20s --on-idle suspend")).ok();
    cloud.ssh("notebook", "echo in memory >/dev/shm/note").ok();
    assert_eq!(cloud.json("vm wait notebook --state suspended")["reason"], "suspended because it was idle");
    assert_eq!(cloud.ssh("notebook", "cat /dev/shm/note").ok(), "in memory");

    // The editor is a stand-in. The image has no Jupyter, which shows only once the VM is awake.
    cloud.sh("mkdir bin; ln -s /bin/true bin/code");
    let check_wakes = |log_in: &dyn Fn()| {
        cloud.ctl("vm suspend notebook").ok();
        log_in();
        assert_eq!(cloud.state("notebook"), "RUNNING");
    };
    check_wakes(&|| drop(cloud.ctl("vm code notebook").ok()));
    cloud.sh("cp .config/gcloudctl/ssh_config included");
    check_wakes(&|| drop(cloud.sh("ssh -F included notebook.gpucloud test -s /dev/shm/note")));
    check_wakes(&|| assert!(cloud.ctl("vm jupyter notebook").stderr.to_lowercase().contains("jupyter")));
}

#[test]
fn a_vm_on_a_bridge_keeps_its_lan_address() {
    let sandbox = Sandbox::enter();
    sandbox.sh("ip link add br0 up type bridge; ip address add 10.9.0.1/24 dev br0");
    sandbox.write("udhcpd.conf", "interface br0\nstart 10.9.0.77\nend 10.9.0.77\nlease_file leases\n");
    let _dhcp = Background(sandbox.command("busybox").args(["udhcpd", "-f", "udhcpd.conf"]).spawn().unwrap());
    let cloud = Cloud::emulated(sandbox, "--emulate-gpus t4x1 --net routed");
    cloud.ctl("tenant update default --bridge br0").ok();
    cloud.ctl(&format!("vm create box --gpu t4 --vcpus 1 {SMALL}")).ok();
    let await_lan = || {
        eventually("it has its address", || cloud.vm("box").to_string().contains("10.9.0.77"));
        cloud.sh("busybox ping -c1 -w30 10.9.0.77");
    };
    await_lan();
    cloud.ctl("vm suspend box").ok();
    cloud.ctl("vm start box").ok();
    await_lan();
}

#[test]
fn a_process_in_a_docker_container_goes_on() {
    built_image("containers");
    let cloud = Cloud::emulated(Sandbox::enter(), "--emulate-gpus t4x1 --no-egress");
    cloud.ctl("vm create box --gpu t4 --vcpus 1 --image containers").ok();
    cloud.install_driver("box");
    // The stand-in reaches its card through sysfs, which only a privileged container may write to.
    let start = "mkdir tiny; ln -s usr/lib usr/lib64 tiny; tar -cC tiny . | docker import - tiny
        docker run -d --privileged -v /usr:/usr:ro -v /run/stand-in:/run/stand-in -v $PWD:/work -w /work tiny \
            /usr/bin/sh -c \"gpu-sum >sum.log 2>&1; echo ended >>sum.log\"";
    cloud.ssh("box", start).ok();
    cloud.await_next_round("box");
    cloud.ctl("vm suspend box").ok();
    cloud.ctl("vm start box").ok();
    cloud.await_next_round("box");
    cloud.finish_sum("box");
}
