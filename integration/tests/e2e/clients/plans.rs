//! Tests Terraform as a tenant that has only a token: what is refused and when, unknown values, preemption, timeouts
//! and renting.

use gpucloud_integration::{Cloud, Machines, Terraform, eventually};
use serde_json::json;

use super::{HOSTS, TOOLS, add_member, text};

fn vm_config(arguments: &str) -> String {
    format!("resource \"gpucloud_vm\" \"a\" {{\n name = \"a\"\n {}\n}}\n", arguments.replace(';', "\n"))
}

#[test]
fn mistakes_are_found_before_anything_is_made() {
    for tool in TOOLS {
        let cloud = Cloud::simulated(HOSTS, "");
        let terraform = Terraform::init(&cloud, tool, &add_member(&cloud));
        for (step, arguments, cause) in [
            ("validate", r#"memory = "64""#, "is not a size"),
            ("validate", r#"gpu = "a6000x4"; gpu_count = 2"#, "both 2 and 4"),
            ("validate", "vcpus = 1.5", "whole number"),
            ("validate", r#"on_preempt = "delete""#, "it needs spot"),
            ("validate", r#"ports = ["22@lan"]"#, "not an IPv4 address"),
            ("validate", r#"user_data = "echo hi""#, "must begin with #cloud-config"),
            ("validate", r#"timeouts { create = "soon" }"#, "is not a duration"),
            ("plan", r#"gpu = "a600x4""#, "the nearest names are a6000"),
            ("plan", r#"image = "ubuntu""#, "there is no image"),
            ("apply -auto-approve", r#"gpu = "h100""#, "h100"),
            ("apply -auto-approve", r#"tenant = "default""#, "default"),
        ] {
            terraform.write("main.tf", &vm_config(arguments));
            terraform.assert_refused(step, cause);
        }
        assert_eq!((terraform.resources().len(), cloud.json("vm list --tenant acme")), (0, json!([])));

        terraform.edit("provider.tf", &[("{}", r#"{ token = "gpc1_cut" }"#)]);
        terraform.assert_refused("plan", "damaged or cut short");
        terraform.edit("provider.tf", &[(r#"token = "gpc1_cut""#, r#"endpoint = "127.0.0.1:1""#)]);
        terraform.assert_refused("plan", "cannot reach a controller at 127.0.0.1:1");
    }
}

#[test]
fn a_preempted_vm_keeps_its_disk_and_a_wait_ends_at_its_timeout() {
    for tool in TOOLS {
        let cloud = Cloud::simulated(HOSTS, "--spot-notice 1s");
        let terraform = Terraform::init(&cloud, tool, &add_member(&cloud));
        // The VM's GPUs and memory are not known until the apply.
        let late = r#"resource "terraform_data" "late" { input = { gpu = "A6000", count = 8, size = "4G" } }"#;
        let unknown = "gpu = terraform_data.late.output.gpu; gpu_count = terraform_data.late.output.count; spot = true;
                       memory = terraform_data.late.output.size";
        terraform.write("main.tf", &(vm_config(unknown) + late));
        terraform.apply();
        let made = cloud.json("vm get a --tenant acme");
        assert_eq!(json!([made["gpu_request"]["count"], made["memory_mib"]]), json!([8, 4096]));

        // A preemption is no drift, and `running = true` starts the same VM again.
        cloud.ctl("vm preempt a --tenant acme").ok();
        eventually("it has stopped", || cloud.state("a --tenant acme") == "STOPPED");
        assert_eq!(terraform.plan(), "");
        terraform.edit("main.tf", &[("spot = true", "spot = true\n running = true")]);
        assert_eq!(terraform.plan(), "update vm.a");
        terraform.apply();
        assert_eq!((&terraform.state("vm.a")["id"], cloud.state("a --tenant acme")), (&made["id"], json!("RUNNING")));

        // If a change is refused after the provider has stopped the VM, the VM runs again.
        cloud.ctl("quota set --tenant acme --disk 1G").ok();
        terraform.edit("main.tf", &[("running = true", "disk = \"900G\"")]);
        terraform.assert_refused("apply -auto-approve", "quota");
        assert_eq!((cloud.state("a --tenant acme"), terraform.plan()), (json!("RUNNING"), "update vm.a".to_owned()));
        cloud.ctl("quota set --tenant acme --disk none").ok();

        // A create that waits in the queue ends at its timeout.
        cloud.ctl("vm create b --gpu a6000x8").ok();
        cloud.ctl("vm create c --gpu a6000x8").ok();
        terraform
            .write("main.tf", &vm_config(r#"gpu = "a6000"; queue = true; image = "base"; timeouts { create = "1s" }"#));
        terraform.run("destroy -auto-approve").ok();
        terraform.assert_refused("apply -auto-approve", "timed out after 1s; a is QUEUED");
        assert_eq!(terraform.plan(), "replace vm.a");
    }
}

#[test]
fn a_providers_offer_is_found_and_rented() {
    let mut cloud = Machines::on_loopback();
    cloud.start("c1", "controller --allow-test-offers");
    let renter = add_member(&cloud);
    cloud.ctl("credit add 100 --tenant acme").ok();
    cloud.ctl("tenant create lab").ok();
    let provider = Terraform::init(&cloud, "tofu", &cloud.add_user("lee", "lab", "admin")).with_examples(&["offer"]);
    provider.apply();
    cloud.write("hosts.csv", "name,gpu_model,gpus,vcpus,memory_mib\nrig,rtx4090,4,32,131072\n");
    cloud.start(
        "rig",
        &format!("host --simulate hosts.csv --join {}", text(&provider.state("join_token.garage")["token"])),
    );
    provider.edit("offer.tf", &[(r#""0.15""#, "\"0.15\"\n only = [\"rig\"]")]);
    provider.apply();

    // A renter finds the offer through a data source, and rents at its price.
    cloud.sh("rm -r offer.tf terraform.tfstate* .terraform*");
    let terraform = Terraform::init(&cloud, "terraform", &renter).with_examples(&["lookup"]);
    let best = "data.gpucloud_offers.cheap.offers[0]";
    terraform.write(
        "main.tf",
        &vm_config(&format!("pool = {best}.pool; gpu = {best}.model; gpu_count = 2; max_price = {best}.price")),
    );
    terraform.apply();
    let state = terraform.state("vm.a");
    assert_eq!([&state["host"], &state["hourly_price"]], ["rig", "0.80"]);
}

#[test]
fn a_secret_changes_in_place_and_a_reservation_that_is_over_is_not_made_again() {
    for tool in TOOLS {
        let cloud = Cloud::simulated(HOSTS, "");
        add_member(&cloud);
        let admin = cloud.add_user("boss", "acme", "admin");
        let terraform = Terraform::init(&cloud, tool, &admin).with_examples(&["secret", "reservation"]);
        let in_seconds = |seconds| (jiff::Timestamp::now() + jiff::SignedDuration::from_secs(seconds)).to_string();
        let [from, until] = [in_seconds(3600), in_seconds(7200)];
        terraform
            .edit("reservation.tf", &[("2027-05-10T09:00:00+02:00", &from), ("2027-05-15T22:00:00+02:00", &until)]);
        terraform.write("terraform.tfvars", "hf_token = \"first value\"");
        terraform.apply();
        assert_eq!(terraform.plan(), "");
        assert_eq!(cloud.json("vm list --tenant acme")[0]["secrets"], json!(["HF_TOKEN"]));
        assert_eq!(cloud.json("reservation get deadline --tenant acme")["user"], "ann");

        terraform.write("terraform.tfvars", "hf_token = \"second value\"");
        assert_eq!(terraform.plan(), "update secret.hf");
        terraform.edit("reservation.tf", &[(&from, "2020-01-01T00:00:00Z"), (&until, &in_seconds(20))]);
        terraform.apply();
        eventually("it is over", || cloud.json("reservation list --tenant acme") == json!([]));
        assert_eq!(terraform.plan(), "");
        terraform.run("destroy -auto-approve").ok();
        assert_eq!(cloud.json("secret list --tenant acme"), json!([]));
    }
}
