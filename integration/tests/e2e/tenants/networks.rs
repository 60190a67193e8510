//! Tests the networks of two tenants, with real VMs on two hosts and with a LAN and a public server around them.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::time::Duration;

use gpucloud_integration::{Background, Machines, Outside, eventually, run};

use super::{SMALL, columns, two_machines, two_tenants};

const ROUTER: &str = "10.9.0.254";
/// This script sets up what Docker and ufw leave on a host: a DROP policy, and rules of their own.
const FOREIGN_FIREWALL: &str = "iptables -P FORWARD DROP; iptables -P INPUT DROP; iptables -N DOCKER-USER
    iptables -A INPUT -i lo -j ACCEPT
    iptables -A FORWARD -j DOCKER-USER; iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT
    nft add table ip libvirt_network";

fn sh_on(cloud: &Machines, machine: &str, script: &str) -> String {
    run(cloud.command("ip").args(["netns", "exec", machine, "sh", "-ec", script])).ok()
}

fn settings_of(cloud: &Machines, machine: &str) -> String {
    sh_on(cloud, machine, "ip -br link | cut -d' ' -f1; iptables -S; nft list tables; ss -Hlun")
}

/// Returns a script for a guest, which prints "open" or "closed" for each address.
fn probe_script(addresses: &[&str]) -> String {
    let one =
        |address| format!("curl -so /dev/null --connect-timeout 3 http://{address}/ && echo open || echo closed;");
    addresses.iter().map(one).collect()
}

#[test]
fn a_tenants_vms_reach_each_other_and_the_outside_and_nothing_else() {
    let mut before = String::new();
    let mut servers = Vec::new();
    let prepare = |cloud: &Machines| {
        sh_on(
            cloud,
            "h1",
            "ip link add br0 up type bridge; ip link set eth0 master br0
             ip address flush dev eth0; ip address add 10.9.0.1/24 dev br0",
        );
        assert_eq!(Outside::start_as_router(cloud), ROUTER);
        sh_on(cloud, "h2", FOREIGN_FIREWALL);
        before = settings_of(cloud, "h2");
        cloud.write("udhcpd.conf", "interface lan\nstart 10.9.0.77\nend 10.9.0.77\nlease_file leases\n");
        for server in ["busybox udhcpd -f udhcpd.conf", "ip netns exec h1 busybox httpd -f -h www"] {
            servers.push(Background(cloud.command("sh").args(["-c", &format!("exec {server}")]).spawn().unwrap()));
        }
    };
    let mut cloud = two_machines(prepare, "--overlay vxlan");
    // Both tenants have a VM at 10.200.0.10, and only the first tenant has a VM at .11.
    cloud.ctl(&format!("vm create one --gpu t4 {SMALL} --no-wait")).ok();
    cloud.ctl(&format!("vm create two --gpu l4 {SMALL} --publish 80 --no-wait")).ok();
    cloud.ctl(&format!("--tenant other vm create stranger --gpu t4 {SMALL}")).ok();
    for vm in ["one", "two"] {
        cloud.ctl(&format!("vm wait {vm}")).ok();
        let serve =
            "hostname >index.html; head -c 3M /dev/urandom >large; sudo systemd-run -q busybox httpd -f -h $PWD";
        cloud.ssh(vm, serve).ok();
    }

    check_names_and_reachability(&cloud);
    check_egress(&cloud);
    check_spoofing_is_dropped(&cloud);
    check_overlay_sources(&cloud);
    check_published_port(&cloud);
    check_bandwidth_limit(&cloud);
    check_network_outlives_daemon(&mut cloud);
    check_cut_is_reported(&cloud);
    check_bridged_tenant(&cloud);

    // With the VMs deleted, nothing of their networks is left on the hosts.
    cloud.ctl("vm delete one two -y").ok();
    cloud.ctl("--tenant other vm delete stranger -y").ok();
    assert_eq!(settings_of(&cloud, "h2"), before);
    assert!(!settings_of(&cloud, "h1").contains("gpc"));
}

fn check_names_and_reachability(cloud: &Machines) {
    eventually("one reaches two", || cloud.ssh("one", "curl -sm 5 two").stdout == "two\n");
    assert_eq!(cloud.ssh("two", "curl -s ONE.internal; getent hosts 10.200.0.10 | xargs").ok(), "one\n10.200.0.10 one");
    assert_eq!(cloud.ssh("two", "RES_OPTIONS=use-vc getent hosts one | cut -d' ' -f1").ok(), "10.200.0.10");
    let largest = "sudo ping -c1 -M do -s $(($(cat /sys/class/net/eth0/mtu) - 28)) two >/dev/null; echo $?";
    assert_eq!(cloud.ssh("one", largest).ok(), "0");
    assert_eq!(cloud.ssh("one", "curl -s two/large | md5sum").ok(), cloud.ssh("two", "md5sum <large").ok());
}

