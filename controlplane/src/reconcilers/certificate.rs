//! Keeps this controller's certificate valid, and its keys those of the latest rotation.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use gpucloud_client::host_of;
use gpucloud_state::{State, Topic};

use crate::leader::Core;
use crate::secrets::keys::Keys;

/// This bounds how long a jump of the clock can leave it with an expired certificate.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Issues a first certificate at once, and renews it in a task.
pub fn keep_current(core: Arc<Core>) -> Result<()> {
    let mut settings = core.replica.subscribe(Topic::Settings);
    let mut renew_at_ms = renew(&core)?;
    tokio::spawn(async move {
        loop {
            let has_changed = tokio::time::timeout(CHECK_INTERVAL, settings.changed()).await.is_ok();
            if has_changed || core.ambient.now_ms() >= renew_at_ms {
                match renew(&core) {
                    Ok(next_ms) => renew_at_ms = next_ms,
                    Err(error) => tracing::error!("cannot renew the controller's certificate: {error:#}"),
                }
            }
        }
    });
    Ok(())
}

/// Returns when the next renewal is due.
fn renew(core: &Core) -> Result<i64> {
    let mut keys = core.keys();
    let rotated = core.read(|state| {
        let is_ahead = state.cloud.earlier_keys.len() > keys.generation();
        is_ahead.then(|| keys.member.clone().with_keys_of(&state.cloud))
    });
    let has_rotated = rotated.is_some();
    if let Some(member) = rotated {
        keys = Keys::new(member, &keys.secrets)?.into();
        core.peers.credentials.trust.set_ca_pin(keys.authority.pin());
    }
    let lifetime_ms = core.read(State::certificate_lifetime).as_millis() as i64;
    let now_ms = core.ambient.now_ms();
    let host = host_of(&core.peers.own.address);
    let chain = keys.authority.controller_chain(core.key.public(), core.epoch, host, now_ms + lifetime_ms)?;
    core.peers.credentials.certificate.set(chain, &core.key)?;
    if has_rotated {
        tracing::info!("the cloud's keys have been rotated");
        core.keys.send_replace(keys);
    }
    Ok(now_ms + lifetime_ms / 3)
}
