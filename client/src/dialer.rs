//! Finds a controller that answers, among the configured endpoints and those that the cloud has reported since.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;
use tonic::{Code, Status};

use crate::{Channel, Credentials, Network, Purpose};

/// Connects to any of a cloud's controllers. Clones share one list of endpoints.
#[derive(Clone)]
pub struct Dialer {
    network: Arc<dyn Network>,
    pub credentials: Credentials,
    /// The configured endpoints. They are never forgotten, because they may be the only way through a NAT or a tunnel.
    configured: Arc<[String]>,
    /// All known endpoints, in the order in which they are tried.
    endpoints: Arc<Mutex<Vec<String>>>,
}

impl Dialer {
    pub fn new(network: Arc<dyn Network>, credentials: Credentials, endpoints: Vec<String>) -> Self {
        Self { network, credentials, configured: endpoints.as_slice().into(), endpoints: Arc::new(endpoints.into()) }
    }

    pub fn endpoints(&self) -> Vec<String> {
        self.endpoints.lock().unwrap().clone()
    }

    /// Updates the list from the current addresses of all of the cloud's controllers.
    pub fn update_endpoints<'a>(&self, current: impl Iterator<Item = &'a str> + Clone) {
        let mut endpoints = self.endpoints.lock().unwrap();
        endpoints.retain(|known| self.configured.contains(known) || current.clone().any(|address| address == known));
        for address in current {
            if !endpoints.iter().any(|known| known == address) && crate::parse_endpoint(address).is_ok() {
                endpoints.push(address.to_owned());
            }
        }
    }

    /// Moves an endpoint to the front of the list.
    pub fn prefer(&self, endpoint: &str) {
        self.endpoints.lock().unwrap().sort_by_key(|known| known != endpoint);
    }

    /// Moves an endpoint to the end of the list.
    pub fn avoid(&self, endpoint: &str) {
        self.endpoints.lock().unwrap().sort_by_key(|known| known == endpoint);
    }

    /// Makes a new connection. If an endpoint stays silent, the next endpoint is soon tried in parallel.
    pub async fn connect(&self, purpose: Purpose) -> Result<Channel, Status> {
        let head_start = Duration::from_millis(if purpose == Purpose::Link { 3000 } else { 250 });
        let mut untried = self.endpoints().into_iter();
        let mut attempts = FuturesUnordered::new();
        let mut failures = Vec::new();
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
                    None => return Err(describe_failures(&failures)),
                },
                () = sleep(head_start), if untried.len() > 0 => {}
            }
        }
    }
}

fn describe_failures(failures: &[(String, Status)]) -> Status {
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
