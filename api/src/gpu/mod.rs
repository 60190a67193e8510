//! GPU models and requests: the catalogue, how a card is identified, and how a request is parsed.

mod catalogue;
mod pci_id;
mod product;
mod request;

pub use catalogue::{Catalogue, ModelEntry, UNKNOWN_MODEL};
pub use pci_id::PciIdentity;
pub use product::products;
pub use request::{MAX_GPUS_PER_VM, parse_counted, parse_request};
