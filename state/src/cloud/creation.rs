//! The first command of a new cloud, which also creates its first tenant and its first operator.

use gpucloud_common::Rejection;

use crate::proto::CreateCloud;
use crate::{Applied, State};

impl State {
    pub fn is_created(&self) -> bool {
        !self.cloud.id.is_empty()
    }

    pub(crate) fn create_cloud(&mut self, create: CreateCloud) -> Applied {
        if self.is_created() {
            return Err(Rejection::already_exists("this cloud has been created already"));
        }
        self.cloud = create.cloud.unwrap_or_default();
        self.access.tenants.put(create.tenant.unwrap_or_default().into());
        self.access.users.put(create.user.unwrap_or_default().into());
        self.rebuild_catalogue();
        Ok(self.cloud.id.clone())
    }
}
