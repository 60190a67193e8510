//! The controller. It serves the API, keeps the replicated state, and while it leads, acts on that state.
//!
//! A call passes through `server` to one of the `services`, which commits a command through `leader`. The `reconcilers`
//! read the state, ask the planner what to do, and commit that. A folder uses only those that come before it in this
//! list: `secrets`, `peers`, `hosts`, `leader`, `kubernetes`, `reconcilers`, `services`, `server`, `setup`.

mod config;
mod controller;
mod hosts;
mod kubernetes;
mod leader;
mod peers;
mod reconcilers;
mod replicated;
mod secrets;
mod server;
mod services;
mod setup;
mod webhook;

pub use gpucloud_raft::{Standing, Store};

pub use crate::config::{Ambient, Config, End, System};
pub use crate::controller::Controller;
pub use crate::secrets::Identity;
pub use crate::server::public_tls::PublicCertificate;
pub use crate::setup::genesis;
pub use crate::setup::home::Home;
