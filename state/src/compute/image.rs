//! Which bytes each image name means in this cloud. Hosts hold the bytes, and fetch them from each other.

use gpucloud_api::link::{Image, Inventory};
use gpucloud_api::v1::Manifest;
use gpucloud_common::Rejection;

use crate::store::{Host, Vm};
use crate::{Applied, CLOUD, Owned, State, Topic};

const MAX_PER_TENANT: usize = 32;

/// `tenant_id` is empty for a public one.
pub fn image_key(tenant_id: &str, name: &str) -> String {
    if tenant_id == CLOUD { name.to_owned() } else { format!("{tenant_id}/{name}") }
}

pub fn image_name(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or_default()
}

fn holds(inventory: &Inventory, image: &Image) -> bool {
    image.parts().all(|part| inventory.blobs.contains(&part.digest))
}

impl<'a> From<&'a Image> for Owned<'a> {
    fn from(Image { id, name, tenant_id, owner_id, .. }: &'a Image) -> Self {
        Owned { kind: "image", id, name, tenant_id, owner_id, former_owner: "a removed user" }
    }
}

impl Vm {
    /// Empty while the choice is open.
    pub fn image_key(&self) -> &str {
        self.image.as_ref().map_or(&self.spec().image, |choice| &choice.key)
    }

    /// Whether each placement chooses its image anew.
    pub fn takes_any_image(&self) -> bool {
        self.spec().image.is_empty() && self.image_digest.is_empty()
    }

    /// Of the image that it must have.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.image.as_ref().filter(|_| !self.takes_any_image())?.manifest.as_ref()
    }
}

impl Host {
    /// What a provider's host has built serves its own VMs, while the cloud has no such image.
    pub(crate) fn own_image_for(&self, vm: &Vm) -> Option<&Image> {
        let built = self.inventory().built_images.iter().find(|image| image.name == vm.image_key());
        built.filter(|_| self.is_providers() && vm.image_digest.is_empty())
    }
}

impl State {
    pub fn images_of<'a>(&'a self, tenant_id: &'a str) -> impl Iterator<Item = &'a Image> {
        self.compute.images.values().filter(move |image| image.tenant_id == tenant_id)
    }

    /// While its disk is yet to be made.
    pub fn image_needed_by(&self, vm: &Vm) -> Option<&Image> {
        self.compute.images.get(vm.image_key()).filter(|_| vm.image_digest.is_empty())
    }

    pub fn copies_of(&self, image: &Image) -> usize {
        self.fleet
            .hosts
            .all()
            .filter(|it| holds(it.inventory(), image) && !self.is_foreign(it, &image.tenant_id))
            .count()
    }

    pub fn check_may_add_image(&self, tenant_id: &str) -> Result<(), Rejection> {
        match tenant_id != CLOUD && self.images_of(tenant_id).count() >= MAX_PER_TENANT {
            true => Err(Rejection::exhausted(format!("a tenant can have at most {MAX_PER_TENANT} images"))),
            false => Ok(()),
        }
    }

    /// A public one replaces that of its name.
    pub(crate) fn create_image(&mut self, image: Image) -> Applied {
        let (key, id) = (image_key(&image.tenant_id, &image.name), image.id.clone());
        if image.tenant_id != CLOUD {
            self.check_may_own(&(&image).into())?;
            self.check_may_add_image(&image.tenant_id)?;
            if self.compute.images.contains_key(&key) || self.compute.images.contains_key(&image.name) {
                let name = &image.name;
                let message = format!("the image {name} already exists; choose another name, or delete it first");
                return Err(Rejection::already_exists(message));
            }
        }
        let replaced = self.compute.images.insert(key, Image { create_time_ms: self.now_ms, ..image });
        self.discard_images(replaced);
        Ok(id)
    }

    pub(crate) fn delete_image(&mut self, key: &str) -> Applied {
        let image = self.compute.images.get(key).ok_or_else(|| Rejection::not_found("the image has been deleted"))?;
        let (name, id) = (&image.name, image.id.clone());
        let has_built = |inventory: &Inventory| inventory.built_images.iter().any(|built| built.name == *name);
        if let Some(host) = self.operators_inventories().find(|inventory| image.id.is_empty() && has_built(inventory)) {
            let host = &host.name;
            let message = format!("the host {host} has built it; run `gpucloudd image delete {name}` there first");
            return Err(Rejection::wrong_state(message));
        }
        if let Some(vm) = self.compute.vms.all().find(|vm| vm.image_key() == key && vm.image_digest.is_empty()) {
            let message = format!("the VM {} has yet to make its disk from it; start or delete that first", vm.name);
            return Err(Rejection::wrong_state(message));
        }
        let deleted = self.compute.images.remove(key);
        let built =
            self.operators_inventories().flat_map(|it| &it.built_images).find(|built| built.name == key).cloned();
        self.compute.images.extend(built.map(|built| (key.to_owned(), built)));
        self.discard_images(deleted);
        Ok(id)
    }

    fn discard_images(&mut self, images: impl IntoIterator<Item = Image>) {
        images.into_iter().for_each(|image| image.parts().for_each(|part| self.discard_blob(&part.digest)));
        self.changes.push(Topic::Surroundings);
    }

    /// After a host's inventory became `new`. An image that an operator builds on one of its own hosts
    /// replaces the one of its name. Any other only fills a gap.
    pub(crate) fn follow_images(&mut self, host: &Host, new: &Inventory) {
        let old = host.inventory();
        if (&old.built_images, &old.blobs) == (&new.built_images, &new.blobs) {
            return;
        }
        let mut images = self.compute.images.clone();
        let inventories = || self.operators_inventories();
        // One that a user has made stays listed, with no copy, until that user deletes it.
        images.retain(|_, image| !image.id.is_empty() || inventories().any(|inventory| holds(inventory, image)));
        let has_a_say = !old.vmm.is_empty() && !host.is_providers();
        let built = new.built_images.iter().filter(|image| !image.built_on_demand && !old.built_images.contains(image));
        images.extend(built.filter(|_| has_a_say).map(|image| (image.name.clone(), image.clone())));
        for image in inventories().flat_map(|inventory| &inventory.built_images) {
            images.entry(image.name.clone()).or_insert_with(|| image.clone());
        }
        self.cloud
            .discarded_blobs
            .retain(|digest| self.fleet.hosts.all().any(|it| it.inventory().blobs.contains(digest)));
        if images != self.compute.images {
            let before = std::mem::replace(&mut self.compute.images, images);
            self.discard_images(before.into_values());
        }
    }
}
