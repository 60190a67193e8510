//! Volumes, their attachments, and shares.

use gpucloud_api::mounts::{UNMOUNTED, mount_path};
use gpucloud_api::v1::share::State as ShareState;
use gpucloud_api::v1::share_service_client::ShareServiceClient;
use gpucloud_api::v1::volume::State as VolumeState;
use gpucloud_api::v1::volume_service_client::VolumeServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::call;
use gpucloud_common::spec::STORE_MIB;
use gpucloud_common::text::describe;
use tonic::Status;

use super::{Calls, Declared, Update, declare, gone, shouted};
use crate::job::{Job, Result};
use crate::kind::{Kind, NAME, TEXT};
use crate::object;
use crate::schema::{Attribute, chosen, optional, output, required};
use crate::value::{Object, Value};

const EXAMPLE: &str = include_str!("../../examples/storage.tf");

fn store(size: Attribute) -> Vec<Attribute> {
    let where_made = "Where it is made: by default with the first VM that uses it. A change moves nothing.";
    vec![
        required("name", NAME, "Unique in its tenant.").fixed(),
        size.only_grows(),
        optional("initial_host", Kind::Reference, where_made).unreadable(),
        output("host", TEXT, "Where it is now."),
    ]
}

pub fn volume() -> Declared {
    let size = required("size", Kind::Size(STORE_MIB), "Such as `500G`.");
    declare(("volume", EXAMPLE), "A disk that outlives VMs.", store(size), Disk).holding_data()
}

pub fn attachment() -> Declared {
    let path =
        Kind::Text(|text| if text.trim() == UNMOUNTED { Ok(UNMOUNTED.to_owned()) } else { mount_path(text, "") });
    let attributes = vec![
        required("volume", Kind::Reference, "Give its id, so that this is made anew when the volume is.").fixed(),
        required("vm", Kind::Reference, "Likewise.").fixed(),
        chosen("path", path, "Where it is mounted: `/mnt/NAME` by default, or `none`.").fixed(),
    ];
    declare(
        ("volume_attachment", EXAMPLE),
        "A volume in a VM. A blank one gets an ext4 file system.",
        attributes,
        Attachment,
    )
}

pub fn share() -> Declared {
    let size = chosen("size", Kind::Size(STORE_MIB), "`10G` by default. To grow it, no running VM may have it.");
    let mut attributes = store(size.excludes("filesystem"));
    attributes.push(
        optional("filesystem", Kind::Reference, "A network file system to hold it.").excludes("initial_host").fixed(),
    );
    let about_writers = "Who may mount it writable. A new share has `owner`, which includes the tenant's admins.";
    attributes.push(chosen("writers", Kind::Choice(&["owner", "tenant"]), about_writers));
    declare(("share", EXAMPLE), "Files that many VMs mount at once.", attributes, Files).holding_data()
}

pub async fn get_volume(job: &Job<'_>, name: &str) -> Result<Volume> {
    call!(job.client, VolumeServiceClient.get_volume, GetVolumeRequest { volume: name.to_owned() }).await
}

async fn get_share(job: &Job<'_>, name: &str) -> Result<Share> {
    call!(job.client, ShareServiceClient.get_share, GetShareRequest { share: name.to_owned() }).await
}

/// What there is to wait for, or else how the last change ended.
fn work(is_done: bool, progress: String, error: String) -> Result<Option<String>> {
    match is_done {
        true if !error.is_empty() => Err(Status::aborted(error)),
        _ => Ok((!is_done).then_some(progress)),
    }
}

async fn settle_volume(job: &Job<'_>, name: &str) -> Result {
    job.wait(async || {
        let it = get_volume(job, name).await?;
        let is_done = matches!(it.state(), VolumeState::Available | VolumeState::Attached | VolumeState::Failed);
        work(is_done, describe(&it.name, it.state().as_str_name(), &it.reason), it.error)
    })
    .await
}

async fn settle_share(job: &Job<'_>, name: &str) -> Result {
    job.wait(async || {
        let it = get_share(job, name).await?;
        let is_done = matches!(it.state(), ShareState::Ready | ShareState::Failed);
        work(is_done, describe(&it.name, it.state().as_str_name(), &it.reason), it.error)
    })
    .await
}

pub async fn grow_volume(job: &Job<'_>, name: &str, size: &Value) -> Result {
    let request = GrowVolumeRequest { volume: name.to_owned(), size_mib: size.int().unwrap_or(0) };
    call!(job.client, VolumeServiceClient.grow_volume, request).await?;
    settle_volume(job, name).await
}

