//! The configured provider: its arguments, its connection to the cloud, and the names of ids that it has looked up.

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
use gpucloud_client::{Client, ClientOptions, call, list};
use tonic::Status;

use crate::journal::HistoryBuffer;
use crate::kind::{Kind, NAME, Resolver, TEXT, is_id};
use crate::operation::{Result, ignore_not_found};
use crate::schema::{Schema, optional};
use crate::value::Object;

/// How long the first call is retried. It is short, so that a cloud that is down is reported soon.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// How long later calls are retried, so that an apply survives controller failovers and restarts.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Session {
    pub client: Client,
    /// The tenant of resources that name no tenant.
    pub tenant: String,
    pub is_operator: bool,
    pub resolver: RefCell<Resolver>,
    pub journal: HistoryBuffer,
}

pub fn schema() -> Schema {
    let token = Kind::Text(|text| text.parse::<gpucloud_client::token::Token>().map(|token| token.reveal()));
    Schema {
        name: "",
        description: "Manages the VMs, storage, Kubernetes clusters, tenants and offers of a gpucloud. Without \
                      arguments, the provider signs in as gcloudctl does: with `GCLOUDCTL_TOKEN`, or else with \
                      gcloudctl's current context.",
        example: include_str!("../examples/provider.tf"),
        attributes: vec![
            optional("token", token, "An API token, which also holds the cloud's addresses.")
                .sensitive()
                .excludes("config"),
            optional("config", TEXT, "The path of a gcloudctl config, such as a controller's `admin.toml`."),
            optional(
                "endpoint",
                TEXT,
                "The controllers to connect to instead of those in the token, as `HOST:PORT`, separated by commas.",
            ),
            optional(
                "tenant",
                NAME,
                "The tenant of resources that name no tenant. Defaults to the user's first tenant.",
            ),
        ],
    }
}

impl Session {
    pub async fn open(config: &Object) -> Result<Self> {
        let given = |name| Some(config.text(name)).filter(|text| !text.is_empty());
        let choices = ClientOptions {
            config: given("config").map(Into::into),
            token: given("token"),
            endpoint: given("endpoint"),
            tenant: given("tenant"),
        };
        let (context, _) = choices.context()?;
        let client = Client::new(&context)?.with_retry_window(CONNECT_TIMEOUT);
        let status = call!(client, CloudServiceClient.get_status, GetStatusRequest {}).await?;
        let client = client.with_retry_window(RETRY_TIMEOUT);
        let models = list!(client, GpuServiceClient.list_gpu_models, ListGpuModelsRequest, models).await?;
        let resolver =
            Resolver { catalogue: Catalogue::with_models(&models), is_complete: true, names: Default::default() };
        Ok(Self {
            client,
            is_operator: status.role() == user::Role::Operator,
            resolver: resolver.into(),
            journal: HistoryBuffer::open(&status.cloud_id, &status.user),
            tenant: status.tenant,
        })
    }

    /// Returns a client for the resource's tenant, with that tenant's name. Returns `None` if the tenant is not known
    /// yet, or is an id that names no tenant.
    pub async fn client_for(&self, object: &Object) -> Result<Option<(Client, String)>> {
        let name = match object["tenant"].text().trim() {
            _ if !object["tenant"].is_known() => None,
            "" => Some(self.tenant.clone()),
            id if is_id(id) => self.look_up_name(&self.client, id).await?,
            name => Some(name.to_owned()),
        };
        let Some(name) = name else { return Ok(None) };
        Ok(Some((self.client.clone().in_tenant(Some(&name))?, name)))
    }

    /// Looks up the names of the ids in `object`, so that it can be normalized.
    pub async fn look_up_names(&self, schema: &Schema, object: &Object) -> Result {
        let Some((client, _)) = self.client_for(object).await? else { return Ok(()) };
        for id in schema.inputs().flat_map(|attribute| attribute.kind.ids_in(&object[attribute.name])) {
            self.look_up_name(&client, &id).await?;
        }
        Ok(())
    }

    /// Returns the name behind an id. Names never change, so each id is looked up only once.
    async fn look_up_name(&self, client: &Client, id: &str) -> Result<Option<String>> {
        if let Some(known) = self.resolver.borrow().names.get(id) {
            return Ok(Some(known.clone()));
        }
        let name = ignore_not_found(fetch_name(client, id.to_owned()).await)?;
        if let Some(name) = &name {
            self.resolver.borrow_mut().names.insert(id.to_owned(), name.clone());
        }
        Ok(name)
    }

    pub async fn normalize(&self, schema: &Schema, object: &Object) -> Result<Object> {
        self.look_up_names(schema, object).await?;
        Ok(schema.normalize(object, &self.resolver.borrow()).0)
    }

    /// Fails if the token has no access to the tenant. To anyone but an operator, such a tenant looks deleted, and its
    /// resources would be dropped from the state.
    pub async fn check_tenant_access(&self, tenant: &str) -> Result {
        let request = GetTenantRequest { tenant: tenant.to_owned() };
        if self.is_operator
            || ignore_not_found(call!(self.client, TenantServiceClient.get_tenant, request).await)?.is_some()
        {
            return Ok(());
        }
        Err(Status::permission_denied(format!(
            "the resource is in the tenant {tenant}, which this token does not reach; use a token of that tenant"
        )))
    }
}

async fn fetch_name(client: &Client, id: String) -> Result<String> {
    let missing = || Status::not_found("");
    Ok(match id.split('_').next().unwrap_or_default() {
        "tenant" => call!(client, TenantServiceClient.get_tenant, GetTenantRequest { tenant: id }).await?.name,
        "vm" => call!(client, VmServiceClient.get_vm, GetVmRequest { vm: id, estimate_start: false }).await?.name,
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
