//! Fetches the images that the controllers tell this host to have ahead of need.

use std::fs;
use std::time::Duration;

use gpucloud_api::link::Stock;
use gpucloud_common::files;
use prost::Message;
use tokio::time::sleep;

use super::ImageStore;
use crate::command::blocking;

/// The last list of images to fetch or build. It is saved for the scrubs that come after a restart, before the host has
/// a link.
const AHEAD_FILE: &str = "ahead";
const FETCH_PAUSE: Duration = Duration::from_secs(60);

/// Returns the part of the plan that says which images to fetch or build.
fn wanted_images(plan: &Option<Stock>) -> Option<Stock> {
    let Stock { ahead, buildable, .. } = plan.clone()?;
    Some(Stock { ahead, buildable, ..Stock::default() })
}

impl ImageStore {
    /// Returns the images that the cloud last told this host to have or to build, even if that was before a restart.
    pub(super) fn saved_image_plan(&self) -> Stock {
        Stock::decode(fs::read(self.data_dir.image(AHEAD_FILE)).unwrap_or_default().as_slice()).unwrap_or_default()
    }

    /// Never returns.
    pub(super) async fn run_prefetch_loop(&self) {
        let mut plan = self.plan.subscribe();
        loop {
            let wanted = wanted_images(&plan.borrow());
            tokio::select! {
                () = self.prefetch(wanted.as_ref()) => {}
                () = async { plan.wait_for(|now| wanted_images(now) != wanted).await.ok(); } => {}
            }
        }
    }

    /// Saves the list, and then keeps fetching whichever of its images are missing. Never returns.
    async fn prefetch(&self, wanted: Option<&Stock>) {
        let Some(wanted) = wanted else { return std::future::pending().await };
        let path = self.data_dir.image(AHEAD_FILE);
        let bytes = wanted.encode_to_vec();
        if let Err(error) = blocking(move || Ok(files::write_private(&path, bytes)?)).await {
            tracing::warn!("cannot save the list of images to fetch: {error:#}");
        }
        loop {
            for image in wanted.ahead.iter().filter(|image| !self.has_all_parts(image)) {
                if let Err(error) = self.pin(image).await {
                    tracing::warn!("{error:#}");
                }
            }
            sleep(FETCH_PAUSE).await;
        }
    }
}
