//! A host's images: those that its machine has built, and the parts that it fetches from other hosts by digest.

mod convert;
mod credentials;
mod ext4;
mod gc;
pub mod inspect;
pub mod intake;
mod scrub_images;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpucloud_api::link::{Blob, BlobRange, Image, Stock};
use gpucloud_client::Purpose;
use gpucloud_common::hash::is_sha256_hex;
use gpucloud_images::{Cache, Incoming};
use tokio::io::AsyncSeekExt;
use tokio::sync::{RwLock, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::command::blocking;
use crate::data_dir::DataDir;
use crate::membership::ControllerClient;
use crate::records::PinnedImage;
use crate::streams::Duplex;

/// A fetch fails once it has got nothing for this long.
const TIMEOUT: Duration = Duration::from_secs(120);
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
pub const RETRY_PAUSE: Duration = Duration::from_secs(1);
pub const MAX_WRONG_COPIES: u32 = 3;

pub struct ImageStore {
    pub cache: Cache,
    data_dir: DataDir,
    controller: Mutex<Option<ControllerClient>>,
    /// One fetch at a time, so that two VMs never fetch one part.
    turn: tokio::sync::Mutex<()>,
    /// Of the part that is being fetched, in tens of percent.
    pub progress: watch::Sender<u64>,
    /// Held from taking a blob until a record names it, or it is no longer needed. Nothing is collected meanwhile.
    pub in_use: RwLock<()>,
    /// `None` until a controller has been heard from.
    stock: watch::Sender<Option<Stock>>,
    /// The images that it builds for scrub VMs, by name.
    builds: Mutex<HashMap<String, scrub_images::Build>>,
}

impl ImageStore {
    pub fn new(cache: Cache, data_dir: DataDir) -> Self {
        let (controller, turn, progress, in_use, stock, builds) = Default::default();
        Self { cache, data_dir, controller, turn, progress, in_use, stock, builds }
    }

    pub fn set_client(&self, controller: ControllerClient) {
        *self.controller.lock().unwrap() = Some(controller);
    }

    pub fn controller(&self) -> Result<ControllerClient> {
        self.controller.lock().unwrap().clone().context("the host has no link")
    }

    /// What it has built, and the digests of all that it can give to others.
    pub fn inventory(&self) -> (Vec<Image>, Vec<String>) {
        let blob = |digest: &str| {
            Some(Blob { bytes: self.cache.blob(digest).metadata().ok()?.len(), digest: digest.to_owned() })
        };
        let described = self.cache.usable().into_iter().map(|image| Image {
            root: blob(&image.root),
            kernel: blob(&image.kernel),
            initramfs: blob(&image.initramfs),
            built_on_demand: image.built_on_demand,
            name: image.name,
            manifest: Some(image.manifest),
            ..Image::default()
        });
        let built: Vec<_> = described.collect();
        let mut blobs = self.data_dir.image_digests();
        blobs.extend(built.iter().flat_map(Image::parts).map(|part| part.digest.clone()));
        (built, blobs.into_iter().collect())
    }

    pub fn has(&self, image: &Image) -> bool {
        image.parts().all(|part| self.data_dir.image(&part.digest).exists() || self.cache.blob(&part.digest).exists())
    }

    pub async fn read(&self, range: &BlobRange) -> Result<Duplex> {
        ensure!(is_sha256_hex(&range.digest), "that is not a digest");
        let path = Some(self.data_dir.image(&range.digest)).filter(|path| path.exists());
        let mut file = tokio::fs::File::open(path.unwrap_or_else(|| self.cache.blob(&range.digest))).await?;
        file.seek(std::io::SeekFrom::Start(range.offset)).await?;
        Ok(Duplex::new(tokio::io::join(file, tokio::io::sink())))
    }

    /// Takes an image's parts into the data directory, so that clearing the cache cannot break a disk.
    pub async fn pin(&self, image: &Image) -> Result<PinnedImage> {
        ensure!(image.is_well_formed(), "the controller's description of the image is malformed");
        for part in image.parts() {
            self.obtain(part).await.with_context(|| format!("cannot fetch the image {}", image.name))?;
        }
        Ok(PinnedImage::of(image))
    }

    /// Returns its path.
    pub async fn obtain(&self, blob: &Blob) -> Result<PathBuf> {
        ensure!(is_sha256_hex(&blob.digest), "that is not a digest");
        let data_dir = self.data_dir.clone();
        let source = self.cache.blob(&blob.digest);
        let digest = blob.digest.clone();
        let target = data_dir.image(&digest);
        match () {
            () if target.exists() => {}
            () if source.exists() => blocking(move || data_dir.add_image_part(&source, &digest)).await?,
            () => self.fetch(blob).await?,
        }
        Ok(target)
    }

    async fn fetch(&self, blob: &Blob) -> Result<()> {
        let _turn = self.turn.lock().await;
        let target = self.data_dir.image(&blob.digest);
        let mut deadline = Instant::now() + TIMEOUT;
        let mut wrong_copies = 0;
        while !target.exists() {
            let path = target.clone();
            let mut incoming = blocking(move || Ok(Incoming::resume(&path)?)).await?;
            while incoming.length() < blob.bytes {
                let before = incoming.length();
                let failure;
                (incoming, failure) = self.receive(blob, incoming).await?;
                if incoming.length() > before {
                    deadline = Instant::now() + TIMEOUT;
                }
                if let Some(cause) = failure {
                    ensure!(Instant::now() < deadline, cause);
                    tracing::debug!("a fetch broke off: {cause}");
                    sleep(RETRY_PAUSE).await;
                }
            }
            let data_dir = self.data_dir.clone();
            if !blocking(move || {
                incoming.finish().and_then(|is_right| data_dir.sync_images().map(|()| is_right)).map_err(Into::into)
            })
            .await?
            {
                wrong_copies += 1;
                tracing::warn!("what arrived does not have the digest {}, and is discarded", blob.digest);
                if wrong_copies == MAX_WRONG_COPIES {
                    bail!(
                        "{wrong_copies} copies did not have the digest {}; `gpucloudd image build --force` replaces it",
                        blob.digest
                    );
                }
            }
        }
        Ok(())
    }

    /// One attempt, and why it broke off. Only a failure of the disk is an error.
    async fn receive(&self, blob: &Blob, mut incoming: Incoming) -> Result<(Incoming, Option<String>)> {
        let controller = self.controller()?;
        let range = BlobRange { digest: blob.digest.clone(), offset: incoming.length() };
        let mut pieces = match async { controller.dial(Purpose::Bulk).await?.0.fetch_blob(range).await }.await {
            Ok(response) => response.into_inner(),
            Err(refusal) => return Ok((incoming, Some(refusal.message().to_owned()))),
        };
        tracing::info!("fetching {} from byte {} of {}", blob.digest, incoming.length(), blob.bytes);
        while incoming.length() < blob.bytes {
            let piece = match timeout(STALL_TIMEOUT, pieces.message()).await {
                Ok(Ok(Some(piece))) => piece,
                Ok(Err(broken)) => return Ok((incoming, Some(broken.message().to_owned()))),
                _ => return Ok((incoming, Some("the host that has it stopped sending".to_owned()))),
            };
            incoming = blocking(move || Ok(incoming.append(&piece.data).map(|()| incoming)?)).await?;
            let tenths = incoming.length() * 10 / blob.bytes;
            self.progress.send_if_modified(|shown| std::mem::replace(shown, tenths) != tenths);
        }
        Ok((incoming, None))
    }
}
