//! The daemon's requests to a keeper. A request is one line of JSON on a new connection, and so is its reply.

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::data_dir::VmDir;

async fn write_line(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes()).await?)
}

async fn read_line<T: DeserializeOwned>(stream: &mut UnixStream) -> Result<T> {
    let line = BufReader::new(stream).lines().next_line().await?;
    Ok(serde_json::from_str(&line.context("the VM's keeper has exited")?)?)
}

/// The daemon's side: sends one request to the VM's keeper. It is safe to repeat a request.
///
/// The inner error is the keeper's answer, and the outer error means that the keeper did not answer.
pub async fn send(dir: &VmDir, socket: &str, request: &impl Serialize) -> Result<Result<(), String>> {
    let mut keeper = dir.connect(socket).await?;
    write_line(&mut keeper, request).await?;
    read_line(&mut keeper).await
}

/// The keeper's side: waits for the next request, and returns it with the connection for the reply.
pub(super) async fn receive<T: DeserializeOwned>(listener: &UnixListener) -> (T, UnixStream) {
    loop {
        if let Ok((mut daemon, _)) = listener.accept().await
            && let Ok(request) = read_line(&mut daemon).await
        {
            return (request, daemon);
        }
    }
}

pub(super) async fn reply(mut daemon: UnixStream, outcome: Result<()>) {
    // If the daemon has gone before the reply, the next daemon repeats the request.
    write_line(&mut daemon, &outcome.map_err(|error| format!("{error:#}"))).await.ok();
}
