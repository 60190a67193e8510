//! Which blobs, the parts of images and the working directories of jobs, the cloud needs, and which host may have them.

use gpucloud_api::link::Image;

use crate::store::Host;
use crate::store::vm::Claim;
use crate::{CLOUD, Object, State, Topic};

fn has_part(image: &Image, digest: &str) -> bool {
    image.parts().any(|part| part.digest == digest)
}

impl State {
    pub fn needs_blob(&self, digest: &str) -> bool {
        let workdir = self.compute.workdirs.range((digest.to_owned(), "".into())..).next();
        workdir.is_some_and(|(found, _)| found == digest)
            || self.compute.images.values().any(|image| has_part(image, digest))
    }

    /// What is public, and what its own VMs need.
    pub fn may_fetch(&self, host: &Host, digest: &str) -> bool {
        let placed = || self.compute.vms.on_host(&host.id).filter(|vm| vm.claim() != Claim::None);
        let mut images = self.images_of(CLOUD).chain(placed().filter_map(|vm| self.image_needed_by(vm)));
        images.any(|image| has_part(image, digest))
            || placed().any(|vm| self.compute.workdirs.contains(&(digest.to_owned(), (&vm.job_id).into())))
    }

    /// Unless something else needs it.
    pub(crate) fn discard_blob(&mut self, digest: &String) {
        if !self.needs_blob(digest) && self.tell_holders(digest) && !self.cloud.discarded_blobs.contains(digest) {
            self.cloud.discarded_blobs.push(digest.clone());
        }
    }

    /// That it is needed now, or no longer. Returns whether there are any.
    pub(crate) fn tell_holders(&mut self, digest: &String) -> bool {
        let (holders, before) =
            (self.fleet.hosts.all().filter(|it| it.inventory().blobs.contains(digest)), self.changes.len());
        self.changes.extend(holders.map(|host| Topic::Orders(host.id())));
        self.changes.len() > before
    }
}
