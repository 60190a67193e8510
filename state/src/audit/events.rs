//! The audit trail: where its events are filed.
//!
//! An event is filed twice in the replica's history, under its tenant and under the whole cloud.

use gpucloud_api::timestamp;
use gpucloud_api::v1::Event;
use prost::Message;
use prost::bytes::Bytes;

use crate::access::ownership::Owned;
use crate::store::{Happening, HistoryRow, Host, RequestKey};
use crate::{CLOUD, Object, State, Table};

/// What the keys of a tenant's events begin with. They go on with the epoch, the revision and a count.
pub fn events_prefix(tenant_id: &str) -> Vec<u8> {
    [b"e", tenant_id.as_bytes(), b"/"].concat()
}

pub(crate) fn happening(action: &str, tenant_id: &str, id: &str, name: &str) -> Happening {
    let event = Event { action: action.into(), object: name.into(), object_id: id.into(), ..Event::default() };
    Happening { tenant_id: tenant_id.to_owned(), event: Some(event) }
}

impl Happening {
    pub fn to(owned: &Owned, verb: &str) -> Self {
        happening(&format!("{}.{verb}", owned.kind), owned.tenant_id, owned.id, owned.name)
    }

    pub fn of_the_cloud(action: &str) -> Self {
        happening(action, CLOUD, "", "")
    }

    pub fn because(mut self, detail: impl Into<String>) -> Self {
        self.event.get_or_insert_default().detail = detail.into();
        self
    }
}

pub(crate) fn about<T: Object>(table: &Table<T>, action: &str, tenant_id: &str, id: &str) -> Happening {
    happening(action, tenant_id, id, table.require(id).map_or("", Object::name))
}

impl State {
    /// Adds what only the state before the command is sure to know.
    pub(crate) fn signed(&self, mut happening: Happening, by: Option<&RequestKey>) -> Happening {
        let event = happening.event.get_or_insert_default();
        event.tenant = self.tenant_name(&happening.tenant_id);
        if let Some(request) = by {
            event.user = self.access.users.get(&(&request.user_id).into()).map_or("", Object::name).to_owned();
            event.token_id = request.token_id.clone();
        }
        happening
    }

    /// For what the cloud does by itself in the course of a command.
    pub(crate) fn observe(&mut self, happening: Happening) {
        self.audit.happenings.push(self.signed(happening, None));
    }

    /// It is filed under its provider.
    pub(crate) fn observe_of_host(&mut self, action: &str, host: &Host, detail: String) {
        let provider = self.pool(&host.pool).map_or(CLOUD, |pool| &pool.tenant_id);
        self.observe(happening(action, provider, &host.id, host.name()).because(detail));
    }

    pub(crate) fn observe_of_tenant(&mut self, action: &str, id: &str, detail: String) {
        self.observe(about(&self.access.tenants, action, id, id).because(detail));
    }

    /// How the keys of the present command's events go on after their prefix.
    pub(crate) fn audit_position(&self) -> Vec<u8> {
        [self.cloud.epoch, self.cloud.revision].map(u64::to_be_bytes).concat()
    }

    pub(crate) fn file_happenings(&mut self) {
        for (count, Happening { tenant_id, event }) in (0u32..).zip(std::mem::take(&mut self.audit.happenings)) {
            let mut event = Event { time: Some(timestamp(self.now_ms)), ..event.unwrap_or_default() };
            if event.tenant.is_empty() && event.object_id == tenant_id {
                event.tenant = event.object.clone();
            }
            let value = Bytes::from(event.encode_to_vec());
            let position = self.audit_position();
            let key = |scope: &str| [&events_prefix(scope)[..], &position, &count.to_be_bytes()].concat();
            let scopes = [CLOUD].into_iter().chain(Some(tenant_id.as_str()).filter(|id| *id != CLOUD));
            self.audit.journal.extend(scopes.map(|scope| HistoryRow { key: key(scope), value: value.clone() }));
        }
    }
}
