//! New blobs from tenants: uploads, and copies of a VM's disk. Each answers with one [`Intake`].

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpucloud_api::link::{Blob, Image, Intake};
use gpucloud_api::v1::upload_header::Kind;
use gpucloud_api::v1::{Manifest, Strings, UploadHeader};
use gpucloud_common::{Invalid, invalid};
use prost::Message;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::convert::{Converter, RAW};
use super::credentials;
use super::inspect::{self, HEAD_BYTES};
use super::stock::UNCLAIMED;
use crate::keeper::jail;
use crate::run::blocking;
use crate::storage::{DISK, Storage, checked_size, image_part, names_in};
use crate::stored::Record;
use crate::streams::Duplex;
use crate::vm::Facilities;

const PREFIX: &str = "intake-";
/// The user after those of VMMs.
const CONVERTER: u32 = jail::FIRST_USER + jail::USERS;
const PIECE_BYTES: usize = 1 << 20;
/// For each piece, so an upload as a whole has a limit too.
const PATIENCE: Duration = Duration::from_secs(60);
const FULL: &str = "the host that was to keep it has no room";

/// Removes what an earlier daemon left half done.
pub fn clean_up(storage: &Storage) -> Result<()> {
    let mut left = names_in(&storage.incoming(""))?.into_iter().filter(|name| name.starts_with(PREFIX));
    Ok(left.try_for_each(|name| fs::remove_dir_all(storage.incoming(&name)))?)
}

pub fn upload(host: Arc<Facilities>, header: UploadHeader) -> Duplex {
    let ((writer, mut bytes), (outbox, messages)) = (tokio::io::duplex(PIECE_BYTES), mpsc::channel(1));
    tokio::spawn(async move {
        let received =
            async { Ok(Intake { image: Some(receive(&host, &header, &mut bytes).await?), ..Intake::default() }) };
        answer(outbox, received).await;
        // A write that failed would end the stream before an early refusal had gone out.
        tokio::io::copy(&mut bytes, &mut tokio::io::sink()).await.ok();
    });
    Duplex::answering(writer, messages)
}

pub fn capture(host: Arc<Facilities>, vm_id: String, keeps_credentials: bool) -> Duplex {
    let (outbox, messages) = mpsc::channel(1);
    tokio::spawn(async move { answer(outbox, copy_disk(&host, &vm_id, keeps_credentials)).await });
    Duplex::of_messages(messages)
}

async fn answer(outbox: mpsc::Sender<Vec<u8>>, work: impl Future<Output = Result<Intake>>) {
    let intake = tokio::select! {
        () = outbox.closed() => return,
        outcome = work => outcome.unwrap_or_else(|error| Intake {
            error: format!("{error:#}"),
            is_invalid: error.is::<Invalid>(),
            ..Intake::default()
        }),
    };
    outbox.send(intake.encode_to_vec()).await.ok();
}

/// Its parent keeps other users out.
fn workplace(storage: &Storage) -> Result<TempDir> {
    let directory = tempfile::Builder::new().prefix(PREFIX).tempdir_in(storage.incoming(""))?;
    open_up(directory.path()).map(|()| directory)
}

pub(super) fn open_up(path: &Path) -> Result<()> {
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}

async fn receive(host: &Facilities, header: &UploadHeader, bytes: &mut DuplexStream) -> Result<Image> {
    let storage = &host.storage;
    ensure!(header.check()? < storage.free_bytes()?, FULL);
    let (work, mut files) = (workplace(storage)?, Vec::new());
    for (index, length) in header.lengths.iter().enumerate() {
        let path = work.path().join(index.to_string());
        receive_file(storage, bytes, &path, *length, header.kind() == Kind::Disk).await?;
        files.push(path);
    }
    if header.kind() == Kind::Workdir {
        // After the archive's end. No two jobs then share a blob, which the first to end would discard.
        File::options().append(true).open(&files[0])?.write_all(&gpucloud_common::ids::random::<512>())?;
    }
    let mut image = Image::default();
    if header.kind() == Kind::Disk {
        let user = host.platform.has_jails.then_some(CONVERTER);
        let converter = Converter { directory: work.path(), user, free_bytes: storage.free_bytes()? };
        let format = if qcow2_mib(&files[0])?.is_some() { "qcow2" } else { "raw" };
        files[0] = converter.flatten("0", format).await?;
        image.qcow2_mib = qcow2_mib(&files[0])?.context("qemu-img wrote no qcow2 file")?;
        let firmware = inspect::firmware(&converter.first_sector().await?, image.qcow2_mib)?.into();
        image.manifest = Some(Manifest { firmware, ..Manifest::default() });
    }
    for (part, path) in [&mut image.root, &mut image.kernel, &mut image.initramfs].into_iter().zip(files) {
        *part = Some(shelve(storage, path).await?);
    }
    Ok(image)
}

