//! Fetches images ahead of need, and collects the blobs that nothing needs.
//!
//! One that the cloud has discarded goes at once. One that the cloud merely does not know, as after a restore, waits
//! for a week beside a mark. One that a disk stands on stays.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use gpucloud_api::link::Stock;
use gpucloud_common::files::{self, if_present};
use prost::Message;
use tokio::time::{sleep, timeout};

use super::ImageStore;
use crate::command::blocking;
use crate::data_dir::{DataDir, list_names};
use crate::records::VmRecord;

/// What was last to be fetched ahead, for the scrubs that come before a link.
const AHEAD_FILE: &str = "ahead";
/// The extensions of marks, and for how long each keeps its blob. An upload's ticket is good for half of that.
pub(super) const UNCLAIMED: (&str, Duration) = ("unclaimed", Duration::from_secs(2 * 3600));
const UNKNOWN: (&str, Duration) = ("unknown", Duration::from_secs(7 * 86_400));
const FETCH_PAUSE: Duration = Duration::from_secs(60);
const COLLECT_INTERVAL: Duration = Duration::from_secs(10);

impl ImageStore {
    pub fn set_plan(&self, stock: Stock) {
        self.stock.send_replace(Some(stock));
    }

    /// The images that the cloud last told this host to have or to build, even before a restart.
    pub(super) fn saved_image_plan(&self) -> Stock {
        Stock::decode(fs::read(self.data_dir.image(AHEAD_FILE)).unwrap_or_default().as_slice()).unwrap_or_default()
    }

    /// Never returns.
    pub async fn run_background_tasks(&self) {
        tokio::join!(self.fetch_ahead(), self.keep_collecting());
    }

    async fn fetch_ahead(&self) {
        let mut stock = self.stock.subscribe();
        let ahead_in = |stock: &Option<Stock>| {
            let Stock { ahead, buildable, .. } = stock.clone()?;
            Some(Stock { ahead, buildable, ..Stock::default() })
        };
        loop {
            let ahead = ahead_in(&stock.borrow());
            let fetch = async {
                if let Some(ahead) = &ahead {
                    let path = self.data_dir.image(AHEAD_FILE);
                    let bytes = ahead.encode_to_vec();
                    warn_if_failed(blocking(move || Ok(files::write_private(&path, bytes)?)).await);
                }
                loop {
                    for image in ahead.iter().flat_map(|stock| &stock.ahead).filter(|image| !self.has(image)) {
                        warn_if_failed(self.pin(image).await.map(drop));
                    }
                    sleep(FETCH_PAUSE).await;
                }
            };
            tokio::select! {
                _ = fetch => {}
                () = async { stock.wait_for(|now| ahead_in(now) != ahead).await.ok(); } => {}
            }
        }
    }

    async fn keep_collecting(&self) {
        let mut changes = self.stock.subscribe();
        loop {
            timeout(COLLECT_INTERVAL, changes.changed()).await.ok();
            let stock = changes.borrow_and_update().clone();
            let data_dir = self.data_dir.clone();
            if let (Some(stock), Ok(_alone)) = (stock, self.in_use.try_write()) {
                warn_if_failed(blocking(move || collect(&data_dir, &stock)).await);
            }
        }
    }
}

fn warn_if_failed(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!("{error:#}");
    }
}

/// By disks, and by those on their way here. A record that cannot be read stops the collection.
fn pinned(data_dir: &DataDir) -> Result<BTreeSet<String>> {
    let incoming = data_dir.incoming("");
    let mut digests = BTreeSet::new();
    // In the order in which a disk passes them.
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

fn collect(data_dir: &DataDir, stock: &Stock) -> Result<()> {
    let (kept, others): (Vec<_>, Vec<_>) = data_dir.image_digests().into_iter().partition(|it| stock.keep.contains(it));
    let pinned = if others.is_empty() { BTreeSet::new() } else { pinned(data_dir)? };
    let unmark = |blob: &Path| {
        [UNCLAIMED, UNKNOWN]
            .iter()
            .try_for_each(|(mark, _)| if_present(fs::remove_file(blob.with_extension(mark))).map(drop))
    };
    for digest in kept.iter().chain(&pinned) {
        unmark(&data_dir.image(digest))?;
    }
    for digest in others.iter().filter(|digest| !pinned.contains(*digest)) {
        let blob = data_dir.image(digest);
        let is_over = |(mark, limit): (&str, Duration)| age(&blob.with_extension(mark)).map(|age| age > limit);
        match is_over(UNCLAIMED).or(stock.discard.contains(digest).then_some(true)).or(is_over(UNKNOWN)) {
            None => drop(File::create(blob.with_extension(UNKNOWN.0))?),
            Some(false) => {}
            Some(true) => {
                tracing::info!("collecting {digest}");
                fs::remove_file(&blob).and_then(|()| unmark(&blob))?;
            }
        }
    }
    let halves = list_names(&data_dir.image(""))?.into_iter().filter(|name| name.ends_with(".part"));
    let mut abandoned = halves.map(|name| data_dir.image(&name)).filter(|path| age(path) > Some(UNKNOWN.1));
    Ok(abandoned.try_for_each(fs::remove_file)?)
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
        fs::write(data_dir.image(&uploaded).with_extension(UNCLAIMED.0), "").unwrap();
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
            collect(&data_dir, &stock).unwrap();
            data_dir.image_digests().iter().map(|digest| &digest[..1]).collect::<String>()
        };
        assert_eq!([0, 3, 167, 169].map(left_after), ["1345", "134", "134", "13"]);
    }
}
