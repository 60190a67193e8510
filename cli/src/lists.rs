//! What the `list` commands share: `--all-tenants`, the order of names, and the filters for VMs and jobs.

use clap::{Arg, ArgAction, ArgMatches};
use gpucloud_api::v1::ListTenantsRequest;
use gpucloud_api::v1::tenant_service_client::TenantServiceClient;
use gpucloud_api::v1::user::Role;
use gpucloud_client::{Client, list};
use gpucloud_common::invalid;
use gpucloud_common::text::{natural_sort_key, quoted};
use serde::{Serialize, Serializer};
use tonic::Status;

use crate::error::{Exit, Result};
use crate::output::{Fields, Show};
use crate::session::Session;

const ALL_TENANTS: &str = "all-tenants";

/// Adds `--all-tenants` to every command that lists something in the cloud.
pub fn add_all_tenants_flag(command: clap::Command) -> clap::Command {
    let flag = Arg::new(ALL_TENANTS).long(ALL_TENANTS).short('A').action(ArgAction::SetTrue).conflicts_with("tenant");
    match command.get_name() {
        "list" => command.arg(flag.help("Cover all tenants in this list; operators only")),
        "context" | "ssh-key" => command,
        _ => command.mut_subcommands(add_all_tenants_flag),
    }
}

pub fn has_all_tenants_flag(matches: &ArgMatches) -> bool {
    match matches.subcommand() {
        Some((_, inner)) => has_all_tenants_flag(inner),
        None => matches!(matches.try_get_one(ALL_TENANTS), Ok(Some(true))),
    }
}

/// An item of a list that covers all tenants.
struct InTenant<T> {
    tenant: String,
    item: T,
}

impl<T: Serialize> Serialize for InTenant<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut json = serde_json::to_value(&self.item).map_err(serde::ser::Error::custom)?;
        json["tenant"] = self.tenant.clone().into();
        json.serialize(serializer)
    }
}

impl<T: Show> Show for InTenant<T> {
    fn row(&self) -> Fields {
        let others = self.item.row().into_iter().filter(|(label, _)| *label != "Tenant");
        [("Tenant", self.tenant.clone())].into_iter().chain(others).collect()
    }
}

fn sorted_by_name<T: Show>(mut items: Vec<T>) -> Vec<T> {
    items.sort_by_cached_key(|item| {
        item.row().iter().find(|(label, _)| *label == "Name").map(|(_, name)| natural_sort_key(name))
    });
    items
}

impl Session {
    /// Prints a list of things that belong to a tenant. With `--all-tenants`, `fetch` is called for each tenant.
    pub async fn print_tenants_list<T: Show>(
        &self,
        if_empty: &str,
        fetch: impl AsyncFn(&Client) -> std::result::Result<Vec<T>, Status>,
    ) -> Result {
        if !self.all_tenants {
            return self.output.print_list(&sorted_by_name(fetch(&self.client).await?), if_empty);
        }
        let tenants = list!(self.client, TenantServiceClient.list_tenants, ListTenantsRequest, tenants).await?;
        if tenants.iter().any(|tenant| tenant.role() != Role::Operator) {
            return Err(Exit::Denied.because("only an operator can give --all-tenants; use --tenant NAME"));
        }
        let mut all = Vec::new();
        for tenant in tenants {
            let items = sorted_by_name(fetch(&self.client_in(tenant.name.clone())?).await?);
            all.extend(items.into_iter().map(|item| InTenant { tenant: tenant.name.clone(), item }));
        }
        self.output.print_list(&all, "No tenant has any.")
    }
}

#[derive(clap::Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Filters")]
pub struct FilterFlags {
    /// Take only the VMs or jobs in one of these states, such as running,failed
    #[arg(long, value_name = "STATE", value_delimiter = ',')]
    state: Vec<String>,
    /// Take only the VMs or jobs that this user owns
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// Take only the VMs or jobs that were created with this --tag or this --label; may be repeated
    #[arg(long, visible_alias = "tag", value_name = "KEY=VALUE", value_delimiter = ',')]
    pub label: Vec<String>,
}

impl FilterFlags {
    pub fn is_given(&self) -> bool {
        *self != Self::default()
    }

    /// Returns the states' numbers in the API. `name_of` gives the name of each state from 1 on.
    pub fn states(&self, name_of: impl Fn(i32) -> Option<&'static str>) -> Result<Vec<i32>> {
        let names: Vec<_> = (1..).map_while(name_of).map(str::to_lowercase).collect();
        let number_of = |wanted: &String| match names.iter().position(|name| name.eq_ignore_ascii_case(wanted.trim())) {
            Some(position) => Ok(position as i32 + 1),
            None => Err(invalid!("{} is not a state; choose from {}", quoted(wanted), names.join(", ")).into()),
        };
        self.state.iter().map(number_of).collect()
    }
}