async fn receive_file(
    storage: &Storage,
    bytes: &mut DuplexStream,
    path: &Path,
    length: u64,
    is_disk: bool,
) -> Result<()> {
    let file = Arc::new(File::create(path)?);
    file.set_len(length)?;
    for offset in (0..length).step_by(PIECE_BYTES) {
        let mut piece = vec![0; (length - offset).min(PIECE_BYTES as u64) as usize];
        let read = timeout(PATIENCE, bytes.read_exact(&mut piece)).await;
        read.map_err(|_| invalid!("the upload has stalled"))?.map_err(|_| invalid!("the upload ended early"))?;
        if is_disk && offset == 0 {
            inspect::qcow2_mib(&piece)?;
        }
        ensure!(storage.free_bytes()? > 0, FULL);
        let file = file.clone();
        blocking(move || Ok(if piece == vec![0; piece.len()] { Ok(()) } else { file.write_all_at(&piece, offset) }?))
            .await?;
    }
    open_up(path)
}

fn qcow2_mib(path: &Path) -> Result<Option<u32>> {
    let mut head = Vec::new();
    File::open(path)?.take(HEAD_BYTES as u64).read_to_end(&mut head)?;
    Ok(inspect::qcow2_mib(&head)?)
}

async fn copy_disk(host: &Facilities, vm_id: &str, keeps_credentials: bool) -> Result<Intake> {
    let (storage, dir) = (&host.storage, host.storage.vm_dir(&vm_id.into()));
    let (record, disk) = (Record::load(&dir)?, dir.file(DISK));
    let pinned = record.image.filter(|_| disk.exists()).context("the VM has never booted")?;
    ensure!(record.active.is_none(), "the VM still runs");
    let (base, before) = (image_part(&pinned.root), disk.metadata()?);
    checked_size(&disk, &base)?;

    // Laid out as the host's directory is, so that the disk finds its base and nothing else.
    let work = workplace(storage)?;
    let home = work.path().join("vms/vm");
    for directory in ["images", "vms", "vms/vm"].map(|name| work.path().join(name)) {
        fs::create_dir(&directory).map_err(Into::into).and_then(|()| open_up(&directory))?;
    }
    [DISK, &base].iter().try_for_each(|name| fs::hard_link(dir.file(name), home.join(name)))?;
    // Its last VMM's user has it, unless it has come from another host since.
    let user = host.platform.has_jails.then_some(if before.uid() == 0 { CONVERTER } else { before.uid() });
    std::os::unix::fs::chown(&disk, user.filter(|user| *user == CONVERTER), None)?;
    let converter = || anyhow::Ok(Converter { directory: &home, user, free_bytes: storage.free_bytes()? });
    let (flat, left_out) = if keeps_credentials {
        (converter()?.flatten(DISK, "qcow2").await?, None)
    } else {
        let written_bytes = (before.blocks() + dir.file(&base).metadata()?.blocks()) * 512;
        ensure!(written_bytes < storage.free_bytes()?, FULL);
        converter()?.unpack(DISK).await?;
        let values = credentials::remove_from(&converter()?)
            .await
            .context("cannot leave out credentials, and --keep-credentials was not given")?;
        (converter()?.flatten(RAW, "raw").await?, Some(Strings { values }))
    };
    let is_untouched = disk.metadata()?.modified()? == before.modified()? && Record::load(&dir)?.run == record.run;
    ensure!(is_untouched, "the VM was started meanwhile");

    let part = |digest: &String| {
        let length = storage.image(digest).metadata().ok().filter(|_| !digest.is_empty())?.len();
        Some(Blob { digest: digest.clone(), bytes: length })
    };
    let image = Image {
        qcow2_mib: qcow2_mib(&flat)?.context("qemu-img wrote no qcow2 file")?,
        root: Some(shelve(storage, flat).await?),
        kernel: part(&pinned.kernel),
        initramfs: part(&pinned.initramfs),
        ..Image::default()
    };
    Ok(Intake { image: Some(image), left_out, ..Intake::default() })
}

async fn shelve(storage: &Storage, path: PathBuf) -> Result<Blob> {
    let storage = storage.clone();
    blocking(move || {
        let mut file = File::open(&path)?;
        let digest = gpucloud_images::digest_of(&mut file)?;
        file.set_permissions(Permissions::from_mode(0o444)).and_then(|()| file.sync_all())?;
        File::create(storage.image(&digest).with_extension(UNCLAIMED.0))?;
        storage.take_image_part(&path, &digest)?;
        Ok(Blob { digest, bytes: file.metadata()?.len() })
    })
    .await
}
