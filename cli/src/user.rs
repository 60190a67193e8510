use clap::{Subcommand, ValueEnum};
use gpucloud_api::v1::user_service_client::UserServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};

use crate::error::Result;
use crate::output::{Fields, Show};
use crate::session::Session;

#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    /// Runs the cloud, and is an admin of every tenant
    Operator = user::Role::Operator as isize,
    /// Manages the tenant's users, and all that is in it
    Admin = user::Role::Admin as isize,
    /// Sees all that is in the tenant, and changes its own
    Member = user::Role::Member as isize,
    /// Sees all that is in the tenant
    Viewer = user::Role::Viewer as isize,
}

#[derive(Subcommand)]
pub enum Command {
    /// Add a user to the tenant; `token create --user NAME` then lets it in
    #[command(visible_alias = "create")]
    Add {
        name: String,
        #[arg(long, default_value = "member", ignore_case = true)]
        role: Role,
    },
    /// List the tenant's users
    #[command(visible_alias = "ls")]
    List,
    /// Change a user's role
    Update {
        user: String,
        #[arg(long, ignore_case = true)]
        role: Role,
    },
    /// Take a user out of the tenant and out of its running VMs; what it owned stays
    #[command(visible_aliases = ["rm", "delete"])]
    Remove { user: String },
    /// List the VMs, volumes, shares and clusters of removed users
    Leftovers,
    /// Make a user the owner of a VM, a volume, a share or a cluster
    Give {
        user: String,
        #[arg(value_parser = ["vm", "volume", "share", "cluster"])]
        kind: String,
        name: String,
    },
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    let leftovers = || list!(client, UserServiceClient.list_leftovers, ListLeftoversRequest, leftovers);
    match command {
        Command::Add { name, role } => {
            let user = call!(client, UserServiceClient.add_user, AddUserRequest { name, role: role as i32 }).await?;
            if !user.other_tenants.is_empty() {
                eprintln!(
                    "This is the same {} as in {}, with the same tokens.",
                    user.name,
                    user.other_tenants.join(", ")
                );
            }
            output.one(&user)
        }
        Command::List => {
            let users = list!(client, UserServiceClient.list_users, ListUsersRequest, users).await?;
            output.list(&users, "This tenant has no user. Add one: gcloudctl user add NAME")
        }
        Command::Update { user, role } => {
            let request = UpdateUserRequest { user, role: role as i32 };
            output.one(&call!(client, UserServiceClient.update_user, request).await?)
        }
        Command::Remove { user } => {
            output.confirm(&format!("remove the user {user}, and end its access"))?;
            let removed = call!(client, UserServiceClient.remove_user, RemoveUserRequest { user }).await?;
            // An admin that has removed itself may no longer ask.
            if let Ok(count @ 1..) = leftovers().await.map(|left| left.len()) {
                eprintln!("Left without an owner: {count}. `gcloudctl user leftovers` lists them.");
            }
            output.json_or(&removed, || Ok(()))
        }
        Command::Leftovers => output.list(&leftovers().await?, "No removed user has left anything."),
        Command::Give { user, kind, name } => {
            let request = SetOwnerRequest { kind, object: name, user };
            output.one(&call!(client, UserServiceClient.set_owner, request).await?)
        }
    }
}

impl Show for User {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("Role", self.role().as_str_name().to_lowercase()),
            ("Tenant", self.tenant.clone()),
            ("Id", self.id.clone()),
        ]
    }
}

impl Show for Possession {
    fn row(&self) -> Fields {
        vec![("Kind", self.kind.clone()), ("Name", self.name.clone()), ("Owner", self.owner.clone())]
    }
}