fn ssh_as_stranger(cloud: &Machines, script: &str) -> String {
    run(cloud.gcloudctl("--tenant other vm ssh stranger --").arg(script)).ok()
}

fn check_egress(cloud: &Machines) {
    let transit = sh_on(cloud, "h1", "ip -4 -o address | grep -o '169.254.64.[0-9]*' | head -1");
    for served in ["10.9.0.1", ROUTER] {
        TcpStream::connect((served, 80)).expect("the LAN reaches it");
    }
    assert_eq!(
        cloud.ssh("one", &probe_script(&["public.test", "10.9.0.1", ROUTER, &transit])).ok(),
        "open\nclosed\nclosed\nclosed"
    );
    assert_eq!(cloud.ssh("two", &probe_script(&["public.test", ROUTER])).ok(), "open\nclosed");
    let script = format!("{} getent hosts two | cut -d' ' -f1", probe_script(&["10.200.0.10", "10.200.0.11"]));
    assert_eq!(ssh_as_stranger(cloud, &script), format!("closed\nclosed\n{}", Outside::PUBLIC_SERVER));

    // An allowed range opens only for its tenant, and closes again.
    cloud.ctl(&format!("tenant update default --allow {ROUTER}")).ok();
    eventually("the range is open", || cloud.ssh("one", &probe_script(&[ROUTER])).ok() == "open");
    assert_eq!(cloud.ssh("one", &probe_script(&["10.9.0.1"])).ok(), "closed");
    assert_eq!(ssh_as_stranger(cloud, &probe_script(&[ROUTER])), "closed");
    cloud.ctl("tenant update default --allow none").ok();
    eventually("it is closed again", || cloud.ssh("one", &probe_script(&[ROUTER])).ok() == "closed");

    // The rules are flushed, as by a reload of nftables.service. The LAN stays closed, and the host restores the way
    // out.
    sh_on(cloud, "h1", "nft flush ruleset");
    assert_eq!(cloud.ssh("one", &probe_script(&["10.9.0.1"])).ok(), "closed");
    eventually("the way out is mended", || cloud.ssh("one", &probe_script(&["public.test"])).ok() == "open");
}

fn check_spoofing_is_dropped(cloud: &Machines) {
    let pings_heard =
        || cloud.ssh("two", "nstat -azs IcmpInEchos | awk '/Echos/ { print $2 }'").ok().parse::<u32>().unwrap();
    let before = pings_heard();
    let two = "10.200.0.11 lladdr 02:67:0a:c8:00:0b";
    let spoof = format!(
        "ip address add 10.200.0.99/16 dev eth0; ip neighbour replace {two} dev eth0
         ping -c2 -W1 -I 10.200.0.99 10.200.0.11; ip address del 10.200.0.99/16 dev eth0
         ip link add forged link eth0 up type macvlan; ip address add 10.200.0.10/32 dev forged
         ip neighbour replace {two} dev forged; ping -c2 -W1 -I forged 10.200.0.11; ip link del forged
         ping -c1 10.200.0.11"
    );
    let said = cloud.ssh("one", &format!("sudo sh -c '{spoof}'")).ok();
    assert_eq!((said.matches("2 packets transmitted").count(), pings_heard() - before), (2, 1), "{said}");
}

fn check_overlay_sources(cloud: &Machines) {
    // The packet is a VXLAN header for the first network, and a broadcast frame of a type that is set aside for
    // experiments.
    let packet = [&[8, 0, 0, 0, 0, 0, 1, 0][..], &[0xff; 6], &[2, 0, 0, 0, 0, 1, 0x88, 0xb5], &[0; 50]].concat();
    cloud.write("packet", &packet);
    let frames_heard =
        || cloud.ssh("one", "cat /sys/class/net/eth0/statistics/rx_dropped").ok().parse::<u32>().unwrap();
    let before = frames_heard();
    UdpSocket::bind("0.0.0.0:0").unwrap().send_to(&packet, "10.9.0.1:7444").unwrap();
    assert_eq!(frames_heard(), before);
    sh_on(cloud, "h2", "bash -c 'cat packet >/dev/udp/10.9.0.1/7444'");
    assert_eq!(frames_heard(), before + 1);
}

