//! Makes the cloud's new keys, once a rotation has been asked for and can do no harm.

use std::time::Duration;

use anyhow::Result;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{KeyRotation, RotateKeys};
use gpucloud_state::{Object, State, Topic};

use crate::leader::Leader;
use crate::secrets::key_ring::SecretsKey;
use crate::secrets::keys::{Keys, is_derivable};

const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub async fn run(leader: &Leader) {
    let mut changes = leader.replica.subscribe(Topic::Controllers);
    loop {
        if leader.read(|state| state.cloud.due_rotation.is_none()) {
            changes.changed().await;
            continue;
        }
        match leader.read(|state| plan(leader, state)) {
            // If it fails, it comes round again.
            Ok(Some(rotate)) => drop(leader.commit(None, Action::RotateKeys(rotate)).await),
            Ok(None) => {}
            Err(error) => tracing::error!("cannot rotate the cloud's keys: {error:#}"),
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

/// A host of an older release could not link again after a rotation. A provider must not be able to hold one up.
pub fn waits_for_hosts(leader: &Leader, state: &State) -> bool {
    state.fleet.hosts.all().any(|host| !host.is_providers() && leader.links.may_be_outdated(&host.id()))
}

fn tokens_to_revoke(keys: &Keys, state: &State, rotation: &KeyRotation) -> Vec<String> {
    let is_old = |id: &str, secret_sha256: &[u8]| !rotation.keeps_old_tokens && is_derivable(keys, id, secret_sha256);
    let api_tokens = state.access.tokens.all().filter(|token| {
        rotation.removed_controller_numbers.contains(&token.controller_number)
            || is_old(&token.id, &token.secret_sha256)
    });
    let join_tokens = state.fleet.join_tokens.all().filter(|token| is_old(&token.id, &token.secret_sha256));
    let ids = api_tokens.map(|token| &token.id).chain(join_tokens.map(|token| &token.id));
    ids.filter(|id| !rotation.spared_token_ids.contains(id)).cloned().collect()
}

fn plan(leader: &Leader, state: &State) -> Result<Option<RotateKeys>> {
    let keys = leader.keys();
    let is_ready = state.is_ready_to_rotate() && keys.generation() == state.cloud.earlier_keys.len();
    let Some(rotation) = state.cloud.due_rotation.as_ref().filter(|_| is_ready && !waits_for_hosts(leader, state))
    else {
        return Ok(None);
    };
    let (ca_certificate, ca_key) = leader.ambient.new_ca(keys.generation() + 1)?;
    let secrets_key = SecretsKey::generate();
    Ok(Some(RotateKeys {
        rotation: Some(rotation.clone()),
        ca_certificate,
        sealed_ca_key: secrets_key.seal(&ca_key)?,
        sealed_secrets_key: keys.secrets.seal(secrets_key.bytes())?,
        token_ids: tokens_to_revoke(&keys, state, rotation),
    }))
}
