//! A controller's files. Its directory is made whole under another name and then swapped in, so a crash leaves the
//! old controller or the new one, and never a store under another's identity.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use gpucloud_api::link::AddOperatorTokenRequest;
use gpucloud_api::link::node_service_client::NodeServiceClient;
use gpucloud_client::token::Token;
use gpucloud_client::{Context, call};
use gpucloud_common::hash::sha256;
use gpucloud_common::node::NodeKey;
use gpucloud_common::{files, ids, invalid};
use gpucloud_raft::Store;
use gpucloud_state::store::{Member, Record};
use prost::Message;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::genesis::{self, Genesis, Past};
use super::restore_report::restore_report;
use crate::config::{Config, End};
use crate::controller::Controller;
use crate::replicated::ReplicatedState;
use crate::secrets::Identity;
use crate::secrets::key_ring::KeyRing;
use crate::secrets::keys::token_for;

const STORE: &str = "raft.redb";
const SECRETS: &str = "secrets.key";
const MEMBER: &str = "member";
/// An operator's token that the running controller has yet to commit.
const NEW_TOKEN: &str = "new-token";
const MEMBER_FORMAT: u32 = 2;
const CONTEXT_NAME: &str = "admin";
const TEND_INTERVAL: Duration = Duration::from_secs(1);
const LOST_STORE: &str = "If other controllers have a quorum, start this one once with --rejoin, and it copies their \
                          state. If not, `gpucloudd restore` starts from a backup";

pub struct Home {
    /// The controller's own part of the data directory.
    pub directory: PathBuf,
    /// The operator's gcloudctl config.
    pub admin_config: PathBuf,
    /// The CA's certificate, for other clients.
    pub ca_file: PathBuf,
}

impl Home {
    pub fn is_occupied(&self) -> bool {
        [STORE, MEMBER].iter().any(|name| self.directory.join(name).exists())
    }

    pub async fn found(&self, config: &Config, name: &str) -> Result<()> {
        self.settle(genesis::found(config, name)?).await
    }

    /// `pieces` are those of a backup. Returns a report for the operator on what has come back.
    pub async fn restore(&self, config: &Config, name: &str, pieces: Vec<Vec<u8>>, past: Past) -> Result<String> {
        let mut pieces = pieces.into_iter();
        let secrets = KeyRing::new(&pieces.next().unwrap_or_default())?;
        pieces.as_slice().iter().try_for_each(|piece| check_all_is_known(piece))?;
        let state: ReplicatedState = gpucloud_raft::import(&pieces.map(Into::into).collect::<Vec<_>>())?;
        let report = restore_report(&state);
        self.settle(genesis::restore(config, name, state, secrets, past)?).await.map(|()| report)
    }

    /// Makes this controller the only one, with all that its own store holds.
    pub async fn restore_own_store(&self, config: &Config, name: &str, past: Past) -> Result<String> {
        let state: ReplicatedState = self.open_store()?.salvage().await.with_context(|| self.unusable())?;
        let own = self.identity().ok().and_then(|own| state.controller_with_key(own.key.public()).cloned());
        let name = own.filter(|_| name.is_empty()).map_or(name.to_owned(), |own| own.name);
        let report = restore_report(&state);
        self.settle(genesis::restore(config, &name, state, self.secrets()?, past)?).await.map(|()| report)
    }

    /// The key is kept from before the call, so that a second try can use the token that a first one spent.
    pub async fn join(&self, config: &Config, name: &str, token: &Token) -> Result<()> {
        let key_file = self.stage()?.join("key");
        let kept = fs::read(&key_file).ok().and_then(|bytes| NodeKey::from_pkcs8(&bytes).ok());
        let key = kept.unwrap_or_else(NodeKey::generate);
        files::write_private(&key_file, key.pkcs8())?;
        self.swap_in(&genesis::join(config, name, key, token).await?, None).await
    }

    pub async fn rejoin(&self, config: &Config) -> Result<()> {
        self.swap_in(&genesis::rejoin(config, &self.identity()?).await?, None).await
    }

    async fn settle(&self, Genesis { identity, state, token }: Genesis) -> Result<()> {
        self.stage()?;
        self.save_admin_config(&token, Context::default())?;
        self.swap_in(&identity, Some(&state)).await
    }