fn check_published_port(cloud: &Machines) {
    let fetch = |port: u16| {
        let mut stream = TcpStream::connect_timeout(&([10, 9, 0, 2], port).into(), Duration::from_secs(3)).ok()?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").ok()?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply).ok()?;
        Some(reply)
    };
    assert!(cloud.ctl("vm get two").ok().contains("80/tcp at 10.9.0.2:20000"));
    assert!(fetch(20_000).unwrap().ends_with("two\n"));
    assert_eq!(sh_on(cloud, "h2", "busybox wget -qO- http://127.0.0.1:20000"), "two");

    cloud.ctl("vm update two --publish 80@10.9.0.1 --publish 22").ok();
    eventually("it is closed to others", || fetch(20_000).is_none());
    assert_eq!(sh_on(cloud, "h1", "busybox wget -qO- http://10.9.0.2:20000"), "two");
    cloud.sh("ssh-keygen -q -t ed25519 -N '' -f key");
    cloud.write("known", format!("[10.9.0.2]:20001 {}", cloud.json("vm get two")["ssh_host_key"].as_str().unwrap()));
    cloud.ctl("ssh-key add plain key.pub").ok();
    let ssh = "-F /dev/null -i key -o BatchMode=yes -o UserKnownHostsFile=known -p 20001 cloud@10.9.0.2 true";
    eventually("plain ssh logs in", || run(cloud.command("ssh").args(ssh.split(' '))).succeeded());
}

/// A limit sets a least time, which no slow machine can undercut.
fn check_bandwidth_limit(cloud: &Machines) {
    cloud.ctl("vm update two --net-limit 4mbit").ok();
    let seconds = |vm, from| {
        let taken = cloud.ssh(vm, &format!("curl -so /dev/null -w '%{{time_total}}' {from}/large")).ok();
        taken.parse::<f64>().unwrap()
    };
    // This is 3 MiB at 500 kB a second, less the first second's burst.
    assert!(seconds("one", "two") > 4.5 && seconds("two", "one") > 4.5);
    cloud.ctl("vm update two --net-limit none").ok();
}

fn check_network_outlives_daemon(cloud: &mut Machines) {
    cloud.kill("h2");
    assert_eq!(cloud.ssh("one", "curl -s two").ok(), "two");
    cloud.start("h2", "host");
    assert_eq!(cloud.ssh("two", &format!("curl -s one; {}", probe_script(&["public.test"]))).ok(), "one\nopen");
}

fn check_cut_is_reported(cloud: &Machines) {
    let warnings = |what: &str| cloud.json(what)["warnings"].to_string();
    assert_eq!(warnings("vm get one"), "[]");
    cloud.drop_incoming("h2", "udp dport 7444");
    eventually("it is noticed", || warnings("vm get one").contains("cannot reach the VMs on the host h2"));
    assert!(warnings("host get h1").contains("UDP port 7444 of 10.9.0.2"));
    assert_eq!(warnings("--tenant other vm get stranger"), "[]");
    cloud.heal("h2");
    eventually("it is over", || warnings("vm get one") == "[]");
}

fn check_bridged_tenant(cloud: &Machines) {
    cloud.ctl("tenant update other --bridge br0").ok();
    cloud.ctl("--tenant other vm create misplaced --gpu l4").fails(5, "without its tenant's bridge br0");
    cloud.ctl("--tenant other vm reboot stranger").ok();
    eventually("it has a lease", || cloud.json("--tenant other vm get stranger")["lan_address"] == "10.9.0.77");
    TcpStream::connect("10.9.0.77:22").expect("the LAN reaches it");
    assert_eq!(ssh_as_stranger(cloud, &probe_script(&[ROUTER, "public.test"])), "open\nopen");
}

#[test]
fn a_host_port_has_one_holder_and_stays_with_it() {
    let cloud = two_tenants();
    let member = cloud.add_user("ann", "acme", "member");
    let ports = |command: &str| {
        columns(
            &cloud.ctl_as(&member, &format!("vm {command} -o json")).json()["ports"],
            &["host_port", "port", "protocol"],
        )
    };
    assert_eq!(ports("create web -p 80 -p 20005:53/udp"), "20000 80 TCP, 20005 53 UDP");
    assert_eq!(ports("update web -p 443 -p 80@192.0.2.0/24"), "20001 443 TCP, 20000 80 TCP");
    cloud.ctl("--tenant other vm create thief -p 20000:80").fails(2, "the host port 20000 is taken");
    cloud.ctl_as(&member, "vm update web -p 22:22").fails(2, "only an operator");
    cloud.ctl_as(&member, "vm update web -p 20000:1 -p 20000:2").fails(2, "given twice");
    cloud.ctl_as(&member, "vm update web -p 80 --vcpus 1").fails(1, "stop it first");
    cloud.ctl("--tenant acme vm update web -p 443:443").ok();
    assert_eq!(ports("update web -p 443@192.0.2.7"), "443 443 TCP");
    cloud.ctl("--tenant other vm create heir -p 20000:80").ok();

    cloud.ctl("tenant update acme --net-limit 1gbit --iops-limit 500").ok();
    let limited = cloud.ctl_as(&member, "vm update web --net-limit 10gbit --iops-limit 100 --disk-limit 50M").ok();
    assert!(limited.contains("network 1000mbit, disk 50M/s, 100 IOPS"), "{limited}");
}
