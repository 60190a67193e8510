//! Plain types and the rules for input, which the clients and the daemons share. Nothing here knows the API's messages.

pub mod array;
pub mod backup;
pub mod environment;
mod error;
pub mod files;
#[cfg(feature = "grpc")]
mod grpc;
pub mod guest;
pub mod hash;
pub mod ids;
pub mod labels;
pub mod masking;
pub mod money;
pub mod node;
pub mod openssh;
pub mod paths;
pub mod period;
pub mod schedule;
pub mod spec;
pub mod text;
pub mod units;

pub use error::{Invalid, Rejection, RejectionKind};