    fn stage(&self) -> Result<PathBuf> {
        let staged = self.directory.with_extension("new");
        files::create_private_dir(&staged)?;
        Ok(staged)
    }

    async fn swap_in(&self, identity: &Identity, state: Option<&ReplicatedState>) -> Result<()> {
        let staged = self.stage()?;
        let store =
            Store::create(&staged.join(STORE)).with_context(|| format!("cannot write to {}", staged.display()))?;
        if let Some(state) = state {
            store.seed(identity.member.id, state).await?;
        }
        drop(store);
        files::write_private(&staged.join(SECRETS), identity.secrets.bytes())?;
        save_member(&staged, Member { key: identity.key.pkcs8().to_vec(), ..identity.member.clone() })?;
        // Out of the way first, so that nothing ever stages over the controller that is replaced.
        let aside = self.directory.with_extension(format!("replaced-{}", jiff::Timestamp::now().as_millisecond()));
        if self.directory.exists() {
            fs::rename(&staged, &aside)?;
            renameat_with(CWD, &aside, CWD, &self.directory, RenameFlags::EXCHANGE)?;
            tracing::info!("the controller's earlier files are kept in {}", aside.display());
        } else {
            fs::rename(&staged, &self.directory)?;
        }
        File::open(self.directory.with_file_name("."))?.sync_all()?;
        Ok(files::if_present(fs::remove_file(self.directory.join("key"))).map(drop)?)
    }

    fn secrets(&self) -> Result<KeyRing> {
        let path = self.directory.join(SECRETS);
        let read = || KeyRing::new(&fs::read(&path)?);
        read().with_context(|| format!("cannot read the cloud's secrets key {}", path.display()))
    }

