//! `gcloudctl volume`, `share` and `filesystem`, and what they have in common.

mod export;
pub mod filesystem;
pub mod share;
pub mod volume;

use std::time::Duration;

use clap::Args;
use gpucloud_common::text::printable;

use crate::error::{Exit, Result};
use crate::output::Show;
use crate::session::Session;
use crate::wait::{Waiting, poll};

const POLL: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Destination {
    /// [default: the host of its pool that suits it best]
    #[arg(long, value_name = "HOST")]
    to: Option<String>,
    /// Call a move off; it stays where it was
    #[arg(long, conflicts_with = "to")]
    pub cancel: bool,
}

impl Destination {
    pub fn host(&self) -> String {
        self.to.clone().unwrap_or_default()
    }
}

/// A volume or a share.
trait Store: Show + Sized {
    async fn get(session: &Session, name: &str) -> Result<Self>;
    /// Its id and its name.
    fn names(&self) -> (&str, &str);
    /// What is being done to it, if anything.
    fn work(&self) -> Option<String>;
    fn error(&self) -> &str;
}

fn doing(state: &str, reason: &str) -> String {
    if reason.is_empty() { state.to_lowercase() } else { printable(reason) }
}

/// `None` once it is deleted.
async fn follow<T: Store>(session: &Session, mut store: T) -> Result<Option<T>> {
    let mut shown = String::new();
    while let Some(work) = store.work() {
        match poll(POLL, async || T::get(session, store.names().0).await).await {
            Err(error) if error.exit == Exit::NotFound => return Ok(None),
            now => store = now?,
        }
        if work != shown && store.work().is_some() {
            eprintln!("{} is {work}", store.names().1);
            shown = work;
        }
    }
    match store.error() {
        "" => Ok(Some(store)),
        error => Err(Exit::Failed.because(format!("{}: {error}", store.names().1))),
    }
}

async fn settled<T: Store>(session: &Session, store: T, waiting: Waiting) -> Result<Option<T>> {
    if waiting.no_wait {
        return Ok(Some(store));
    }
    waiting
        .bound(follow(session, store))
        .await
        .map_err(|(exit, what)| exit.because(format!("{what}; the work goes on")))?
}

/// Waits for the change that has returned `store`, and prints how it then is.
async fn show_settled(session: &Session, store: impl Store, waiting: Waiting) -> Result {
    let store = settled(session, store, waiting).await?;
    session.output.one(&store.ok_or_else(|| Exit::NotFound.because("it was deleted meanwhile"))?)
}

async fn await_deletion<T: Store>(session: &Session, id: &str, waiting: Waiting) -> Result {
    match T::get(session, id).await {
        Err(error) if error.exit == Exit::NotFound => Ok(()),
        found => settled(session, found?, waiting).await.map(drop),
    }
}
