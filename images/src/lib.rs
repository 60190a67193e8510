//! Guest images: recipes, the builder that runs them, and a cache of what it built, addressed by content.

mod builder;
mod cache;
mod incoming;
mod recipe;
mod tools;

pub use builder::Prompting;
pub use cache::Cache;
pub use incoming::{PartialBlob, digest_of};
pub use recipe::{Recipe, built_in_manifests};
pub use tools::{find_program, require_program};
