//! Network file systems. Each host reports the marker file that it finds at the path, and the first report is the one
//! that the others must match.

use gpucloud_api::link::{Filesystem, Sighting};
use gpucloud_api::v1::UpdateFilesystemRequest;
use gpucloud_common::Rejection;
use gpucloud_common::ids::FilesystemId;

use crate::store::{Host, Store};
use crate::table::object;
use crate::{Applied, CLOUD, Object, State, Topic};

const MAX_FILESYSTEMS: usize = 32;
/// In a filesystem, above the directories of the shares that users create.
pub const MANAGED_SHARES: &str = ".gpucloud-shares";

object!(Filesystem, FilesystemId, "filesystem", "filesystem list", |it| (&it.name, CLOUD));

impl Host {
    pub fn sighting(&self, filesystem: &Filesystem) -> Option<&Sighting> {
        self.inventory().filesystems.iter().find(|sighting| sighting.filesystem_id == filesystem.id)
    }

    pub fn has_mounted(&self, filesystem: &Filesystem) -> bool {
        let seen = self.sighting(filesystem).map_or("", |sighting| &sighting.fingerprint);
        !self.unreachable && !seen.is_empty() && seen == filesystem.fingerprint
    }
}

impl Store {
    /// Which go with it.
    pub fn has_files_on_a_filesystem(&self) -> bool {
        self.directory.as_ref().is_some_and(|directory| !directory.granted) && self.lost_host_id.is_empty()
    }
}

impl State {
    /// One that can work on it.
    pub fn host_with(&self, filesystem: &Filesystem) -> Result<&Host, Rejection> {
        self.fleet.hosts.all().find(|host| host.has_mounted(filesystem)).ok_or_else(|| {
            let name = &filesystem.name;
            Rejection::wrong_state(format!(
                "no host has the filesystem {name} in working order; see `gcloudctl filesystem list`"
            ))
        })
    }

    pub fn may_fill(&self, filesystem: &Filesystem, tenant_id: &str) -> bool {
        filesystem.is_for_all_tenants
            || filesystem.tenant_ids.iter().any(|id| id == tenant_id)
            || !self.runs_protocol(2)
    }

    /// The names of the tenants that it is opened to one by one.
    pub fn tenants_of(&self, filesystem: &Filesystem) -> Vec<String> {
        filesystem.tenant_ids.iter().filter_map(|id| Some(self.access.tenants.get(&id.into())?.name.clone())).collect()
    }

    pub(crate) fn update_filesystem(&mut self, update: UpdateFilesystemRequest) -> Applied {
        let old = self.storage.filesystems.require(&update.filesystem)?.clone();
        self.storage.filesystems.put(Filesystem {
            tenant_ids: update.tenants,
            is_for_all_tenants: update.all_tenants,
            ..old
        });
        Ok(update.filesystem)
    }

    pub(crate) fn add_filesystem(&mut self, mut new: Filesystem) -> Applied {
        if !self.runs_protocol(2) {
            new.tenant_ids.clear();
        }
        match self.storage.filesystems.all().find(|old| old.path == new.path) {
            Some(old) if old.name == new.name => {
                new = Filesystem { uid: new.uid, gid: new.gid, fingerprint: String::new(), ..old.clone() };
            }
            Some(old) => return Err(Rejection::already_exists(format!("the filesystem {} has that path", old.name))),
            None if self.storage.filesystems.all().count() >= MAX_FILESYSTEMS => {
                return Err(Rejection::exhausted(format!("a cloud has at most {MAX_FILESYSTEMS} filesystems")));
            }
            None => self.storage.filesystems.check_name(&new)?,
        }
        let id = new.id.clone();
        self.put_filesystem(new);
        self.learn_fingerprints();
        Ok(id)
    }

    pub(crate) fn remove_filesystem(&mut self, id: &str) -> Applied {
        self.storage.filesystems.require(id)?;
        if let Some(share) = self.storage.stores.all().find(|store| store.filesystem_id == id) {
            let (share, tenant) = (share.title(), &self.access.tenants.require(&share.tenant_id)?.name);
            return Err(Rejection::wrong_state(format!("{share} of the tenant {tenant} is on it; delete that first")));
        }
        self.storage.filesystems.remove(&id.into());
        self.changes.push(Topic::Surroundings);
        Ok(id.to_owned())
    }

    fn put_filesystem(&mut self, filesystem: Filesystem) {
        self.storage.filesystems.put(filesystem);
        self.changes.push(Topic::Surroundings);
        self.fleet.touched_hosts.get_mut().unwrap().extend(self.fleet.hosts.all().map(Object::id));
    }

    pub(crate) fn learn_fingerprints(&mut self) {
        for filesystem in
            self.storage.filesystems.all().filter(|it| it.fingerprint.is_empty()).cloned().collect::<Vec<_>>()
        {
            let sightings =
                self.fleet.hosts.all().filter(|host| !host.unreachable).filter_map(|host| host.sighting(&filesystem));
            let first = sightings.map(|sighting| sighting.fingerprint.clone()).find(|seen| !seen.is_empty());
            if let Some(fingerprint) = first {
                self.put_filesystem(Filesystem { fingerprint, ..filesystem });
            }
        }
    }

    /// A grant of a whole filesystem would hold the shares that other tenants create on it.
    pub(crate) fn check_place_on_filesystem(&self, new: &Store) -> Result<(), Rejection> {
        if new.filesystem_id.is_empty() {
            return Ok(());
        }
        let name = &self.storage.filesystems.require(&new.filesystem_id)?.name;
        let is_whole = |store: &Store| store.directory.as_ref().is_some_and(|directory| directory.path.is_empty());
        let mut others = self.storage.stores.all().filter(|other| other.filesystem_id == new.filesystem_id);
        let clashes = |a: &Store, b: &Store| is_whole(a) && b.has_files_on_a_filesystem();
        match others.any(|other| clashes(new, other) || clashes(other, new)) {
            true => Err(Rejection::wrong_state(format!(
                "the filesystem {name} cannot both be granted whole and hold created shares; grant a directory within it"
            ))),
            false => Ok(()),
        }
    }
}
