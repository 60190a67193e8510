//! Finds the images for scrub VMs. The cloud chooses these images, so they obey the operator's policy. If the cloud
//! does not have the image yet, the host builds it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpucloud_api::link::Image;
use gpucloud_api::v1::GpuModel;
use gpucloud_images::built_in_manifests;

use super::ImageStore;

/// A failed build is tried again after this long.
const BUILD_PAUSE: Duration = Duration::from_secs(3600);

pub(super) enum Build {
    /// The build is running, and has reached this step.
    Running(String),
    Failed {
        cause: String,
        at: Instant,
    },
}

impl ImageStore {
    /// Finds a public image that is on this host and has the model's driver.
    pub fn find_scrub_image(&self, model: &GpuModel) -> Option<Image> {
        let stock = self.saved_image_plan();
        let is_usable = |image: &Image| {
            image.tenant_id.is_empty() && image.manifest().supports_model(model) && self.has_all_parts(image)
        };
        // An image that was built here counts too, because the cloud does not adopt what a provider's host has built.
        let built_here =
            || self.inventory().0.into_iter().filter(|image| stock.buildable.contains(&image.name)).find(is_usable);
        stock.ahead.iter().find(|image| is_usable(image)).cloned().or_else(built_here)
    }

    /// Starts to build an image with the model's driver, unless one is on its way. Returns what a card waits for.
    pub fn request_scrub_image(self: &Arc<Self>, model: &GpuModel) -> String {
        let Some(stock) = self.plan.borrow().clone() else { return "its host's link to a controller".to_owned() };
        if let Some(image) = stock.ahead.iter().find(|image| image.manifest().supports_model(model)) {
            return format!("the image {}, which its host is fetching", image.name);
        }
        let serves =
            |name: &&String| built_in_manifests().get(*name).is_some_and(|manifest| manifest.supports_model(model));
        let Some(name) = stock.buildable.iter().find(serves) else {
            return format!("a public image with a driver for the {}", model.name);
        };
        if stock.has_one_tenant {
            return format!("the image {name}, which its host builds once the cloud has a second tenant");
        }
        let mut builds = self.builds.lock().unwrap();
        match builds.get(name) {
            Some(Build::Running(step)) => format!("the image {name}, which its host is building: {step}"),
            Some(Build::Failed { cause, at }) if at.elapsed() < BUILD_PAUSE => {
                format!("the image {name}, which its host tries to build every hour: {cause}")
            }
            _ => {
                builds.insert(name.clone(), Build::Running("starting".to_owned()));
                let images = self.clone();
                let image = name.clone();
                tokio::task::spawn_blocking(move || images.build(&image));
                format!("the image {name}, which its host is building: starting")
            }
        }
    }

    fn build(&self, name: &str) {
        tracing::info!("building the image {name} for scrub VMs");
        let set_state = |build| drop(self.builds.lock().unwrap().insert(name.to_owned(), build));
        match self.cache.build_on_demand(name, &|step| set_state(Build::Running(step.to_owned()))) {
            Ok(_) => drop(self.builds.lock().unwrap().remove(name)),
            Err(error) => {
                tracing::warn!("no image for scrub VMs was built, and the host tries again in an hour: {error:#}");
                set_state(Build::Failed { cause: format!("{error:#}"), at: Instant::now() });
            }
        }
    }
}
