//! The first command of a new cloud.

use gpucloud_common::Rejection;

use crate::store::Found;
use crate::{Applied, State};

impl State {
    pub fn is_founded(&self) -> bool {
        !self.cloud.id.is_empty()
    }

    pub(crate) fn found(&mut self, found: Found) -> Applied {
        if self.is_founded() {
            return Err(Rejection::already_exists("this cloud has been founded already"));
        }
        self.cloud = found.cloud.unwrap_or_default();
        self.access.tenants.put(found.tenant.unwrap_or_default());
        self.access.users.put(found.user.unwrap_or_default());

        self.rebuild_catalogue();
        Ok(self.cloud.id.clone())
    }
}
