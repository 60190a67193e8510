//! `gcloudctl cluster kubeconfig`.

use base64::prelude::{BASE64_STANDARD, Engine};
use gpucloud_api::call;
use gpucloud_api::v1::CreateKubeconfigRequest;
use gpucloud_api::v1::cluster_service_client::ClusterServiceClient;
use serde_json::json;

use crate::error::Result;
use crate::output;
use crate::session::Session;

pub async fn run(Session { client, output, .. }: &Session, cluster: String, ttl_s: Option<u32>) -> Result {
    let issued =
        call!(client, ClusterServiceClient.create_kubeconfig, CreateKubeconfigRequest { cluster, ttl_s }).await?;
    let server = format!("https://{}", client.channel().await?.endpoint());
    let ca = BASE64_STANDARD.encode(&issued.certificate_authority);
    // The token is the cluster's word. As a JSON string it cannot add a key, such as a program for kubectl to run.
    let [name, server, server_name, token] = [&issued.cluster, &server, &issued.tls_server_name, &issued.token]
        .map(|text| json!(text.replace(|c: char| !c.is_ascii_graphic(), "")));
    let file = format!(
        "apiVersion: v1
kind: Config
clusters:
- name: {name}
  cluster:
    server: {server}
    tls-server-name: {server_name}
    certificate-authority-data: {ca}
users:
- name: {name}
  user:
    token: {token}
contexts:
- name: {name}
  context:
    cluster: {name}
    user: {name}
current-context: {name}
"
    );
    output.json_or(&issued, || {
        eprintln!(
            "Save this in a file, and set KUBECONFIG to its path. It works until {}.",
            output::time(issued.expire_time)
        );
        output::write(file.as_bytes())
    })
}
