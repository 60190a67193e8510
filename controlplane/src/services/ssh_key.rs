use gpucloud_api::timestamp;
use gpucloud_api::v1::ssh_key_service_server::SshKeyService;
use gpucloud_api::v1::{
    AddSshKeyRequest, DeleteSshKeyRequest, DeleteSshKeyResponse, ListSshKeysRequest, ListSshKeysResponse, SshKey,
};
use gpucloud_common::ids::SshKeyId;
use gpucloud_common::openssh::parse_public_keys;
use gpucloud_state::store::command::Action;
use gpucloud_state::{keyring, store};
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, name_or_made_up, paginate};

#[tonic::async_trait]
impl SshKeyService for Api {
    async fn add_ssh_key(&self, request: Request<AddSshKeyRequest>) -> Reply<SshKey> {
        let call = self.call(request)?;
        let [key] = parse_public_keys(&call.message.public_key)?
            .try_into()
            .map_err(|_| Status::invalid_argument("there are several keys here; add them one at a time"))?;
        let entropy = self.core.ambient.entropy();
        let name = name_or_made_up("SSH key", &call.message.name, "key", entropy)?;
        let key = store::SshKey {
            id: SshKeyId::from_entropy(entropy).to_string(),
            name,
            tenant_id: call.tenant().to_owned(),
            owner_id: call.user().to_owned(),
            keyring: if call.caller.is_confined { call.keyring() } else { String::new() },
            public_key: key.line,
            fingerprint: key.fingerprint,
            ..store::SshKey::default()
        };
        let id = call.commit(|_| Ok(Action::AddSshKey(key))).await?;
        call.reply(|state| Ok(state.access.ssh_keys.require(&id).map(view)?))
    }

    async fn list_ssh_keys(&self, request: Request<ListSshKeysRequest>) -> Reply<ListSshKeysResponse> {
        let call = self.call(request)?;
        let keyring = call.keyring();
        call.reply(|state| {
            let from = |first: &str| state.access.ssh_keys.in_scope(&keyring, first).map(view);
            let (ssh_keys, next_page_token) = paginate(&call.message.page, from, |key| key.name.clone());
            Ok(ListSshKeysResponse { ssh_keys, next_page_token })
        })
    }

    async fn delete_ssh_key(&self, request: Request<DeleteSshKeyRequest>) -> Reply<DeleteSshKeyResponse> {
        let call = self.call(request)?;
        let wanted = &call.message.ssh_key;
        let id = call
            .commit(|state| Ok(Action::DeleteSshKey(state.access.ssh_keys.find(&call.keyring(), wanted)?.id.clone())));
        Ok(Response::new(DeleteSshKeyResponse { id: id.await? }))
    }
}

impl<T> Call<T> {
    fn keyring(&self) -> String {
        keyring(self.user(), self.caller.is_confined.then(|| self.tenant()))
    }
}

fn view(key: &store::SshKey) -> SshKey {
    SshKey {
        id: key.id.clone(),
        name: key.name.clone(),
        public_key: key.public_key.clone(),
        fingerprint: key.fingerprint.clone(),
        create_time: Some(timestamp(key.create_time_ms)),
    }
}
