use clap::Subcommand;
use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};

use crate::error::{Exit, Result};
use crate::limits::{self, Limits};
use crate::output::{Fields, Show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// Add a tenant; an operator then acts in it with --tenant NAME
    Create { name: String },
    /// List the tenants that you may act in
    #[command(visible_alias = "ls")]
    List,
    /// Show a tenant and its settings
    Get { name: Option<String> },
    /// Change what a tenant's users and VMs may do; its admins can set the two timeouts
    Update {
        name: String,
        /// The requests a second of all its users together [default: 100]
        #[arg(long, value_name = "N")]
        rate: Option<u32>,
        /// The private or local ranges that its VMs may reach, such as 192.168.1.0/24; none undoes it
        #[arg(long, value_name = "RANGES", value_delimiter = ',')]
        allow: Option<Vec<String>>,
        /// Put its VMs on this bridge of each host too, and so on the LAN, from their next start; none undoes it
        #[arg(long, value_name = "NAME")]
        bridge: Option<String>,
        /// Its part of the queue's turns, beside other tenants' [default: 1]
        #[arg(long, value_name = "N")]
        weight: Option<u32>,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten)]
        timeouts: limits::Timeouts,
    },
    /// Delete a tenant that has no VM, volume or share left, and its users
    #[command(visible_alias = "rm")]
    Delete { name: String },
}

/// Without the word `none`, which stands for an empty list.
pub fn but_none(mut values: Vec<String>) -> Vec<String> {
    values.retain(|value| !value.trim().eq_ignore_ascii_case("none"));
    values
}

/// With no name, the one that the session acts in.
pub async fn get(session: &Session, tenant: String) -> Result<Tenant> {
    Ok(call!(session.client, TenantServiceClient.get_tenant, GetTenantRequest { tenant }).await?)
}

pub async fn run(command: Command, session @ Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create { name } => {
            output.one(&call!(client, TenantServiceClient.create_tenant, CreateTenantRequest { name }).await?)
        }
        Command::List => {
            output.list(&list!(client, TenantServiceClient.list_tenants, ListTenantsRequest, tenants).await?, "")
        }
        Command::Get { name } => output.one(&get(session, name.unwrap_or_default()).await?),
        Command::Update { name, rate, allow, bridge, weight, limits, timeouts } => {
            let change = UpdateTenantRequest {
                tenant: String::new(),
                requests_per_second: rate,
                allowed_ranges: allow.map(|ranges| Strings { values: but_none(ranges) }),
                bridge: bridge.map(|name| but_none(vec![name]).concat()),
                vm_limits: limits.given(),
                weight,
            };
            let mut changed = None;
            if change != UpdateTenantRequest::default() {
                let request = UpdateTenantRequest { tenant: name.clone(), ..change };
                changed = Some(call!(client, TenantServiceClient.update_tenant, request).await?);
            }
            if let timeouts @ Some(_) = timeouts.given() {
                let within = session.client_in(get(session, name).await?.name)?;
                changed = Some(call!(within, TenantServiceClient.set_timeouts, SetTimeoutsRequest { timeouts }).await?);
            }
            output.one(&changed.ok_or_else(|| {
                Exit::Usage.because("nothing to change; give --allow, --rate, a limit or another flag")
            })?)
        }
        Command::Delete { name } => {
            let Tenant { id, name, .. } = get(session, name).await?;
            output.confirm(&format!("delete the tenant {name}, with its users and their tokens"))?;
            let deleted = call!(client, TenantServiceClient.delete_tenant, DeleteTenantRequest { tenant: id }).await?;
            output.json_or(&deleted, || Ok(()))
        }
    }
}

impl Show for Tenant {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("Your role", self.role().as_str_name().to_lowercase()),
            ("Id", self.id.clone()),
        ]
    }

    fn details(&self) -> Fields {
        let more = vec![
            ("Requests a second", self.requests_per_second.to_string()),
            ("Allowed ranges", self.allowed_ranges.join(", ")),
            ("Bridge", self.bridge.clone()),
            ("Limits of each VM", limits::describe(self.vm_limits)),
            ("Each VM is stopped after", limits::describe_timeouts(self.timeouts)),
            ("Weight in the queue", self.weight.to_string()),
        ];
        [self.row(), more].concat()
    }
}
