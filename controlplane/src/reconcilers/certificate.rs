//! Renews this controller's certificate, and switches to the cloud's new keys after a rotation. It runs on every
//! controller.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use gpucloud_common::node::host_of;
use gpucloud_state::Topic;

use crate::leader::Core;
use crate::secrets::cloud_keys::CloudKeys;

/// This bounds how long a jump of the clock can leave the controller with an expired certificate.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Issues a first certificate at once, and starts a task that renews it.
pub fn keep_current(core: Arc<Core>) -> Result<()> {
    let mut settings = core.replica.subscribe(Topic::Settings);
    let mut renew_at_ms = renew_certificate(&core)?;
    tokio::spawn(async move {
        loop {
            let have_settings_changed = tokio::time::timeout(CHECK_INTERVAL, settings.changed()).await.is_ok();
            if have_settings_changed || core.now_ms() >= renew_at_ms {
                match renew_certificate(&core) {
                    Ok(next_ms) => renew_at_ms = next_ms,
                    Err(error) => tracing::error!("cannot renew the controller's certificate: {error:#}"),
                }
            }
        }
    });
    Ok(())
}

/// Returns when the next renewal is due, which is after a third of the certificate's lifetime.
fn renew_certificate(core: &Core) -> Result<i64> {
    let rotated_keys = load_rotated_keys(core)?;
    if let Some(keys) = &rotated_keys {
        core.peers.credentials.trust.set_ca_pin(keys.authority.pin());
    }
    let keys = rotated_keys.clone().unwrap_or_else(|| core.keys());

    let lifetime_ms = core.read(|state| state.settings().certificate_lifetime()).as_millis() as i64;
    let now_ms = core.now_ms();
    let host = host_of(core.peers.own_address());
    let chain =
        keys.authority.issue_controller_chain(core.node_key.public(), core.epoch, host, now_ms + lifetime_ms)?;
    core.peers.credentials.certificate.set(chain, &core.node_key)?;

    // The new keys are published only once the controller has a certificate that they have signed.
    if let Some(keys) = rotated_keys {
        tracing::info!("the cloud's keys have been rotated");
        core.cloud_keys.send_replace(keys);
    }
    Ok(now_ms + lifetime_ms / 3)
}

/// Returns the cloud's latest keys, or `None` if this controller is already using them.
fn load_rotated_keys(core: &Core) -> Result<Option<Arc<CloudKeys>>> {
    let current = core.keys();
    let member = core.read(|state| {
        let has_rotated = state.cloud.earlier_keys.len() > current.generation();
        if has_rotated { Some(current.member.clone().with_keys_of(&state.cloud)) } else { None }
    });
    let Some(member) = member else { return Ok(None) };
    Ok(Some(Arc::new(CloudKeys::new(member, &current.secrets)?)))
}
