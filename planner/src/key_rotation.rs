//! Decides when a requested rotation of the cloud's keys can go ahead, and which tokens it revokes.
//!
//! The planner never sees a key. The reconciler makes the new keys, and answers the questions that need the old ones.

use gpucloud_common::ids::HostId;
use gpucloud_state::State;
use gpucloud_state::proto::KeyRotation;

/// Returns the requested rotation, once it can do no harm.
///
/// `leader_key_generation` is the number of rotations that the leader's own keys have followed. `may_be_outdated` tells
/// whether a host may be running a release that cannot follow a rotation.
pub fn ready_rotation(
    state: &State,
    leader_key_generation: usize,
    may_be_outdated: impl Fn(&HostId) -> bool,
) -> Option<&KeyRotation> {
    // The new keys are sealed with the current ones, so the leader must have caught up with the last rotation.
    if !state.is_ready_to_rotate() || leader_key_generation != state.cloud.earlier_keys.len() {
        return None;
    }
    // An outdated host could not connect again after the rotation. Providers' hosts are not waited for, because a
    // provider must not be able to hold up a rotation.
    if state.fleet.hosts.all().any(|host| !host.belongs_to_provider() && may_be_outdated(&host.id)) {
        return None;
    }
    state.cloud.due_rotation.as_ref()
}

/// Returns the ids of the API tokens and join tokens that somebody with the old keys, or with the disk of a removed
/// controller, could have.
///
/// `is_derivable` takes a token's id and the hash of its secret, and tells whether the old keys give that secret away.
pub fn tokens_to_revoke(
    state: &State,
    rotation: &KeyRotation,
    is_derivable: impl Fn(&str, &[u8]) -> bool,
) -> Vec<String> {
    let revokes_derivable = !rotation.keeps_old_tokens;
    let mut token_ids = Vec::new();
    for token in state.access.tokens.all() {
        let is_on_removed_controller =
            token.controller_number.is_some_and(|number| rotation.removed_controller_numbers.contains(&number));
        if is_on_removed_controller || (revokes_derivable && is_derivable(&token.id, &token.secret_sha256)) {
            token_ids.push(token.id.to_string());
        }
    }
    for token in state.fleet.join_tokens.all() {
        if revokes_derivable && is_derivable(&token.id, &token.secret_sha256) {
            token_ids.push(token.id.to_string());
        }
    }
    token_ids.retain(|id| !rotation.spared_token_ids.contains(id));
    token_ids
}
