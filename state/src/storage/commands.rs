//! Routes the commands for volumes, shares, moves and filesystems, and describes them for the audit trail.

use std::ops::ControlFlow;

use gpucloud_api::link::storage_order::Kind as TaskKind;
use gpucloud_common::units::format_mib;

use crate::proto::AuditEvent;
use crate::proto::command::Action;
use crate::{Applied, CLOUD, State, Store};

impl State {
    /// Applies a command of this part, and returns any other command unchanged.
    pub(crate) fn apply_to_storage(&mut self, action: Action) -> ControlFlow<Applied, Action> {
        ControlFlow::Break(match action {
            Action::CreateStore(store) => self.create_store(store.into()),
            Action::GrowStore(grow) => self.grow_store(grow),
            Action::DeleteStore(delete) => self.delete_store(delete),
            Action::UseSnapshot(change) => self.use_snapshot(change),
            Action::AttachVolume(attach) => self.attach_volume(attach),
            Action::DetachVolume(id) => self.detach_volume(&id),
            Action::Move(command) => self.start_move(command),
            Action::CancelMove(id) => self.cancel_move(&id),
            Action::ReportStorage(report) => self.report_storage(report),
            Action::AddFilesystem(filesystem) => self.add_filesystem(filesystem),
            Action::RemoveFilesystem(id) => self.remove_filesystem(&id),
            Action::UpdateShare(update) => self.update_share(update),
            Action::UpdateFilesystem(update) => self.update_filesystem(update),
            other => return ControlFlow::Continue(other),
        })
    }

    /// Returns the audit event for a command of this part. Routine commands have none.
    pub(crate) fn describe_in_storage(&self, action: &Action, _tenant_id: &str) -> Option<AuditEvent> {
        Some(match action {
            Action::CreateStore(store) => {
                let is_grant = store.directory.as_ref().is_some_and(|directory| directory.granted);
                AuditEvent::on(&Store::from(store.clone()).owned(), if is_grant { "grant" } else { "create" })
            }
            Action::GrowStore(grow) => {
                self.resource_event("grow", &grow.id)?.with_detail(format!("to {}", format_mib(grow.size_mib)))
            }
            Action::DeleteStore(delete) => self.resource_event("delete", &delete.id)?,
            Action::UseSnapshot(change) => {
                let verb = match change.kind() {
                    TaskKind::Snapshot => "snapshot",
                    TaskKind::Restore => "restore",
                    _ => "delete-snapshot",
                };
                self.resource_event(verb, &change.volume_id)?.with_detail(&change.name)
            }
            Action::AttachVolume(attach) => self
                .resource_event("attach", &attach.volume_id)?
                .with_detail(format!("to {}", self.compute.vms.require(&attach.vm_id).ok()?.name)),
            Action::DetachVolume(id) => self.resource_event("detach", id)?,
            Action::Move(command) => self
                .resource_event("move", &command.id)?
                .with_detail(format!("to {}", self.fleet.hosts.name_of(&command.host_id))),
            Action::CancelMove(id) => self.resource_event("cancel-move", id)?,
            Action::AddFilesystem(new) => {
                AuditEvent::new("filesystem.add", CLOUD, &new.id, &new.name).with_detail(&new.path)
            }
            Action::UpdateShare(update) => self.resource_event("update", &update.share)?,
            Action::UpdateFilesystem(update) => {
                self.storage.filesystems.event("filesystem.update", CLOUD, &update.filesystem)
            }
            Action::RemoveFilesystem(id) => self.storage.filesystems.event("filesystem.remove", CLOUD, id),
            _ => return None,
        })
    }
}
