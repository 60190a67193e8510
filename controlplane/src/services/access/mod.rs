//! Handlers for who may do what: tenants, users, API tokens, SSH keys and quotas.

mod quota;
mod ssh_key;
mod tenant;
mod token;
mod user;
