//! Runs a cluster's control plane, and gives it new certificates at each boot and once a month.
//!
//! The control plane's programs are systemd services, not pods, so its VM needs no registry, kubelet or container
//! runtime.

use std::path::Path;
use std::time::Duration;
use std::{fs, io, thread};

use gpucloud_agent::BootConfig;
use gpucloud_agent::cluster::Membership;

use super::api::Api;
use super::pod_network::{self, CONTROL_PLANE, PODS};
use super::{ReportError, claims, exports, retry_until_success, write_secret};
use crate::network::ip;
use crate::tools::run_tool;

const SCRIPT: &str = include_str!("control-plane.sh");
/// The script writes this file as its last step.
const CREDENTIAL: &str = "/run/gpucloud/admin.pem";
/// The certificates are renewed at this age. They are valid for a year.
const RENEWAL_AGE: Duration = Duration::from_secs(30 * 86_400);
const CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub fn run(
    boot: &BootConfig,
    Membership { server, ca, .. }: &Membership,
    ca_key: &str,
    tunnel_name: &str,
    report_error: ReportError,
) {
    let start = || {
        pod_network::open_tunnel(boot)?;
        ip(&format!("address replace {CONTROL_PLANE}/32 dev tunl0"))?;
        write_secret("/run/gpucloud/ca.crt", ca)?;
        write_secret("/run/gpucloud/ca.key", ca_key)?;

        let arguments = [server, tunnel_name, PODS, CONTROL_PLANE];
        run_tool("bash", &[&["-c", SCRIPT, "control-plane"][..], &arguments].concat())
    };
    let renew_if_due = || {
        let age = fs::metadata(CREDENTIAL).and_then(|file| file.modified()?.elapsed().map_err(io::Error::other));
        if !Path::new(CREDENTIAL).exists() || age.is_ok_and(|age| age > RENEWAL_AGE) {
            retry_until_success("start the control plane", report_error, start);
        }
    };
    renew_if_due();
    let api = Api { server, credential: CREDENTIAL };
    thread::scope(|scope| {
        scope.spawn(|| pod_network::maintain_routes(boot, &api));
        scope.spawn(|| claims::provision_volumes(&api));
        scope.spawn(|| claims::reclaim_volumes(&api));
        scope.spawn(|| exports::watch_nodes(boot, &api));
        scope.spawn(|| {
            retry_until_success("serve its claims", report_error, || exports::refresh(boot, &api));
            exports::watch_settings(boot, &api)
        });
        loop {
            thread::sleep(CHECK_INTERVAL);
            renew_if_due();
        }
    })
}