    pub fn identity(&self) -> Result<Identity> {
        let path = self.directory.join(MEMBER);
        let read = || {
            let member = Member::decode(fs::read(&path)?.as_slice())?;
            let format = member.format;
            ensure!(format <= MEMBER_FORMAT, "it has format {format}; run the newer release that wrote it");
            Ok((NodeKey::from_pkcs8(&member.key)?, member))
        };
        let (key, member) = read().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Identity { member, key, secrets: self.secrets()? })
    }

    fn unusable(&self) -> String {
        format!("cannot use the controller's store {}", self.directory.join(STORE).display())
    }

    fn open_store(&self) -> Result<Store> {
        Store::open(&self.directory.join(STORE)).map_err(|error| match error.kind() {
            ErrorKind::InvalidData | ErrorKind::NotFound => anyhow!("{}: {error}. {LOST_STORE}", self.unusable()),
            _ => anyhow!("{}: {error}", self.unusable()),
        })
    }

    pub async fn start(&self, config: Config) -> Result<Controller> {
        let member_file = self.directory.join(MEMBER);
        if !member_file.exists() {
            // This refuses a store of an unreleased format, which had no such file, with that cause.
            self.open_store()?.salvage::<ReplicatedState>().await.with_context(|| self.unusable())?;
            bail!("{} is missing. {LOST_STORE}", member_file.display());
        }
        let identity = self.identity()?;
        if !identity.member.locked_out.is_empty() {
            bail!("{}", identity.member.locked_out);
        }
        let controller =
            Controller::start(config, identity, self.open_store()?).await.with_context(|| self.unusable())?;
        files::write_private(&self.ca_file, controller.core.keys().authority.pem())?;
        self.note_changes(&controller)?;
        Ok(controller)
    }

    /// [`Controller::run`], while keeping the files up to date.
    pub async fn run(&self, controller: &Controller) -> End {
        let tend = async {
            let mut addresses = controller.core.peers.addresses.subscribe();
            let mut keys = controller.core.keys.subscribe();
            let mut is_behind = true;
            loop {
                let changed = async {
                    tokio::select! { _ = addresses.changed() => {} _ = keys.changed() => {} }
                };
                is_behind |= tokio::time::timeout(TEND_INTERVAL, changed).await.is_ok();
                let noted = if is_behind { self.note_changes(controller) } else { Ok(()) };
                is_behind = noted.is_err();
                if let Err(error) = noted.and(self.commit_new_token(controller).await) {
                    tracing::warn!("{error:#}");
                }
            }
        };
        let end = tokio::select! {
            end = controller.run() => end,
            never = tend => never,
        };
        if let (End::LockedOut(cause), Ok(Identity { member, .. })) = (&end, self.identity()) {
            // The others would tell it again.
            save_member(&self.directory, Member { locked_out: cause.clone(), ..member }).ok();
        }
        end
    }

    /// Saves the controllers' addresses and the cloud's keys. The operator's config follows both.
    fn note_changes(&self, controller: &Controller) -> Result<()> {
        let (peers, keys) = (&controller.core.peers, controller.core.keys());
        let saved = self.identity()?.member;
        if saved.earlier_keys != keys.member.earlier_keys {
            files::write_private(&self.directory.join(SECRETS), keys.secrets.bytes())?;
            files::write_private(&self.ca_file, keys.authority.pem())?;
        }
        let Member { ca_certificate, sealed_ca_key, earlier_keys, .. } = keys.member.clone();
        let addresses = peers.addresses.borrow().clone();
        let member = Member { addresses, ca_certificate, sealed_ca_key, earlier_keys, ..saved.clone() };
        if member != saved {
            save_member(&self.directory, member.clone())?;
        }
        let Ok(context) = gpucloud_client::Config::load_context(&self.admin_config) else { return Ok(()) };
        let Ok(old) = context.token.parse::<Token>() else { return Ok(()) };
        let new = token_for(&member, peers.endpoints(), old.secret.clone());
        if old.cloud_pin() == new.cloud_pin() && old != new {
            self.save_admin_config(&new, context)?;
        }
        Ok(())
    }

    fn save_admin_config(&self, token: &Token, context: Context) -> Result<()> {
        Ok(gpucloud_client::Config::single(CONTEXT_NAME, Context { token: token.reveal(), ..context })
            .save(&self.admin_config)?)
    }

    /// Writes a new token to the operator's config. It works once the controller has taken it up.
    pub fn request_operator_token(&self, replaces_all: bool) -> Result<Token> {
        let member = self.identity()?.member;
        let secret = ids::random::<32>();
        let mut addresses: Vec<_> = member.addresses.clone().into_iter().collect();
        addresses.sort_by_key(|(other, _)| *other != member.id);
        let endpoints = addresses.into_iter().map(|(_, address)| address).collect();
        let request =
            AddOperatorTokenRequest { secret_sha256: sha256(&secret), replaces_all, controller_number: member.id };
        let token = token_for(&member, endpoints, secret.into());
        self.save_admin_config(&token, Context::default())?;
        files::write_private(&self.directory.join(NEW_TOKEN), request.encode_to_vec())?;
        Ok(token)
    }

    pub fn has_new_token(&self) -> bool {
        self.directory.join(NEW_TOKEN).exists()
    }

    pub async fn commit_new_token(&self, controller: &Controller) -> Result<()> {
        let path = self.directory.join(NEW_TOKEN);
        let Some(bytes) = files::if_present(fs::read(&path))? else { return Ok(()) };
        let (client, request) = (controller.own_client(), AddOperatorTokenRequest::decode(bytes.as_slice())?);
        let added = call!(client, NodeServiceClient.add_operator_token, request).await;
        added.map_err(|cause| anyhow!("the new operator's token does not work yet: {}", cause.message()))?;
        // Another may have been asked for meanwhile.
        if fs::read(&path).is_ok_and(|now| now == bytes) {
            fs::remove_file(path)?;
        }
        Ok(())
    }
}

fn save_member(directory: &Path, member: Member) -> Result<()> {
    Ok(files::write_private(&directory.join(MEMBER), Member { format: MEMBER_FORMAT, ..member }.encode_to_vec())?)
}

/// Decoding drops the fields and the kinds of record that a newer release has added, and the record then shrinks.
///
/// The format number in a backup's header cannot tell, because gcloudctl writes it, and may be older than the controller.
fn check_all_is_known(mut records: &[u8]) -> Result<()> {
    while !records.is_empty() {
        let stored_bytes = prost::decode_length_delimiter(records)?;
        let known_bytes = Record::decode_length_delimited(&mut records)?.encoded_len();
        ensure!(
            known_bytes >= stored_bytes,
            invalid!(
                "a newer release made this backup, and this release would drop part of it; restore it with the newer release"
            )
        );
    }
    Ok(())
}
