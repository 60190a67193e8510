//! Handlers for who may do what: tenants, users, API tokens, SSH keys, secrets and quotas.

mod quota;
mod secret;
mod ssh_key;
mod tenant;
mod token;
mod user;
