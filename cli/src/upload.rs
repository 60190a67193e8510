//! Uploads an image or a job's working directory to a host of the cloud.
//!
//! An upload returns a sealed ticket, which a second call then names. A stream cannot be retried, but that call can. A
//! ticket also keeps a tenant from claiming another tenant's bytes by their digest.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use gpucloud_api::v1::image_service_client::ImageServiceClient;
use gpucloud_api::v1::upload_header::Kind;
use gpucloud_api::v1::{Manifest, UploadHeader, UploadRequest, Uploaded};
use gpucloud_client::Purpose;
use gpucloud_common::invalid;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::error::{Exit, Result};
use crate::session::Session;

const CHUNK_BYTES: u64 = 256 << 10;

pub fn open(path: &Path) -> Result<File> {
    let unreadable = |error| invalid!("cannot read {}: {error}", path.display());
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(invalid!("{} is not a plain file", path.display()).into());
    }
    Ok(File::open(path).map_err(unreadable)?)
}

/// Uploads the files with a progress bar, and returns the ticket.
pub async fn send(session: &Session, kind: Kind, manifest: Option<Manifest>, files: Vec<File>) -> Result<String> {
    let lengths = files.iter().map(|file| Ok(file.metadata()?.len())).collect::<io::Result<Vec<_>>>()?;
    let header = UploadHeader { kind: kind.into(), lengths: lengths.clone(), manifest };
    let style =
        ProgressStyle::with_template("uploading {bytes} of {total_bytes} {wide_bar}").expect("the template is valid");
    let progress = ProgressBar::new(header.check()?).with_style(style);
    let (outbox, messages) = mpsc::channel(4);
    outbox.try_send(UploadRequest { header: Some(header), data: Vec::new() }).expect("a new channel has room");
    let mut service = ImageServiceClient::new(session.client.dialer.connect(Purpose::Bulk).await?);
    let replies = service.upload(session.client.request(ReceiverStream::new(messages))).await?.into_inner();

    let bar = progress.clone();
    let reading = tokio::task::spawn_blocking(move || {
        for mut file in files.into_iter().zip(lengths).map(|(file, length)| file.take(length)) {
            while file.limit() > 0 {
                let mut data = vec![0; file.limit().min(CHUNK_BYTES) as usize];
                file.read_exact(&mut data)?;
                bar.inc(data.len() as u64);
                // The cloud has stopped reading, and its reply says why.
                if outbox.blocking_send(UploadRequest { header: None, data }).is_err() {
                    return Ok(());
                }
            }
        }
        io::Result::Ok(())
    });
    let outcome = tokio::select! {
        biased;
        Ok(Err(error)) = reading => Err(Exit::Failed.because(format!("cannot read all of the file: {error}"))),
        reply = await_reply(replies) => reply.map(|uploaded| uploaded.ticket),
    };
    progress.finish_and_clear();
    outcome
}

pub async fn await_reply(mut replies: Streaming<Uploaded>) -> Result<Uploaded> {
    replies.message().await?.ok_or_else(|| Exit::Failed.because("the copy was interrupted; try again"))
}
