//! Tests a controller in the rig, which is reset while the controller writes. What the rig's kernel had not yet written
//! is lost.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::thread;

use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::{CreateVmRequest, ListVmsRequest};
use gpucloud_client::{Client, Context, call, list};
use gpucloud_integration::{Rig, eventually};

#[test]
fn a_power_cut_in_mid_write_loses_nothing_acknowledged() {
    let mut rig = Rig::boot_in_real_time("");
    rig.monitor("hostfwd_add tcp:127.0.0.1:7443-:7443");
    rig.sh("printf 'name,gpu_model,gpus,vcpus,memory_mib\\nh,t4,0,4096,16777216' >hosts.csv; sync").ok();
    let flags = "--simulate hosts.csv --listen 0.0.0.0 --advertise 127.0.0.1";
    rig.up(flags);
    let token = rig.sh("grep -o 'gpc1_[^\"]*' data/admin.toml").ok();
    let client = || Client::new(&Context { token: token.clone(), ..Context::default() }).unwrap();
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let acknowledged = Mutex::new(BTreeSet::new());
    for cut in 1..=2 {
        thread::scope(|scope| {
            let create_until_refused = async |client: Client| {
                while let Ok(vm) = call!(client, VmServiceClient.create_vm, CreateVmRequest::default()).await {
                    acknowledged.lock().unwrap().insert(vm.id);
                }
            };
            let enough = acknowledged.lock().unwrap().len() + 60;
            let writers = [(); 4].map(|()| scope.spawn(move || runtime().block_on(create_until_refused(client()))));
            eventually("VMs are being created", || acknowledged.lock().unwrap().len() > enough);
            rig.sh(&format!("echo never synced >witness{cut}")).ok();
            assert!(writers.iter().all(|writer| !writer.is_finished()));
            rig.monitor("system_reset");
        });
        rig.await_boot();
        assert_eq!(rig.sh(&format!("rm -f pid; cat witness{cut} || true")).ok(), "", "the cut lost nothing at all");
        rig.up(flags);
        let client = client();
        let listed = runtime().block_on(list!(client, VmServiceClient.list_vms, ListVmsRequest, vms));
        let listed: BTreeSet<_> = listed.unwrap().into_iter().map(|vm| vm.id).collect();
        assert!(listed.is_superset(&acknowledged.lock().unwrap()));
    }
}
