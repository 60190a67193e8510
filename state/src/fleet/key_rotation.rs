//! Replaces the cloud's CA and its secrets key. The request is recorded first, and the leader then makes the new keys.

use gpucloud_api::link::EarlierKeys;
use gpucloud_common::Rejection;
use gpucloud_common::hash::sha256;

use crate::proto::{Cloud, KeyRotation, Member, RequestRotation, RotateKeys};
use crate::{Applied, State, Topic};

impl State {
    /// Returns the id of the controller that the request removes, if any.
    pub(crate) fn request_rotation(&mut self, request: RequestRotation) -> Applied {
        let RequestRotation { controller_id, spared_token_id, keeps_old_tokens } = request;
        let mut due = self.cloud.due_rotation.clone().unwrap_or(KeyRotation { keeps_old_tokens, ..Default::default() });
        if !controller_id.is_empty() {
            due.removed_controller_numbers.push(self.fleet.controllers.require(&controller_id)?.number);
            self.remove_controller(&controller_id)?;
        }
        due.keeps_old_tokens &= keeps_old_tokens;
        due.spared_token_ids.push(spared_token_id);
        self.cloud.due_rotation = Some(due);
        self.changes.push(Topic::Controllers);
        Ok(controller_id)
    }

    /// A rotation waits for leaving controllers, because they still get the log and would learn the new keys from it.
    pub fn is_ready_to_rotate(&self) -> bool {
        self.cloud.due_rotation.is_some() && self.fleet.controllers.all().all(|controller| !controller.leaving)
    }

    pub(crate) fn rotate_keys(&mut self, rotate: RotateKeys) -> Applied {
        if rotate.rotation != self.cloud.due_rotation || !self.is_ready_to_rotate() {
            return Err(Rejection::stale("another rotation is due now"));
        }
        self.cloud.due_rotation = None;
        let earlier = EarlierKeys {
            ca_certificate: std::mem::replace(&mut self.cloud.ca_certificate, rotate.ca_certificate),
            sealed_ca_key: std::mem::replace(&mut self.cloud.sealed_ca_key, rotate.sealed_ca_key),
            sealed_next_secrets_key: rotate.sealed_secrets_key,
        };
        self.cloud.earlier_keys.push(earlier);
        for id in &rotate.token_ids {
            self.revoke_token(id).or_else(|_| self.fleet.delete_join_token(id)).ok();
        }
        self.changes.extend([Topic::Controllers, Topic::Settings]);
        Ok(String::new())
    }
}

impl Member {
    /// Returns the pin of the cloud's first CA, by which machines and tokens tell one cloud from another.
    pub fn cloud_pin(&self) -> Vec<u8> {
        sha256(self.earlier_keys.first().map_or(&self.ca_certificate, |first| &first.ca_certificate))
    }

    pub fn with_keys_of(self, cloud: &Cloud) -> Self {
        let Cloud { ca_certificate, sealed_ca_key, earlier_keys, .. } = cloud.clone();
        Self { ca_certificate, sealed_ca_key, earlier_keys, ..self }
    }
}
