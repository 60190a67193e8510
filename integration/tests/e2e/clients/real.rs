//! Tests the Terraform provider with a real VM.

use gpucloud_integration::{Machines, Terraform, built_image, run};

use super::{add_member, make_ssh_key, text};

#[test]
fn a_tenant_logs_in_to_a_real_vm_with_the_outputs_alone() {
    let mut cloud = Machines::on_a_lan();
    built_image("base");
    let listen = cloud.endpoint("h1");
    cloud.start("h1", &format!("up --name h1 --listen {listen} --accel tcg --emulate-gpus a6000x4 --spot-notice 1s"));
    make_ssh_key(&cloud);
    let terraform = Terraform::init(&cloud, "tofu", &add_member(&cloud)).with_examples(&["spot-vm"]);
    terraform.edit("spot-vm.tf", &[("spot  = true", "spot = true\n vcpus = 1\n memory = \"512M\"\n disk = \"4G\"")]);
    terraform.write(
        "volume.tf",
        r#"resource "gpucloud_volume" "data" {
             name = "data"
             size = "64M"
           }
           resource "gpucloud_volume_attachment" "data" {
             volume = gpucloud_volume.data.id
             vm     = gpucloud_vm.train.id
           }"#,
    );
    terraform.apply();

    let vm = terraform.state("vm.train");
    cloud.write("known_hosts", format!("* {}\n", text(&vm["ssh_host_key"])));
    let ssh = |script: &str| {
        let options = "-i .ssh/id_ed25519 -o UserKnownHostsFile=known_hosts -o StrictHostKeyChecking=yes";
        let line = terraform.run("output -raw ssh").ok().replacen("ssh", options, 1);
        run(cloud.command("ssh").args(line.split(' ')).arg(script)).ok()
    };
    assert_eq!(
        ssh("echo root >note; echo volume | sudo tee /mnt/data/note >/dev/null; sync; lspci -d 1234: | wc -l"),
        "4"
    );

    // The root disk and the volume survive a preemption and a change of GPUs.
    cloud.ctl("vm preempt train --tenant acme").ok();
    terraform.edit("spot-vm.tf", &[("a6000x4", "a6000x2")]);
    assert_eq!(terraform.plan(), "update vm.train");
    terraform.apply();
    assert_eq!(ssh("cat note /mnt/data/note; lspci -d 1234: | wc -l"), "root\nvolume\n2");

    terraform.run("destroy -auto-approve").ok();
    assert_eq!((cloud.vmms_of("h1").len(), cloud.free_gpus()), (0, 4));
}
