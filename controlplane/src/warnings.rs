//! What a user must hear without asking for it. It is part of the status, and a header of replies to the command line.

use gpucloud_api::timestamp;
use gpucloud_api::v1::Deletion;

use crate::identity::caller::Caller;
use crate::state::State;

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
    if let [first, rest @ ..] = &deletions(state, caller)[..] {
        let others = if rest.is_empty() { String::new() } else { format!(", and so will {} more", rest.len()) };
        let Deletion { kind, name, reason, .. } = first;
        warnings.push(format!(
            "the {kind} {name} will be deleted with its files because {reason}{others}; `gcloudctl status` says when"
        ));
    }
    warnings
}
