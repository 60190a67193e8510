//! The gRPC handlers. They check input and record intent; the gate has checked the caller's role already.

mod billing;
mod call;
mod circuit;
mod cloud;
mod cluster;
mod cluster_view;
mod controller;
mod earnings;
mod event;
mod filesystem;
pub mod gate;
mod gpu;
mod host;
mod image;
mod job;
mod join_token;
pub mod lease;
mod link;
mod link_input;
mod node;
mod node_pool;
mod offer;
mod offer_view;
mod peer;
mod pool;
mod quota;
mod share;
mod ssh_key;
mod statement;
mod storage;
mod tenant;
mod token;
mod upload;
mod user;
mod visibility;
mod vm;
mod vm_create;
mod vm_driver;
mod vm_image;
mod vm_node;
mod vm_sizes;
mod vm_spec;
mod vm_view;
mod volume;
mod webhook;

use std::sync::Arc;

use gpucloud_api::link::link_service_server::LinkServiceServer;
use gpucloud_api::link::node_service_server::NodeServiceServer;
use gpucloud_api::link::peer_service_server::PeerServiceServer;
use gpucloud_api::v1::billing_service_server::BillingServiceServer;
use gpucloud_api::v1::circuit_service_server::CircuitServiceServer;
use gpucloud_api::v1::cloud_service_server::CloudServiceServer;
use gpucloud_api::v1::cluster_service_server::ClusterServiceServer;
use gpucloud_api::v1::controller_service_server::ControllerServiceServer;
use gpucloud_api::v1::event_service_server::EventServiceServer;
use gpucloud_api::v1::filesystem_service_server::FilesystemServiceServer;
use gpucloud_api::v1::gpu_service_server::GpuServiceServer;
use gpucloud_api::v1::host_service_server::HostServiceServer;
use gpucloud_api::v1::image_service_server::ImageServiceServer;
use gpucloud_api::v1::job_service_server::JobServiceServer;
use gpucloud_api::v1::join_token_service_server::JoinTokenServiceServer;
use gpucloud_api::v1::node_pool_service_server::NodePoolServiceServer;
use gpucloud_api::v1::offer_service_server::OfferServiceServer;
use gpucloud_api::v1::pool_service_server::PoolServiceServer;
use gpucloud_api::v1::quota_service_server::QuotaServiceServer;
use gpucloud_api::v1::share_service_server::ShareServiceServer;
use gpucloud_api::v1::ssh_key_service_server::SshKeyServiceServer;
use gpucloud_api::v1::tenant_service_server::TenantServiceServer;
use gpucloud_api::v1::token_service_server::TokenServiceServer;
use gpucloud_api::v1::user_service_server::UserServiceServer;
use gpucloud_api::v1::vm_service_server::VmServiceServer;
use gpucloud_api::v1::volume_service_server::VolumeServiceServer;
use gpucloud_api::v1::webhook_service_server::WebhookServiceServer;
use tonic::service::Routes;

use crate::leader::Core;

/// Well above a full message with the largest command at its end.
const MAX_RAFT_MESSAGE_BYTES: usize = 16 << 20;

#[derive(Clone)]
struct Api {
    core: Arc<Core>,
}

pub fn routes(core: Arc<Core>) -> anyhow::Result<Routes> {
    let api = Api { core };
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(gpucloud_api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    // Every call is refused while there is no leader, so a health check that gets through is rightly SERVING.
    let (_, health) = tonic_health::server::health_reporter();
    Ok(Routes::new(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(CloudServiceServer::new(api.clone()))
        .add_service(ControllerServiceServer::new(api.clone()))
        .add_service(JoinTokenServiceServer::new(api.clone()))
        .add_service(NodeServiceServer::new(api.clone()))
        .add_service(PeerServiceServer::new(api.clone()).max_decoding_message_size(MAX_RAFT_MESSAGE_BYTES))
        .add_service(GpuServiceServer::new(api.clone()))
        .add_service(HostServiceServer::new(api.clone()))
        .add_service(SshKeyServiceServer::new(api.clone()))
        .add_service(TenantServiceServer::new(api.clone()))
        .add_service(UserServiceServer::new(api.clone()))
        .add_service(TokenServiceServer::new(api.clone()))
        .add_service(EventServiceServer::new(api.clone()))
        .add_service(VmServiceServer::new(api.clone()))
        .add_service(ImageServiceServer::new(api.clone()))
        .add_service(JobServiceServer::new(api.clone()))
        .add_service(ClusterServiceServer::new(api.clone()))
        .add_service(NodePoolServiceServer::new(api.clone()))
        .add_service(VolumeServiceServer::new(api.clone()))
        .add_service(ShareServiceServer::new(api.clone()))
        .add_service(FilesystemServiceServer::new(api.clone()))
        .add_service(QuotaServiceServer::new(api.clone()))
        .add_service(CircuitServiceServer::new(api.clone()))
        .add_service(PoolServiceServer::new(api.clone()))
        .add_service(OfferServiceServer::new(api.clone()))
        .add_service(BillingServiceServer::new(api.clone()))
        .add_service(WebhookServiceServer::new(api.clone()))
        .add_service(LinkServiceServer::new(api)))
}
