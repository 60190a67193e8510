//! The configured provider: its cloud, and what it has learned of that.

use std::cell::RefCell;
use std::time::Duration;

use gpucloud_api::gpu::Catalogue;
use gpucloud_api::v1::cloud_service_client::CloudServiceClient;
use gpucloud_api::v1::cluster_service_client::ClusterServiceClient;
use gpucloud_api::v1::filesystem_service_client::FilesystemServiceClient;
use gpucloud_api::v1::gpu_service_client::GpuServiceClient;
use gpucloud_api::v1::host_service_client::HostServiceClient;
use gpucloud_api::v1::image_service_client::ImageServiceClient;
use gpucloud_api::v1::pool_service_client::PoolServiceClient;
use gpucloud_api::v1::share_service_client::ShareServiceClient;
use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_api::v1::user_service_client::UserServiceClient;
use gpucloud_api::v1::vm_service_client::VmServiceClient;
use gpucloud_api::v1::volume_service_client::VolumeServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{Choices, Client, call, list};
use tonic::Status;

use crate::job::{Result, if_found};
use crate::journal::Journal;
use crate::kind::{Kind, Lexicon, NAME, TEXT, is_id};
use crate::schema::{Schema, optional};
use crate::value::Object;

/// A cloud that is down is reported soon, but an apply outlasts failovers and restarts.
const FIRST_PATIENCE: Duration = Duration::from_secs(8);
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Session {
    pub client: Client,
    /// That of a resource that names none.
    pub tenant: String,
    pub is_operator: bool,
    pub lexicon: RefCell<Lexicon>,
    pub journal: Journal,
}

pub fn schema() -> Schema {
    let token = Kind::Text(|text| text.parse::<gpucloud_client::token::Token>().map(|token| token.reveal()));
    Schema {
        name: "",
        about: "Manages a gpucloud's VMs, storage, Kubernetes clusters, tenants and offers. With no argument it signs in as \
                gcloudctl does: by `GCLOUDCTL_TOKEN`, or else by that program's current context.",
        example: include_str!("../examples/provider.tf"),
        attributes: vec![
            optional("token", token, "An API token, which also says where the cloud is.")
                .sensitive()
                .excludes("config"),
            optional("config", TEXT, "The path of a gcloudctl config, such as a controller's `admin.toml`."),
            optional(
                "endpoint",
                TEXT,
                "Controllers to use in place of the token's, as `HOST:PORT`, separated by commas.",
            ),
            optional("tenant", NAME, "The tenant of the resources that name none. The user's first by default."),
        ],
    }
}

impl Session {
    pub async fn open(config: &Object) -> Result<Self> {
        let given = |name| Some(config.text(name)).filter(|text| !text.is_empty());
        let (token, endpoint, tenant) = (given("token"), given("endpoint"), given("tenant"));
        let (context, _) = Choices { config: given("config").map(Into::into), token, endpoint, tenant }.context()?;
        let client = Client::new(&context)?.with_patience(FIRST_PATIENCE);
        let status = call!(client, CloudServiceClient.get_status, GetStatusRequest {}).await?;
        let client = client.with_patience(PATIENCE);
        let models = list!(client, GpuServiceClient.list_gpu_models, ListGpuModelsRequest, models).await?;
        let lexicon =
            Lexicon { catalogue: Catalogue::with_models(&models), is_complete: true, names: Default::default() };
        Ok(Self {
            client,
            is_operator: status.role() == user::Role::Operator,
            lexicon: lexicon.into(),
            journal: Journal::open(&status.cloud_id, &status.user),
            tenant: status.tenant,
        })
    }

    /// For the tenant of a resource. `None` if that is not known yet, or is an id of nothing.
    pub async fn client_for(&self, object: &Object) -> Result<Option<(Client, String)>> {
        let name = match object["tenant"].text().trim() {
            _ if !object["tenant"].is_known() => None,
            "" => Some(self.tenant.clone()),
            id if is_id(id) => self.learn(&self.client, id).await?,
            name => Some(name.to_owned()),
        };
        name.map(|name| Ok((self.client.clone().in_tenant(Some(&name))?, name))).transpose()
    }

    /// Looks up the names that the meaning of `object` needs.
    pub async fn learn_names(&self, schema: &Schema, object: &Object) -> Result {
        let Some((client, _)) = self.client_for(object).await? else { return Ok(()) };
        for id in schema.inputs().flat_map(|it| it.kind.ids_in(&object[it.name])) {
            self.learn(&client, &id).await?;
        }
        Ok(())
    }

    /// Names never change, so one lookup is enough.
    async fn learn(&self, client: &Client, id: &str) -> Result<Option<String>> {
        if let Some(known) = self.lexicon.borrow().names.get(id) {
            return Ok(Some(known.clone()));
        }
        let name = if_found(name_of(client, id.to_owned()).await)?;
        self.lexicon.borrow_mut().names.extend(name.clone().map(|name| (id.to_owned(), name)));
        Ok(name)
    }

    pub async fn meaning(&self, schema: &Schema, object: &Object) -> Result<Object> {
        self.learn_names(schema, object).await?;
        Ok(schema.meaning(object, &self.lexicon.borrow()).0)
    }

    /// To anyone but an operator, a tenant that is out of reach looks like one that was deleted.
    pub async fn check_reaches(&self, tenant: &str) -> Result {
        let request = GetTenantRequest { tenant: tenant.to_owned() };
        match self.is_operator || if_found(call!(self.client, TenantServiceClient.get_tenant, request).await)?.is_some()
        {
            true => Ok(()),
            false => {
                Err(Status::permission_denied(format!("it is in the tenant {tenant}, which this token does not reach")))
            }
        }
    }
}

async fn name_of(client: &Client, id: String) -> Result<String> {
    let missing = || Status::not_found("");
    Ok(match id.split('_').next().unwrap_or_default() {
        "tenant" => call!(client, TenantServiceClient.get_tenant, GetTenantRequest { tenant: id }).await?.name,
        "vm" => call!(client, VmServiceClient.get_vm, GetVmRequest { vm: id }).await?.name,
        "vol" => call!(client, VolumeServiceClient.get_volume, GetVolumeRequest { volume: id }).await?.name,
        "share" => call!(client, ShareServiceClient.get_share, GetShareRequest { share: id }).await?.name,
        "cluster" => call!(client, ClusterServiceClient.get_cluster, GetClusterRequest { cluster: id }).await?.name,
        "pool" => call!(client, PoolServiceClient.get_pool, GetPoolRequest { pool: id }).await?.name,
        "host" => call!(client, HostServiceClient.get_host, GetHostRequest { host: id }).await?.name,
        "image" => call!(client, ImageServiceClient.get_image, GetImageRequest { image: id }).await?.name,
        "fs" => {
            let all =
                list!(client, FilesystemServiceClient.list_filesystems, ListFilesystemsRequest, filesystems).await?;
            all.into_iter().find(|filesystem| filesystem.id == id).ok_or_else(missing)?.name
        }
        "user" => {
            let users = list!(client, UserServiceClient.list_users, ListUsersRequest, users).await?;
            users.into_iter().find(|user| user.id == id).ok_or_else(missing)?.name
        }
        _ => return Err(missing()),
    })
}
