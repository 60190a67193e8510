//! Users, and their SSH keys.

use gpucloud_api::v1::ssh_key_service_client::SshKeyServiceClient;
use gpucloud_api::v1::user::Role;
use gpucloud_api::v1::user_service_client::UserServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::invalid;
use gpucloud_common::openssh::parse_public_keys;
use tonic::Status;

use super::{Calls, Declared, Update, declare, gone, shouted, tenant, vm};
use crate::job::{Job, Result};
use crate::kind::{Kind, NAME, TEXT};
use crate::object;
use crate::schema::{optional, output, required};
use crate::value::Object;

pub fn ssh_key() -> Declared {
    let key = Kind::Text(|text| match &parse_public_keys(text)?[..] {
        [key] => Ok(key.line.clone()),
        _ => Err(invalid!("there are several keys here; give each a resource of its own")),
    });
    let attributes = vec![
        required("name", NAME, "Unique among the user's.").fixed(),
        required("public_key", key, "The text of a `.pub` file. Its comment does not count.").fixed(),
        output("fingerprint", TEXT, "As `ssh-keygen -l` shows it."),
    ];
    declare(
        ("ssh_key", vm::EXAMPLE),
        "A key that opens all VMs of the provider's user, running ones too.",
        attributes,
        Key,
    )
}

pub fn user() -> Declared {
    let attributes = vec![
        required("name", NAME, "Unique in its tenant.").fixed(),
        optional("role", Kind::Choice(&["viewer", "member", "admin", "operator"]), "What it may do.").or("member"),
    ];
    declare(
        ("user", tenant::EXAMPLE),
        "A person or a program in a tenant. What it owns outlasts it.",
        attributes,
        Member,
    )
}

struct Key;

#[tonic::async_trait(?Send)]
impl Calls for Key {
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let request = AddSshKeyRequest { name: wanted.text("name"), public_key: wanted.text("public_key") };
        match call!(job.client, SshKeyServiceClient.add_ssh_key, request).await? {
            key if key.name == wanted["name"].text() => Ok(object! { "id": key.id }),
            key => Err(Status::already_exists(format!("the user has this key already, by the name {}", key.name))),
        }
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let keys = list!(job.client, SshKeyServiceClient.list_ssh_keys, ListSshKeysRequest, ssh_keys).await?;
        let key = keys.into_iter().find(|it| [&it.id, &it.name].contains(&&meant.text("id"))).ok_or_else(gone)?;
        Ok(object! { "id": key.id, "name": key.name, "public_key": key.public_key, "fingerprint": key.fingerprint })
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        call!(job.client, SshKeyServiceClient.delete_ssh_key, DeleteSshKeyRequest { ssh_key: meant.text("id") })
            .await
            .map(drop)
    }
}

struct Member;

fn role(wanted: &Object) -> i32 {
    Role::from_str_name(&shouted(wanted, "role")).unwrap_or_default().into()
}

#[tonic::async_trait(?Send)]
impl Calls for Member {
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object> {
        let request = AddUserRequest { name: wanted.text("name"), role: role(wanted) };
        Ok(object! { "id": call!(job.client, UserServiceClient.add_user, request).await?.id })
    }

    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object> {
        let users = list!(job.client, UserServiceClient.list_users, ListUsersRequest, users).await?;
        let user = users.into_iter().find(|it| [&it.id, &it.name].contains(&&meant.text("id"))).ok_or_else(gone)?;
        Ok(object! { "role": user.role().as_str_name().to_lowercase(), "id": user.id, "name": user.name })
    }

    async fn update(&self, job: &Job<'_>, Update { new, .. }: &Update<'_>) -> Result {
        let request = UpdateUserRequest { user: new.text("id"), role: role(new) };
        call!(job.client, UserServiceClient.update_user, request).await.map(drop)
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result {
        call!(job.client, UserServiceClient.remove_user, RemoveUserRequest { user: meant.text("id") }).await.map(drop)
    }
}
