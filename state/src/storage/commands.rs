//! The commands of this part of the state, and their lines in the audit trail.

use std::ops::ControlFlow;

use gpucloud_api::link::storage_order::Kind;
use gpucloud_common::units::format_mib;

use crate::audit::events::{about, happening};
use crate::store::Happening;
use crate::store::command::Action;
use crate::{Applied, CLOUD, State};

impl State {
    /// Applies a command of this part, and passes any other on.
    pub(crate) fn apply_to_storage(&mut self, action: Action) -> ControlFlow<Applied, Action> {
        ControlFlow::Break(match action {
            Action::CreateStore(store) => self.create_store(store),
            Action::GrowStore(grow) => self.grow_store(grow),
            Action::DeleteStore(delete) => self.delete_store(delete),
            Action::UseSnapshot(change) => self.use_snapshot(change),
            Action::AttachVolume(attach) => self.attach_volume(attach),
            Action::DetachVolume(id) => self.detach_volume(&id),
            Action::Move(wish) => self.move_to(wish),
            Action::CancelMove(id) => self.cancel_move(&id),
            Action::ReportStorage(report) => self.report_storage(report),
            Action::AddFilesystem(filesystem) => self.add_filesystem(filesystem),
            Action::RemoveFilesystem(id) => self.remove_filesystem(&id),
            Action::UpdateShare(update) => self.update_share(update),
            Action::UpdateFilesystem(update) => self.update_filesystem(update),
            other => return ControlFlow::Continue(other),
        })
    }

    /// The audit event of a command of this part. The cloud's routine has none.
    pub(crate) fn describe_in_storage(&self, action: &Action, _tenant_id: &str) -> Option<Happening> {
        let owned = |verb: &str, id: &str| self.possession(id).ok().map(|owned| Happening::to(&owned, verb));
        Some(match action {
            Action::CreateStore(store) if store.directory.as_ref().is_some_and(|directory| directory.granted) => {
                Happening::to(&store.owned(), "grant")
            }
            Action::CreateStore(store) => Happening::to(&store.owned(), "create"),
            Action::GrowStore(grow) => owned("grow", &grow.id)?.because(format!("to {}", format_mib(grow.size_mib))),
            Action::DeleteStore(delete) => owned("delete", &delete.id)?,
            Action::UseSnapshot(change) => {
                let verb = match change.kind() {
                    Kind::Snapshot => "snapshot",
                    Kind::Restore => "restore",
                    _ => "delete-snapshot",
                };
                owned(verb, &change.volume_id)?.because(&change.name)
            }
            Action::AttachVolume(attach) => owned("attach", &attach.volume_id)?
                .because(format!("to {}", self.compute.vms.require(&attach.vm_id).ok()?.name)),
            Action::DetachVolume(id) => owned("detach", id)?,
            Action::Move(wish) => owned("move", &wish.id)?.because(format!("to {}", self.host_name(&wish.host_id))),
            Action::CancelMove(id) => owned("cancel-move", id)?,
            Action::AddFilesystem(new) => happening("filesystem.add", CLOUD, &new.id, &new.name).because(&new.path),
            Action::UpdateShare(update) => owned("update", &update.share)?,
            Action::UpdateFilesystem(update) => {
                about(&self.storage.filesystems, "filesystem.update", CLOUD, &update.filesystem)
            }
            Action::RemoveFilesystem(id) => about(&self.storage.filesystems, "filesystem.remove", CLOUD, id),
            _ => return None,
        })
    }
}
