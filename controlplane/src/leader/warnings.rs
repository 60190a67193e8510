//! What a user must hear without asking for it. It is part of the status, and a header of replies to the command line.

use gpucloud_api::timestamp;
use gpucloud_api::v1::Deletion;
use gpucloud_state::State;

use super::caller::Caller;

const RESTORED: &str = "the cloud has been restored; once its users and its books are right again, run `gcloudctl \
                        confirm-restore`. Until then no VM stops for lack of funds, and no running VM gets a new SSH key";
pub const ROTATION_WAITS: &str = "the cloud's keys are yet to be rotated; that waits until no controller is leaving, and \
                                  until the operator's hosts that are up run this release";

/// What a timer is going to delete: the caller's own data, or for an admin all of the tenant's.
pub fn deletions(state: &State, caller: &Caller) -> Vec<Deletion> {
    let due = state.due_deletions(caller.tenant.as_str()).into_iter();
    due.filter(|deletion| caller.is_admin() || deletion.owned.owner_id == caller.user.as_str())
        .map(|deletion| Deletion {
            kind: deletion.owned.kind.to_owned(),
            id: deletion.owned.id.to_owned(),
            name: deletion.owned.name.to_owned(),
            delete_time: Some(timestamp(deletion.time_ms)),
            reason: deletion.cause.to_owned(),
        })
        .collect()
}

pub fn warnings(state: &State, caller: &Caller) -> Vec<String> {
    let mut warnings = Vec::new();
    if state.is_restore_unconfirmed() && caller.is_operator() {
        warnings.push(RESTORED.to_owned());
    }
    if state.cloud.due_rotation.is_some() && caller.is_operator() {
        warnings.push(ROTATION_WAITS.to_owned());
    }
    if let [first, rest @ ..] = &deletions(state, caller)[..] {
        let others = if rest.is_empty() { String::new() } else { format!(", and so will {} more", rest.len()) };
        let Deletion { kind, name, reason, .. } = first;
        warnings.push(format!(
            "the {kind} {name} will be deleted with its files because {reason}{others}; `gcloudctl status` says when"
        ));
    }
    warnings
}
