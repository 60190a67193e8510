//! Offers the GPUs to the kubelet, and hands each to containerd by its name in CDI.
//!
//! The messages are those of Kubernetes's deviceplugin/v1beta1.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use gpucloud_agent::Gpus;
use gpucloud_agent::cluster::Node;
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Builder;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;

use super::grpc::{self, Answer, Handler};
use crate::cdi;

const DIRECTORY: &str = "/var/lib/kubelet/device-plugins";
const SOCKET: &str = "gpucloud.sock";
const POLL: Duration = Duration::from_millis(500);

#[derive(Message)]
struct Registration {
    #[prost(string, tag = "1")]
    version: String,
    #[prost(string, tag = "2")]
    socket: String,
    #[prost(string, tag = "3")]
    resource: String,
}

#[derive(Message)]
struct Options {
    #[prost(bool, tag = "2")]
    has_preferences: bool,
}

/// Each request and reply that has only a list: of devices, or of one item for each container.
#[derive(Message)]
struct List<T: Message + Default + Debug> {
    #[prost(message, repeated, tag = "1")]
    items: Vec<T>,
}

#[derive(Message)]
struct Device {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    health: String,
}

/// Those that a container gets. In a request for a preference they are the free ones, and the other fields are set.
#[derive(Message)]
struct Ids {
    #[prost(string, repeated, tag = "1")]
    ids: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    required: Vec<String>,
    #[prost(int32, tag = "3")]
    wanted: i32,
}

#[derive(Message)]
struct Allocation {
    #[prost(message, repeated, tag = "5")]
    cdi_devices: Vec<CdiDevice>,
}

#[derive(Message)]
struct CdiDevice {
    #[prost(string, tag = "1")]
    name: String,
}

/// A device's id is its card's number, and that of its replica.
fn card_of(id: &str) -> &str {
    id.split('-').next().unwrap_or_default()
}

/// Different cards while there are any, and of those the least shared.
fn prefer(Ids { ids: mut free, required: mut chosen, wanted }: Ids) -> Ids {
    free.retain(|id| !chosen.contains(id));
    free.sort();
    while chosen.len() < wanted.try_into().unwrap_or(0) && !free.is_empty() {
        let on_card = |ids: &[String], id: &str| ids.iter().filter(|other| card_of(other) == card_of(id)).count();
        let rank = |at: &usize| (on_card(&chosen, &free[*at]), Reverse(on_card(&free, &free[*at])));
        chosen.push(free.remove((0..free.len()).min_by_key(rank).unwrap_or(0)));
    }
    Ids { ids: chosen, ..Ids::default() }
}

fn for_each_container<T: Message + Default + Debug>(request: &[u8], answer: impl Fn(Ids) -> T) -> Answer {
    let containers = List::<Ids>::decode(request).unwrap_or_default().items;
    Answer::Once(List { items: containers.into_iter().map(answer).collect() }.encode_to_vec())
}

/// Calls `registered` each time that a kubelet has taken it up.
pub fn serve(gpus: &Gpus, node: &Node, registered: &dyn Fn()) -> io::Result<()> {
    let (kind, cards) = match gpus.driver {
        _ if gpus.count == 0 => (cdi::EMULATED.to_owned(), cdi::write_emulated()?),
        Some(driver) => (cdi::kind(driver), gpus.count),
        None => return Err(io::Error::other("its image has no driver; with a GPU Operator, give --no-device-plugin")),
    };
    let replicas = node.replicas;
    let handler = move |method: &str, request: &[u8]| match method {
        "GetDevicePluginOptions" => Answer::Once(Options { has_preferences: true }.encode_to_vec()),
        "ListAndWatch" => {
            let ids = (0..cards).flat_map(|card| (0..replicas).map(move |replica| format!("{card}-{replica}")));
            Answer::Lasting(
                List { items: ids.map(|id| Device { id, health: "Healthy".into() }).collect() }.encode_to_vec(),
            )
        }
        "GetPreferredAllocation" => for_each_container(request, prefer),
        "Allocate" => for_each_container(request, |given| {
            let cards = BTreeSet::from_iter(given.ids.iter().map(|id| card_of(id)));
            Allocation { cdi_devices: cards.iter().map(|card| CdiDevice { name: format!("{kind}={card}") }).collect() }
        }),
        _ => Answer::Unimplemented,
    };
    let (runtime, handler) = (Builder::new_current_thread().enable_all().build()?, Rc::new(handler));
    loop {
        LocalSet::new().block_on(&runtime, serve_one_kubelet(&node.resource, handler.clone(), registered))?;
    }
}

/// Returns once another has started, which removes all plugins' sockets. It could also find ours by itself, in
/// `plugins_registry`, but would then send an `:authority` that h2 refuses.
async fn serve_one_kubelet(resource: &str, handler: Handler, registered: &dyn Fn()) -> io::Result<()> {
    let kubelet = loop {
        match UnixStream::connect(Path::new(DIRECTORY).join("kubelet.sock")).await {
            Ok(kubelet) => break kubelet,
            Err(_) => sleep(POLL).await,
        }
    };
    let own = Path::new(DIRECTORY).join(SOCKET);
    fs::remove_file(&own).ok();
    spawn_local(grpc::serve(UnixListener::bind(&own)?, handler));
    let registration = Registration { version: "v1beta1".into(), socket: SOCKET.into(), resource: resource.into() };
    grpc::call(kubelet, "/v1beta1.Registration/Register", &registration.encode_to_vec())
        .await
        .map_err(io::Error::other)?;
    registered();
    while own.exists() {
        sleep(POLL).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_share_a_card_only_once_no_other_is_less_used() {
        let choose = |free: &str, required: &str, wanted| {
            let [ids, required] = [free, required].map(|ids| ids.split_whitespace().map(String::from).collect());
            prefer(Ids { ids, required, wanted }).ids.join(" ")
        };
        assert_eq!(choose("0-1 1-0 1-1", "", 1), "1-0");
        assert_eq!(choose("0-0 0-1 0-2 1-2", "", 2), "0-0 1-2");
        assert_eq!(choose("0-0 0-1 1-0", "0-1", 3), "0-1 1-0 0-0");
    }
}
