//! Deletes the image parts, or blobs, that nothing needs any more.
//!
//! A blob that the cloud has discarded is deleted at once. A blob that the cloud merely does not know, as after a
//! restore from a backup, gets a marker file and is deleted a week later. A blob that a VM's disk depends on always
//! stays.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use gpucloud_api::link::Stock;
use gpucloud_common::files::if_present;
use tokio::time::timeout;

use super::ImageStore;
use crate::command::blocking;
use crate::data_dir::{DataDir, list_names};
use crate::records::VmRecord;

/// A kind of marker file. The file is named after its blob, and keeps that blob for a while.
pub(super) struct Marker {
    pub extension: &'static str,
    lifetime: Duration,
}

/// Marks an upload that no image names yet. An upload's ticket is valid for half of this time.
pub(super) const UNCLAIMED: Marker = Marker { extension: "unclaimed", lifetime: Duration::from_secs(2 * 3600) };
/// Marks a blob that the cloud does not know.
const UNKNOWN: Marker = Marker { extension: "unknown", lifetime: Duration::from_secs(7 * 86_400) };
const COLLECT_INTERVAL: Duration = Duration::from_secs(10);

impl Marker {
    /// Returns `None` if the blob has no marker of this kind.
    fn has_expired(&self, blob: &Path) -> Option<bool> {
        Some(age(&blob.with_extension(self.extension))? > self.lifetime)
    }
}

impl ImageStore {
    /// Never returns.
    pub(super) async fn run_gc_loop(&self) {
        let mut changes = self.plan.subscribe();
        loop {
            timeout(COLLECT_INTERVAL, changes.changed()).await.ok();
            let Some(plan) = changes.borrow_and_update().clone() else { continue };
            // Skip this pass if a launch is using a blob that no record names yet.
            let Ok(_exclusive) = self.in_use.try_write() else { continue };
            let data_dir = self.data_dir.clone();
            if let Err(error) = blocking(move || collect_garbage(&data_dir, &plan)).await {
                tracing::warn!("cannot delete unused images: {error:#}");
            }
        }
    }
}

/// Lists the blobs that VMs' disks depend on, including disks that are moving here.
///
/// It fails if a record cannot be read, which stops the collection.
fn pinned_digests(data_dir: &DataDir) -> Result<BTreeSet<String>> {
    let incoming = data_dir.incoming("");
    let mut digests = BTreeSet::new();
    // The directories are read in the order in which a moving disk passes through them, so that no disk is missed.
    let mut directories: Vec<PathBuf> = list_names(&incoming)?.iter().map(|name| incoming.join(name)).collect();
    directories.extend(list_names(&incoming)?.iter().map(|name| data_dir.dir_of(name)));
    directories.extend(data_dir.vm_ids()?.iter().map(|id| data_dir.dir_of(id.as_str())));
    for directory in directories {
        digests.extend(VmRecord::load_in(&directory)?.image.iter().flat_map(|image| image.parts()).map(String::from));
    }
    Ok(digests)
}

fn age(path: &Path) -> Option<Duration> {
    Some(path.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default())
}

fn remove_markers(blob: &Path) -> Result<()> {
    for marker in [UNCLAIMED, UNKNOWN] {
        if_present(fs::remove_file(blob.with_extension(marker.extension)))?;
    }
    Ok(())
}

fn collect_garbage(data_dir: &DataDir, plan: &Stock) -> Result<()> {
    let (kept, others): (Vec<_>, Vec<_>) =
        data_dir.image_digests().into_iter().partition(|digest| plan.keep.contains(digest));
    let pinned = if others.is_empty() { BTreeSet::new() } else { pinned_digests(data_dir)? };
    for digest in kept.iter().chain(&pinned) {
        remove_markers(&data_dir.image(digest))?;
    }
    for digest in others.iter().filter(|digest| !pinned.contains(*digest)) {
        let blob = data_dir.image(digest);
        let must_delete = if let Some(has_expired) = UNCLAIMED.has_expired(&blob) {
            has_expired
        } else if plan.discard.contains(digest) {
            true
        } else if let Some(has_expired) = UNKNOWN.has_expired(&blob) {
            has_expired
        } else {
            File::create(blob.with_extension(UNKNOWN.extension))?;
            false
        };
        if must_delete {
            tracing::info!("collecting {digest}");
            fs::remove_file(&blob)?;
            remove_markers(&blob)?;
        }
    }
    // A partial fetch that nothing has resumed for a week is abandoned.
    for name in list_names(&data_dir.image(""))? {
        let path = data_dir.image(&name);
        if name.ends_with(".part") && age(&path) > Some(UNKNOWN.lifetime) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::records::PinnedImage;

    #[tokio::test]
    async fn only_what_nothing_needs_goes_and_what_is_unknown_waits() {
        let root = tempfile::tempdir().unwrap();
        let data_dir = DataDir::open(root.path()).unwrap();
        let [kept, discarded, under_a_disk, unknown, uploaded] =
            ["1", "2", "3", "4", "5"].map(|digit| digit.repeat(64));
        for digest in [&kept, &discarded, &under_a_disk, &unknown, &uploaded] {
            fs::write(data_dir.image(digest), "").unwrap();
        }
        fs::write(data_dir.image(&uploaded).with_extension(UNCLAIMED.extension), "").unwrap();
        let dir = data_dir.vm_dir(&"vm_00000000000000aa".into());
        fs::create_dir(dir.path()).unwrap();
        let image = Some(PinnedImage { root: under_a_disk.clone(), ..PinnedImage::default() });
        VmRecord { image, ..VmRecord::default() }.save(&dir).await.unwrap();

        let stock = Stock { keep: vec![kept], discard: vec![discarded, under_a_disk, uploaded], ..Stock::default() };
        let left_after = |hours: u64| {
            for name in list_names(&data_dir.image("")).unwrap() {
                let then = SystemTime::now() - Duration::from_secs(hours * 3600);
                File::open(data_dir.image(&name)).unwrap().set_modified(then).unwrap();
            }
            collect_garbage(&data_dir, &stock).unwrap();
            data_dir.image_digests().iter().map(|digest| &digest[..1]).collect::<String>()
        };
        assert_eq!([0, 3, 167, 169].map(left_after), ["1345", "134", "134", "13"]);
    }
}
