//! The keeper: a small process for each running VM, which lives exactly as long as its VMM.
//!
//! It makes every back end look the same to the daemon, and goes on when the daemon is gone. It launches the VMM in
//! its confinement, keeps its logs bounded, answers its guest's DNS questions, and serves `agent.sock`, `bays.sock` and
//! `console.sock` in the VM's directory.
//! SIGTERM makes it kill the VMM, and SIGWINCH, which is harmless before it is handled, presses the power button.

mod relay;
mod shares;
pub mod volumes;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::data_dir::{AGENT_SOCKET, POWERED_OFF_FILE, VM_CONFIG_FILE};
use crate::net::{Nic, dns};
use crate::vmm::sandbox::Sandbox;
use crate::vmm::{self, VmConfig, Vmm, cgroup, resets};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
const VMM_CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONSOLE_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs in the VM's directory, and in its tenant's network namespace. Fails unless the VMM ended cleanly.
pub fn main() -> Result<()> {
    let config: VmConfig = serde_json::from_slice(&fs::read(VM_CONFIG_FILE)?)?;
    if config.has_limits {
        cgroup::enter(&config).context("cannot set its limits")?;
    }
    let sandbox = Sandbox::build(&config).context("cannot confine its VMM")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(keep(&config, &sandbox));
    runtime.shutdown_background();
    outcome.and(vmm::clean_up(config.kind, &config.id))
}

async fn keep(config: &VmConfig, sandbox: &Sandbox) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut button = signal(SignalKind::window_change())?;
    let console = relay::Console::open()?;
    let agent = relay::listen(Path::new(AGENT_SOCKET))?;
    let wishes = relay::listen(Path::new(volumes::SOCKET))?;
    if let Nic::Taps { names, .. } = &config.nic {
        dns::serve(names).context("cannot serve its network's names")?;
    }
    shares::serve(config, sandbox)?;
    let suspension = resets::suspend_function_resets(&config.layout);
    let vmm: Box<dyn Vmm> = vmm::launch(config, sandbox).await?;
    let recording = async {
        let first = sandbox.wait_for_socket(vmm::SERIAL_SOCKET).await;
        let boot = async {
            let booted = vmm.boot().await;
            drop(suspension);
            booted
        };
        tokio::try_join!(boot, console.relay(sandbox, first)).map(drop)
    };
    let run = async {
        vmm.create().await?;
        let mut bays = volumes::VolumeSlots::default();
        for volume in &config.volumes {
            bays.apply(&*vmm, volume).await.with_context(|| format!("cannot attach the volume {}", volume.id))?;
        }
        let tend = async {
            loop {
                let errand = match timeout(UPKEEP_INTERVAL, button.recv()).await {
                    Ok(_) => vmm.press_power_button(),
                    Err(_) => vmm.check_guest(),
                };
                // Neither matters if it fails: the daemon presses again, and upkeep comes round again.
                timeout(VMM_CALL_TIMEOUT, errand).await.ok();
            }
        };
        tokio::select! {
            failed = recording => failed,
            () = relay::agent(&agent, &*vmm) => Ok(()),
            () = bays.serve(&wishes, &*vmm) => Ok(()),
            () = tend => Ok(()),
        }
    };
    tokio::pin!(run);
    let stopped = tokio::select! {
        ended = vmm.exit() => {
            if ended.is_ok() {
                fs::write(POWERED_OFF_FILE, "").ok();
            }
            timeout(CONSOLE_DRAIN_TIMEOUT, futures_util::future::select(&mut run, Box::pin(console.drained()))).await.ok();
            return ended;
        }
        failed = &mut run => failed,
        _ = terminate.recv() => Ok(()),
    };
    vmm.kill();
    vmm.exit().await.ok();
    stopped
}
