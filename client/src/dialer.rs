//! Finds a controller that answers, among those that it was given and those that it has learned of.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;
use tonic::{Code, Status};

use crate::{Channel, Credentials, Network, Purpose};

/// Clones share what they learn.
#[derive(Clone)]
pub struct Dialer {
    network: Arc<dyn Network>,
    pub credentials: Credentials,
    /// These are never forgotten: they may be the only way through a NAT or a tunnel.
    given: Arc<[String]>,
    /// In the order in which they are tried.
    endpoints: Arc<Mutex<Vec<String>>>,
}

impl Dialer {
    pub fn new(network: Arc<dyn Network>, credentials: Credentials, endpoints: Vec<String>) -> Self {
        Self { network, credentials, given: endpoints.as_slice().into(), endpoints: Arc::new(endpoints.into()) }
    }

    pub fn endpoints(&self) -> Vec<String> {
        self.endpoints.lock().unwrap().clone()
    }

    /// Takes the addresses of all of the cloud's controllers.
    pub fn learn<'a>(&self, current: impl Iterator<Item = &'a str> + Clone) {
        let mut endpoints = self.endpoints.lock().unwrap();
        endpoints.retain(|known| self.given.contains(known) || current.clone().any(|address| address == known));
        for address in current {
            if !endpoints.iter().any(|known| known == address) && crate::parse_endpoint(address).is_ok() {
                endpoints.push(address.to_owned());
            }
        }
    }

    /// It is tried first from now on.
    pub fn prefer(&self, endpoint: &str) {
        self.endpoints.lock().unwrap().sort_by_key(|known| known != endpoint);
    }

    /// It is tried last from now on.
    pub fn avoid(&self, endpoint: &str) {
        self.endpoints.lock().unwrap().sort_by_key(|known| known == endpoint);
    }

    /// A new connection. An endpoint that stays silent gets only a head start over the next.
    pub async fn connect(&self, purpose: Purpose) -> Result<Channel, Status> {
        let head_start = Duration::from_millis(if purpose == Purpose::Link { 3000 } else { 250 });
        let (mut untried, mut attempts, mut failures) = (self.endpoints().into_iter(), FuturesUnordered::new(), vec![]);
        loop {
            attempts.extend(untried.next().map(|endpoint| async move {
                (self.network.connect(&endpoint, &self.credentials, purpose).await, endpoint)
            }));
            tokio::select! {
                attempt = attempts.next() => match attempt {
                    Some((Ok(channel), endpoint)) => {
                        self.prefer(&endpoint);
                        return Ok(channel);
                    }
                    Some((Err(cause), endpoint)) => failures.push((endpoint, cause)),
                    None => return Err(explain(&failures)),
                },
                () = sleep(head_start), if untried.len() > 0 => {}
            }
        }
    }
}

fn explain(failures: &[(String, Status)]) -> Status {
    if let Some((endpoint, _)) = failures.first()
        && failures.iter().all(|(_, cause)| cause.code() == Code::Unauthenticated)
    {
        return Status::unauthenticated(format!(
            "the server at {endpoint} is not the cloud that this token is for: its certificate is from another CA. \
             Check the endpoint, or use that cloud's token"
        ));
    }
    let causes: Vec<_> = failures.iter().map(|(endpoint, cause)| format!("{endpoint} ({})", cause.message())).collect();
    Status::unavailable(format!(
        "cannot reach a controller at {}. Check that gpucloudd is running there",
        causes.join(" or ")
    ))
}
