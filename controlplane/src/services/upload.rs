//! Takes a tenant's bytes to a host, and gives a ticket for them that only this cloud can read or make.

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use gpucloud_api::images::{MAX_IMAGE_MIB, whole_mib};
use gpucloud_api::link::open::Target;
use gpucloud_api::link::{Image, Intake, Open};
use gpucloud_api::v1::image::Source;
use gpucloud_api::v1::upload_header::Kind;
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_api::v1::{CaptureVmRequest, Chunk, Manifest, UploadRequest, Uploaded};
use gpucloud_common::ids::HostId;
use gpucloud_common::text::bounded;
use gpucloud_common::units::format_mib;
use gpucloud_state::store::{Happening, Host, Ticket};
use gpucloud_state::{CLOUD, Object, Owned, State};
use prost::Message;
use tonic::{Code, Status, Streaming};

use super::call::Call;
use super::link_input::MAX_REASON_CHARS;
use crate::hosts::links::Chunks;

const TICKET_LIFETIME_MS: i64 = 3_600_000;
/// Its ticket must fit in a request, in hex.
const MAX_MANIFEST_BYTES: usize = 48 << 10;

const MAX_LISTED_FILES: usize = 200;

pub type Tickets = BoxStream<'static, Result<Uploaded, Status>>;

/// What neither its disks nor tenants' images have taken.
fn room_mib(state: &State, host: &Host) -> u32 {
    let private = state.compute.images.values().filter(|image| image.tenant_id != CLOUD);
    let here = private.filter(|image| image.root.iter().any(|root| host.inventory().blobs.contains(&root.digest)));
    here.map(Image::size_mib).fold(state.free_disk_mib(host).unwrap_or(u32::MAX), u32::saturating_sub)
}

impl Call<()> {
    pub(super) async fn upload(self, mut messages: Streaming<UploadRequest>) -> Result<Tickets, Status> {
        let mut first = messages.message().await?.unwrap_or_default();
        let mut header = first.header.take().unwrap_or_default();
        let (mib, kind, given) =
            (whole_mib(header.check()?), header.kind(), header.manifest.take().unwrap_or_default());
        if given.encoded_len() > MAX_MANIFEST_BYTES {
            return Err(Status::invalid_argument(format!(
                "a manifest can have at most {} KiB",
                MAX_MANIFEST_BYTES >> 10
            )));
        }
        let host = self.leader.read(|state| {
            if kind != Kind::Workdir {
                self.check_allowance(state, mib)?;
            }
            self.host_for(state, mib)
        })?;
        let open = Open { target: Target::Upload.into(), upload: Some(header), ..Open::default() };
        let bytes = stream::iter([Ok(first)]).chain(messages).map_ok(|message| Chunk { data: message.data });
        let answer = self.leader.links.open(host, open, bytes.boxed()).await?;
        Ok(self.tickets(answer, false, move |found| match kind {
            Kind::Disk if given.has_firmware() => (Source::Imported, Manifest { firmware: given.firmware, ..found }),
            Kind::Disk => (Source::Imported, found),
            Kind::Parts => (Source::Pushed, Manifest { firmware: 0, ..given }),
            _ => (Source::Unspecified, found),
        }))
    }

    fn host_for(&self, state: &State, mib: u32) -> Result<HostId, Status> {
        let real = state.fleet.hosts.all().filter(|host| !host.is_simulated() && !host.unreachable);
        let rooms: Vec<_> = real
            .filter(|host| !state.is_foreign(host, self.tenant()))
            .map(|host| (room_mib(state, host), host))
            .collect();
        if rooms.is_empty() {
            return Err(Status::failed_precondition("no host is up that can keep files; simulated ones cannot"));
        }
        let rank = |(room, host): &(u32, &Host)| (self.leader.links.is_connected(&host.id()), !host.cordoned, *room);
        let best = rooms.into_iter().filter(|(room, _)| *room >= mib).max_by_key(rank);
        let full = || Status::resource_exhausted(format!("no host has {} of disk free", format_mib(mib)));
        best.map(|(_, host)| host.id()).ok_or_else(full)
    }
}

