//! Runs the commands of docs/guides/kubernetes-by-terraform.md.

use gpucloud_integration::{Guide, Machines, built_image, eventually, program, run};

#[test]
fn terraform_makes_a_cluster_with_a_spot_pool_and_removes_it_without_a_trace() {
    let mut cloud = Machines::on_a_lan();
    built_image("kubernetes");
    let listen = cloud.endpoint("h1");
    cloud.start("h1", &format!("up --name h1 --listen {listen} --emulate-gpus a6000x2 --accel tcg --no-egress"));
    cloud.ctl("tenant create acme").ok();
    let token = cloud.add_user("ann", "acme", "member");
    let traces = |cloud: &Machines| {
        let lists = ["cluster", "vm", "volume", "token", "queue"].map(|noun| {
            let listed = cloud.json(&format!("--tenant acme {noun} list"));
            format!("{noun}: {}", listed.as_array().unwrap().len())
        });
        let host = cloud
            .sh("ip -n h1 -br link; ip netns exec h1 nft list tables; find h1/host/vms h1/host/stores -mindepth 1");
        (lists, host, cloud.vmms_of("h1"), cloud.free_gpus())
    };
    let before = traces(&cloud);

    let mut guide = Guide::open(cloud, "kubernetes-by-terraform", &[]).with_token(token);
    assert!(guide.run_through("kubectl logs").contains("hello from a spot GPU node"));
    assert_eq!(
        guide.cloud.json("--tenant acme vm list").as_array().unwrap().iter().filter(|vm| vm["spot"] == true).count(),
        1
    );
    guide.run_through("volume list");
    let cloud = &guide.cloud;
    println!("{before:?}\n{:?}", traces(cloud));
    eventually("no trace is left", || traces(cloud) == before);
    assert!(
        !run(cloud.command(program("kubectl")).args(["--kubeconfig", "home/laptop/ml.yaml", "get", "pods"]))
            .succeeded()
    );
    guide.assert_finished();
}
