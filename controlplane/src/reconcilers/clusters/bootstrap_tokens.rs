//! Writes and deletes the Secrets that hold kubeadm's bootstrap tokens. A new node joins its cluster with such a token.

use serde_json::{Value, json};

use crate::kubernetes::client::{KubeClient, KubeResult};

const SECRETS_PATH: &str = "/api/v1/namespaces/kube-system/secrets";

pub struct BootstrapToken<'a> {
    pub id: &'a str,
    pub secret: &'a str,
    pub vm_name: &'a str,
    pub expire_time_ms: i64,
}

fn secret_name(token_id: &str) -> String {
    format!("bootstrap-token-{token_id}")
}

fn secret_path(token_id: &str) -> String {
    format!("{SECRETS_PATH}/{}", secret_name(token_id))
}

fn secret_object(token: &BootstrapToken) -> Value {
    let expiration = jiff::Timestamp::from_second(token.expire_time_ms / 1000).unwrap_or_default();
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": secret_name(token.id)},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": {
            "description": format!("for the gpucloud VM {}", token.vm_name),
            "token-id": token.id,
            "token-secret": token.secret,
            "expiration": expiration.to_string(),
            "usage-bootstrap-authentication": "true",
            "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
        },
    })
}

/// Creates the token, or extends it if it exists.
pub async fn put_token(kube: &mut KubeClient, token: &BootstrapToken<'_>) -> KubeResult {
    kube.apply(&secret_path(token.id), secret_object(token)).await
}

pub async fn delete_token(kube: &mut KubeClient, token_id: &str) -> KubeResult {
    kube.delete(&secret_path(token_id)).await
}

/// Fails if the cloud's credential may not create tokens. The check is a dry run, and leaves nothing in the cluster.
pub async fn check_may_put_tokens(kube: &mut KubeClient) -> KubeResult {
    let token = BootstrapToken { id: "dryrun", secret: "0000000000000000", vm_name: "", expire_time_ms: 0 };
    kube.apply(&format!("{}?dryRun=All", secret_path(token.id)), secret_object(&token)).await
}