struct Disk;

#[tonic::async_trait(?Send)]
impl Calls for Disk {
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let (name, size_mib, host) =
            (wanted.text("name"), wanted["size"].int().unwrap_or(0), wanted.text("initial_host"));
        let volume =
            call!(job.client, VolumeServiceClient.create_volume, CreateVolumeRequest { name, size_mib, host }).await?;
        Ok(object! { "id": volume.id })
    }

    async fn complete(&self, job: &Job<'_>, wanted: &Object) -> Result {
        settle_volume(job, wanted["id"].text()).await
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        match get_volume(job, meant["id"].text()).await? {
            it if it.state() == VolumeState::Deleting => Err(gone()),
            it => Ok(object! { "id": it.id, "name": it.name, "size": it.size_mib, "host": it.host }),
        }
    }

    async fn update(&self, job: &Job<'_>, update: &Update<'_>) -> Result {
        if update.has(&["size"]) {
            grow_volume(job, update.new["id"].text(), &update.new["size"]).await
        } else {
            Ok(())
        }
    }

    /// The wait ends with `NotFound`.
    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        call!(job.client, VolumeServiceClient.delete_volume, DeleteVolumeRequest { volume: meant.text("id") }).await?;
        settle_volume(job, meant["id"].text()).await
    }
}

/// Its id is its volume's.
struct Attachment;

#[tonic::async_trait(?Send)]
impl Calls for Attachment {
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let [volume, vm, path] = ["volume", "vm", "path"].map(|it| wanted.text(it));
        let volume =
            call!(job.client, VolumeServiceClient.attach_volume, AttachVolumeRequest { volume, vm, path }).await?;
        Ok(object! { "id": volume.id })
    }

    async fn complete(&self, job: &Job<'_>, wanted: &Object) -> Result {
        settle_volume(job, wanted["id"].text()).await
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        match get_volume(job, meant["id"].text()).await? {
            it if it.vm.is_empty() || !["", &it.vm].contains(&meant["vm"].text()) => Err(gone()),
            it => Ok(object! { "id": it.id, "volume": it.name, "vm": it.vm, "path": it.path }),
        }
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        // Another VM may have it by now.
        self.read(job, meant).await?;
        call!(job.client, VolumeServiceClient.detach_volume, DetachVolumeRequest { volume: meant.text("id") }).await?;
        settle_volume(job, meant["id"].text()).await
    }

    fn import_form(&self) -> &'static str {
        "[TENANT/]VOLUME"
    }
}

fn writers(share: &Object) -> i32 {
    share::Writers::from_str_name(&shouted(share, "writers")).unwrap_or_default().into()
}

struct Files;

#[tonic::async_trait(?Send)]
impl Calls for Files {
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let [name, host, filesystem] = ["name", "initial_host", "filesystem"].map(|it| wanted.text(it));
        let request = CreateShareRequest {
            name,
            size_mib: wanted["size"].int().unwrap_or(0),
            host,
            filesystem,
            writers: writers(wanted),
        };
        Ok(object! { "id": call!(job.client, ShareServiceClient.create_share, request).await?.id })
    }

    async fn complete(&self, job: &Job<'_>, wanted: &Object) -> Result {
        settle_share(job, wanted["id"].text()).await
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let it = Some(get_share(job, meant["id"].text()).await?)
            .filter(|it| it.state() != ShareState::Deleting)
            .ok_or_else(gone)?;
        let size = Some(it.size_mib).filter(|mib| *mib > 0);
        let writers = it.writers().as_str_name().to_lowercase();
        Ok(
            object! { "id": it.id, "name": it.name, "size": size, "host": it.host, "filesystem": it.filesystem, "writers": writers },
        )
    }

    async fn update(&self, job: &Job<'_>, update: &Update<'_>) -> Result {
        if update.has(&["writers"]) {
            let request = UpdateShareRequest { share: update.new.text("id"), writers: writers(update.new) };
            call!(job.client, ShareServiceClient.update_share, request).await?;
        }
        let Some(size_mib) = update.new["size"].int().filter(|_| update.has(&["size"])) else { return Ok(()) };
        call!(job.client, ShareServiceClient.grow_share, GrowShareRequest { share: update.new.text("id"), size_mib })
            .await?;
        self.complete(job, update.new).await
    }

    /// The wait ends with `NotFound`.
    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        call!(job.client, ShareServiceClient.delete_share, DeleteShareRequest { share: meant.text("id") }).await?;
        self.complete(job, meant).await
    }
}
