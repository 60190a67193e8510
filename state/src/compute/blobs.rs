//! Tracks which blobs the cloud needs, and which host may fetch them.
//!
//! A blob is a part of an image or the working directory of a job, and is named by its digest.

use gpucloud_api::link::Image;

use crate::{CLOUD, Compute, Host, State, Topic};

fn has_part(image: &Image, digest: &str) -> bool {
    image.parts().any(|part| part.digest == digest)
}

impl Compute {
    pub fn needs_blob(&self, digest: &str) -> bool {
        self.jobs.needs_workdir(digest) || self.images.values().any(|image| has_part(image, digest))
    }

    /// A host may fetch the public images, and what its own VMs need.
    pub fn may_fetch_blob(&self, host: &Host, digest: &str) -> bool {
        let placed_vms = || self.vms.on_host(&host.id).filter(|vm| vm.has_claim());
        let mut images = self.images_of(CLOUD).chain(placed_vms().filter_map(|vm| self.image_needed_by(vm)));
        let jobs = placed_vms().filter_map(|vm| self.jobs.get(vm.job_id()?));
        let mut workdirs = jobs.filter_map(|job| self.definition_of(job).order.workdir.as_ref());
        images.any(|image| has_part(image, digest)) || workdirs.any(|workdir| workdir.digest == digest)
    }
}

impl State {
    /// Tells the hosts that have the blob to delete it, unless something still needs it.
    pub(crate) fn discard_blob(&mut self, digest: &String) {
        if self.compute.needs_blob(digest) {
            return;
        }
        let is_on_a_host = self.notify_blob_holders(digest);
        if is_on_a_host && !self.cloud.discarded_blobs.contains(digest) {
            self.cloud.discarded_blobs.push(digest.clone());
        }
    }

    /// Renews the orders of the hosts that have the blob. Returns whether there is such a host.
    pub(crate) fn notify_blob_holders(&mut self, digest: &String) -> bool {
        let changes_before = self.changes.len();
        let holders = self.fleet.hosts.all().filter(|host| host.inventory.blobs.contains(digest));
        self.changes.extend(holders.map(|host| Topic::Orders(host.id.clone())));
        self.changes.len() > changes_before
    }
}
