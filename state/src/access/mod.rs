//! Tenants, their users, and what users sign in with.

pub(crate) mod commands;
pub(crate) mod ownership;
pub(crate) mod receipts;
pub(crate) mod ssh_key;
pub(crate) mod tenant;
pub(crate) mod token;
pub(crate) mod user;

use std::collections::BTreeMap;

use gpucloud_common::ids::TokenId;
use receipts::Receipts;
use user::UserTable;

use crate::Table;
use crate::store::{ApiToken, SshKey, Tenant};

#[derive(Default)]
pub struct Access {
    pub tenants: Table<Tenant>,
    pub users: UserTable,
    pub tokens: Table<ApiToken>,
    pub ssh_keys: Table<SshKey>,
    pub receipts: Receipts,
    /// By their secrets' hashes.
    pub(crate) token_ids: BTreeMap<Vec<u8>, TokenId>,
}
