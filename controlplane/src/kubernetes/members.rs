//! A tenant's users in a cluster that the cloud has made.
//!
//! Each is a service account, since a certificate cannot be revoked and such an account's tokens end with it. Its
//! namespace gives it its rights.

use gpucloud_api::v1::user::Role;
use gpucloud_planner::kubernetes::objects::{Named, TokenRequest};
use gpucloud_state::store::{Cluster, User};
use serde_json::json;

use super::client::{Kube, Outcome};
use crate::leader::Leader;

const USER_LABEL: &str = "gpucloud/user-id";
const RBAC: &str = "rbac.authorization.k8s.io";
const ADMINS: &str = "gpucloud-admins";
const MEMBERS: &str = "gpucloud-members";
const VIEWERS: &str = "gpucloud-viewers";

fn namespace_of(cluster: &Cluster, user: &User) -> Option<&'static str> {
    Some(match user.role_in(&cluster.tenant_id)? {
        Role::Operator | Role::Admin => ADMINS,
        Role::Member if user.id == cluster.owner_id => ADMINS,
        Role::Member => MEMBERS,
        _ => VIEWERS,
    })
}

/// Throughout the cluster, or in one namespace.
async fn bind(kube: &mut Kube, accounts: &str, role: &str, within: Option<&str>) -> Outcome {
    let (kind, collection) = match within {
        Some(namespace) => ("RoleBinding", format!("namespaces/{namespace}/rolebindings")),
        None => ("ClusterRoleBinding", "clusterrolebindings".to_owned()),
    };
    let name = format!("{accounts}:{role}");
    let binding = json!({
        "apiVersion": format!("{RBAC}/v1"),
        "kind": kind,
        "metadata": {"name": name},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
        "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": format!("system:serviceaccounts:{accounts}")}],
    });
    kube.apply(&format!("/apis/{RBAC}/v1/{collection}/{name}"), binding).await
}

async fn grant(kube: &mut Kube, accounts: &str) -> Outcome {
    if accounts == ADMINS {
        return bind(kube, accounts, "cluster-admin", None).await;
    }
    // Kubernetes's own `view` leaves out all that is in no namespace.
    let (name, resources) = ("gpucloud:view", ["nodes", "persistentvolumes", "storageclasses"]);
    let rules =
        json!([{"apiGroups": ["", "storage.k8s.io"], "resources": resources, "verbs": ["get", "list", "watch"]}]);
    let role =
        json!({"apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules});
    kube.apply(&format!("/apis/{RBAC}/v1/clusterroles/{name}"), role).await?;
    bind(kube, accounts, name, None).await?;
    bind(kube, accounts, "view", None).await?;
    if accounts == MEMBERS { bind(kube, accounts, "admin", Some("default")).await } else { Ok(()) }
}

/// Returns a token.
pub async fn admit(kube: &mut Kube, cluster: &Cluster, user: &User, ttl_s: u32) -> Outcome<String> {
    let namespace = namespace_of(cluster, user).unwrap_or(VIEWERS);
    let path = format!("/api/v1/namespaces/{namespace}");
    kube.apply(&path, json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})).await?;
    grant(kube, namespace).await?;
    // A later user may have the same name.
    let name = format!("{}.{}", user.name, user.id.trim_start_matches("user_"));
    let (path, metadata) =
        (format!("{path}/serviceaccounts/{name}"), json!({"name": name, "labels": {USER_LABEL: user.id}}));
    kube.apply(&path, json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).await?;
    let issued: TokenRequest =
        kube.post(&format!("{path}/token"), json!({"spec": {"expirationSeconds": ttl_s}})).await?;
    Ok(issued.status.token)
}

/// Deletes the accounts of those who have left, or have another role now.
pub async fn dismiss_former(leader: &Leader, kube: &mut Kube, cluster: &Cluster) -> Outcome {
    // A list is cut short, and members can make accounts of their own in `default`.
    let query = format!("labelSelector={USER_LABEL}&fieldSelector=metadata.namespace!%3Ddefault");
    for Named { metadata } in kube.list(&format!("/api/v1/serviceaccounts?{query}")).await? {
        let user_id = metadata.labels.get(USER_LABEL).map_or("", String::as_str);
        let due = leader.read(|state| {
            namespace_of(
                state.kubernetes.clusters.require(&cluster.id).ok()?,
                state.access.users.require(user_id).ok()?,
            )
        });
        if due != Some(&metadata.namespace) {
            kube.delete(&format!("/api/v1/namespaces/{}/serviceaccounts/{}", metadata.namespace, metadata.name))
                .await?;
        }
    }
    Ok(())
}
