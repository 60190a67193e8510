//! `gcloudctl cluster kubeconfig`, which prints the user's credentials for kubectl.

use gpucloud_api::v1::CreateKubeconfigRequest;
use gpucloud_api::v1::cluster_service_client::ClusterServiceClient;
use gpucloud_client::call;

use crate::error::Result;
use crate::output;
use crate::session::Session;

pub async fn run(Session { client, output, .. }: &Session, cluster: String, ttl_s: Option<u32>) -> Result {
    let issued =
        call!(client, ClusterServiceClient.create_kubeconfig, CreateKubeconfigRequest { cluster, ttl_s }).await?;
    let file = issued.file(client.channel().await?.endpoint());
    output.print_json_or(&issued, || {
        eprintln!(
            "Save this output in a file, and set KUBECONFIG to the file's path. The kubeconfig works until {}.",
            output::format_time(issued.expire_time)
        );
        output::write(file.as_bytes())
    })
}
