//! Makes and commits the cloud's new keys, once a rotation has been requested and the planner lets it go ahead.

use std::time::Duration;

use anyhow::Result;
use gpucloud_planner::key_rotation::{ready_rotation, tokens_to_revoke};
use gpucloud_state::proto::RotateKeys;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{State, Topic};

use crate::leader::Leader;
use crate::secrets::key_ring::SecretsKey;

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub async fn run(leader: &Leader) {
    let mut changes = leader.replica.subscribe(Topic::Controllers);
    loop {
        if leader.read(|state| state.cloud.due_rotation.is_none()) {
            changes.changed().await;
            continue;
        }
        match leader.read(|state| make_new_keys(leader, state)) {
            Ok(Some(action)) => {
                // If the commit fails, the rotation stays due and is tried again.
                leader.commit(None, action).await.ok();
            }
            Ok(None) => {}
            Err(error) => tracing::error!("cannot rotate the cloud's keys: {error:#}"),
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// Returns the command that installs the new keys, or `None` if the rotation must wait.
fn make_new_keys(leader: &Leader, state: &State) -> Result<Option<Action>> {
    let keys = leader.keys();
    let Some(rotation) = ready_rotation(state, keys.generation(), |host_id| leader.links.may_be_outdated(host_id))
    else {
        return Ok(None);
    };
    let (ca_certificate, ca_key) = leader.environment.new_ca(keys.generation() + 1)?;
    let secrets_key = SecretsKey::generate();
    Ok(Some(Action::RotateKeys(RotateKeys {
        rotation: Some(rotation.clone()),
        ca_certificate,
        sealed_ca_key: secrets_key.seal(&ca_key)?,
        sealed_secrets_key: keys.secrets.seal(secrets_key.as_bytes())?,
        token_ids: tokens_to_revoke(state, rotation, |id, secret_sha256| keys.can_derive_secret(id, secret_sha256)),
    })))
}
