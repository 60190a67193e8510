//! Which bytes each image name means in this cloud. Hosts hold the bytes, and fetch them from each other.

use gpucloud_api::link::{Image, Inventory};

use super::{State, Topic};

fn holds(inventory: &Inventory, image: &Image) -> bool {
    image.parts().all(|part| inventory.blobs.contains(&part.digest))
}

impl State {
    /// After a host's inventory went from `old` to `new`. An image that an operator builds on a host of the cloud
    /// replaces the one of its name. Any other only fills a gap.
    pub(super) fn follow_images(&mut self, old: &Inventory, new: &Inventory) {
        if (&old.built_images, &old.blobs) == (&new.built_images, &new.blobs) {
            return;
        }
        let mut images = self.images.clone();
        let inventories = || self.hosts.all().map(|host| host.inventory());
        images.retain(|_, image| inventories().any(|inventory| holds(inventory, image)));
        let has_linked = !old.vmm.is_empty();
        let built = new.built_images.iter().filter(|image| !image.built_on_demand && !old.built_images.contains(image));
        images.extend(built.filter(|_| has_linked).map(|image| (image.name.clone(), image.clone())));
        for image in inventories().flat_map(|inventory| &inventory.built_images) {
            images.entry(image.name.clone()).or_insert_with(|| image.clone());
        }
        if images != self.images {
            self.images = images;
            self.changes.push(Topic::Surroundings);
        }
    }
}