impl Call<CaptureVmRequest> {
    pub(super) async fn capture(self) -> Result<Tickets, Status> {
        let vm = self.leader.read(|state| -> Result<_, Status> {
            let vm = self.own_vm(state, &self.message.vm)?;
            if !matches!(vm.state(), VmState::Stopped | VmState::Failed) {
                return Err(vm
                    .wrong_state("copied", &format!("stop it first with `gcloudctl vm stop {}`", vm.name))
                    .into());
            }
            if !vm.has_disk() || state.arrival_of(&vm.id).is_some() {
                return Err(vm.wrong_state("copied", "it has no disk yet, or its disk is moving").into());
            }
            if state.home_of(&vm.id).is_some_and(|host| state.is_foreign(host, &vm.tenant_id)) {
                return Err(vm
                    .wrong_state("copied", "its disk is on another party's host, which keeps no images")
                    .into());
            }
            self.check_allowance(state, vm.sizes().disk_mib.min(MAX_IMAGE_MIB)).map(|()| vm.clone())
        })?;
        let keeps_credentials = self.message.keep_credentials;
        self.witness(Happening::to(&vm.owned(), "capture").because(if keeps_credentials {
            "with its credentials"
        } else {
            ""
        }))
        .await?;
        let open = Open { target: Target::Capture.into(), vm_id: vm.id.clone(), keeps_credentials, ..Open::default() };
        let answer = self.leader.links.open((&vm.host_id).into(), open, stream::pending().boxed()).await?;
        let manifest = vm.manifest().cloned().unwrap_or_default();
        Ok(self.tickets(answer, !keeps_credentials, |_| (Source::Captured, manifest)))
    }
}

impl<T: Send + Sync + 'static> Call<T> {
    /// A tenant's images must fit in what its disks leave of its quota.
    fn check_allowance(&self, state: &State, mib: u32) -> Result<(), Status> {
        state.check_may_add_image(self.tenant())?;
        let all_mib = state.images_of(self.tenant()).map(Image::size_mib).fold(mib, u32::saturating_add);
        let nobodys =
            Image { tenant_id: self.tenant().to_owned(), owner_id: self.user().to_owned(), ..Image::default() };
        Ok(state.check_disk_quota(&Owned::from(&nobodys), all_mib)?)
    }

    /// `describe` gets the manifest that the host has found.
    fn tickets(
        self,
        mut answer: Chunks,
        must_be_cleaned: bool,
        describe: impl FnOnce(Manifest) -> (Source, Manifest) + Send + 'static,
    ) -> Tickets {
        let ticket = async move {
            let chunk = answer.try_next().await.ok().flatten();
            let intake = chunk.and_then(|chunk| Intake::decode(chunk.data.as_slice()).ok());
            let Intake { image, error, is_invalid, left_out } =
                intake.ok_or_else(|| Status::aborted("its host broke off; try again"))?;
            let code = if is_invalid { Code::InvalidArgument } else { Code::FailedPrecondition };
            let Image { root, kernel, initramfs, manifest, qcow2_mib, .. } =
                image.ok_or_else(|| Status::new(code, bounded(&error, MAX_REASON_CHARS)))?;
            if must_be_cleaned && left_out.is_none() {
                return Err(Status::failed_precondition(
                    "its host's release cannot leave out credentials; upgrade that host, or add --keep-credentials",
                ));
            }
            let left_out = left_out.unwrap_or_default().values;
            let left_out = left_out.iter().take(MAX_LISTED_FILES).map(|path| bounded(path, MAX_REASON_CHARS)).collect();
            let (source, manifest) = describe(manifest.unwrap_or_default());
            let (source, manifest) = (source.into(), Some(manifest));
            let image = Some(Image { root, kernel, initramfs, qcow2_mib, source, manifest, ..Image::default() });
            let ticket = Ticket { tenant_id: self.tenant().to_owned(), time_ms: self.leader.ambient.now_ms(), image };
            let sealed = self.leader.keys().secrets.seal(&ticket.encode_to_vec());
            Ok(Uploaded { left_out, ticket: hex::encode(sealed.map_err(|error| Status::internal(error.to_string()))?) })
        };
        stream::once(ticket).boxed()
    }

    /// A working directory has no source.
    pub(super) fn redeem(&self, ticket: &str) -> Result<Image, Status> {
        let opened = hex::decode(ticket).ok().and_then(|sealed| self.leader.keys().secrets.newest().open(&sealed).ok());
        let is_good = |it: &Ticket| {
            it.tenant_id == self.tenant() && self.leader.ambient.now_ms() - it.time_ms < TICKET_LIFETIME_MS
        };
        let image =
            opened.and_then(|bytes| Ticket::decode(bytes.as_slice()).ok()).filter(is_good).and_then(|it| it.image);
        image.ok_or_else(|| {
            Status::invalid_argument("the ticket is not this tenant's, or is over an hour old; upload again")
        })
    }
}
