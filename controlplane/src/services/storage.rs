//! What the handlers of volumes, shares and moves have in common.

use gpucloud_api::link::storage_order::Kind;
use gpucloud_common::spec::STORE_MIB;
use gpucloud_common::units::format_mib;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{DeleteStore, GrowStore, Move, Store, Task};
use gpucloud_state::{State, StoreKind};
use prost::Message;
use tonic::Status;

use super::call::Call;

pub fn checked_size(mib: u32) -> Result<u32, Status> {
    let [least, most] = [STORE_MIB.start(), STORE_MIB.end()].map(|mib| format_mib(*mib));
    let refusal =
        || Status::invalid_argument(format!("--size must be from {least} to {most}, not {}", format_mib(mib)));
    Some(mib).filter(|mib| STORE_MIB.contains(mib)).ok_or_else(refusal)
}

/// The kind of its task, and that in words.
pub fn work_on(state: &State, store: &Store) -> (Option<Kind>, String) {
    let task = state.storage.tasks.get(&store.host_id, &store.id);
    (task.map(Task::kind), task.map(|task| state.doing(task)).unwrap_or_default())
}

impl<T: Message> Call<T> {
    pub(super) fn own_store<'a>(&self, state: &'a State, kind: StoreKind, name: &str) -> Result<&'a Store, Status> {
        let store = state.storage.stores.find(kind, self.tenant(), name)?;
        self.caller.check_owns(state, &store.owned()).map(|()| store)
    }

    pub(super) fn new_store(&self, id: String, name: &str) -> Result<Store, Status> {
        let (tenant_id, owner_id) = (self.tenant().to_owned(), self.user().to_owned());
        let store = Store { id, name: name.to_owned(), tenant_id, owner_id, ..Store::default() };
        gpucloud_common::ids::check_name(store.kind().noun(), name)?;
        match name {
            "none" => Err(Status::invalid_argument("\"none\" takes all shares off a VM; choose another name")),
            _ => Ok(store),
        }
    }

    /// One with a disk of its own. Without a host it is made when it is first used, but some host must have room now.
    pub(super) fn create_with_disk(&self, state: &State, store: Store, mib: u32, host: &str) -> Result<Action, Status> {
        let host_id = match host.trim() {
            "" => String::new(),
            name => self.host_for_data(state, name)?.id.clone(),
        };
        let most = state
            .fleet
            .hosts
            .all()
            .filter(|host| self.sees(state, host))
            .map(|host| state.free_disk_mib(host).unwrap_or(u32::MAX))
            .max()
            .unwrap_or(0);
        if checked_size(mib)? > most {
            return Err(Status::resource_exhausted(format!("no host has more than {} of disk free", format_mib(most))));
        }
        Ok(Action::CreateStore(Store { size_mib: mib, host_id, ..store }))
    }

    pub(super) async fn grow_store(&self, kind: StoreKind, name: &str, mib: u32) -> Result<String, Status> {
        let grow = |id: &String| Ok(Action::GrowStore(GrowStore { id: id.clone(), size_mib: checked_size(mib)? }));
        self.commit(|state| grow(&self.own_store(state, kind, name)?.id)).await
    }

    pub(super) async fn delete_store(&self, kind: StoreKind, name: &str) -> Result<String, Status> {
        let id = self.commit(|state| {
            let store = self.own_store(state, kind, name)?;
            let host_id = match store.has_files_on_a_filesystem() {
                true => state.host_with(state.storage.filesystems.require(&store.filesystem_id)?)?.id.clone(),
                false => String::new(),
            };
            Ok(Action::DeleteStore(DeleteStore { id: store.id.clone(), host_id }))
        });
        id.await
    }

    /// Of a VM or a store.
    pub(super) fn plan_move(&self, state: &State, id: &str, host: &str, cancel: bool) -> Result<Action, Status> {
        let to = match host.trim() {
            "" if cancel => return Ok(Action::CancelMove(id.to_owned())),
            _ if cancel => return Err(Status::invalid_argument("give a host or cancel, not both")),
            "" => state.shelter_for(id)?,
            name => self.seen_host(state, name)?,
        };
        Ok(Action::Move(Move { id: id.to_owned(), host_id: to.id.clone(), may_leave_pool: self.caller.is_operator() }))
    }
}
