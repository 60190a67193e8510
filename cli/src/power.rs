//! Power budgets: `gcloudctl circuit`, and the power flags of `host update`.

use clap::Subcommand;
use gpucloud_api::v1::circuit_service_client::CircuitServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::units::parse_watts;
use gpucloud_common::{Invalid, invalid};

use crate::error::Result;
use crate::flags::{self, empty_if_none, parse_or_none};
use crate::output::{Fields, Show};
use crate::session::Session;

#[derive(clap::Args)]
pub struct PowerFlags {
    /// Start no GPU VM that could take the host's power draw above this, such as 1.6kW; `none` removes the limit
    #[arg(long, value_name = "WATTS", value_parser = parse_limit)]
    power_limit: Option<u32>,
    /// The most that the host draws without its GPUs [default: 200]
    #[arg(long, value_name = "WATTS", value_parser = parse_watts)]
    base_watts: Option<u32>,
    /// What each GPU draws while no VM has it [default: 30]
    #[arg(long, value_name = "WATTS", value_parser = parse_watts)]
    idle_gpu_watts: Option<u32>,
    /// The most that each GPU draws; `none` restores the default [default: the model's rating, or 700]
    #[arg(long, value_name = "WATTS", value_parser = parse_limit)]
    busy_gpu_watts: Option<u32>,
    /// The circuit whose power limit the host shares with other hosts; `none` takes the host off its circuit
    #[arg(long, value_name = "NAME")]
    circuit: Option<String>,
}

/// Parses watts, or `none`. A typed 0 is refused, because the API would take it to mean no limit.
fn parse_limit(text: &str) -> std::result::Result<u32, Invalid> {
    parse_or_none(text, |text| match parse_watts(text)? {
        0 => Err(invalid!("give at least 1W, or none")),
        watts => Ok(watts),
    })
}

impl PowerFlags {
    pub fn into_api(self) -> Option<PowerSettings> {
        let Self { power_limit: limit_watts, base_watts, idle_gpu_watts, busy_gpu_watts, circuit } = self;
        let circuit = circuit.map(empty_if_none);
        flags::unless_default(PowerSettings { limit_watts, base_watts, idle_gpu_watts, busy_gpu_watts, circuit })
    }
}

pub fn describe(host: &Host) -> String {
    let power = host.power.clone().unwrap_or_default();
    let limit = power.limit_watts.map(|watts| format!(" of {watts} W")).unwrap_or_default();
    let circuit = power.circuit.map(|name| format!(", on the circuit {name}")).unwrap_or_default();
    format!("at most {} W now{limit}{circuit}", host.power_watts)
}

#[derive(Subcommand)]
pub enum Command {
    /// Create a circuit or change its limit; then add hosts with `host update HOST --circuit NAME`
    #[command(visible_aliases = ["create", "update"])]
    Set {
        /// The circuit's name
        name: String,
        /// The most that the circuit's hosts may draw together, such as 1.8kW
        #[arg(long, visible_alias = "power-limit", value_name = "WATTS", value_parser = parse_watts)]
        limit: u32,
    },
    /// List the circuits, with the most that each could draw now
    #[command(visible_alias = "ls")]
    List,
    /// Delete a circuit; its hosts then have no shared power limit
    #[command(visible_alias = "rm")]
    Delete {
        /// The circuit's name
        circuit: String,
    },
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Set { name, limit } => {
            let circuit =
                call!(client, CircuitServiceClient.set_circuit, SetCircuitRequest { name, limit_watts: limit }).await?;
            warn_if_over(circuit.power_watts, Some(limit));
            output.print_one(&circuit)
        }
        Command::List => output.print_list(
            &list!(client, CircuitServiceClient.list_circuits, ListCircuitsRequest, circuits).await?,
            "There is no circuit. Create one: gcloudctl circuit set NAME --limit 1.8kW",
        ),
        Command::Delete { circuit } => {
            output
                .confirm(&format!("delete the circuit {circuit}, and with it the power limit that its hosts share"))?;
            let deleted = call!(client, CircuitServiceClient.delete_circuit, DeleteCircuitRequest { circuit }).await?;
            output.print_if_json(&deleted)
        }
    }
}

pub fn warn_if_over(power_watts: u32, limit_watts: Option<u32>) {
    if limit_watts.is_some_and(|limit| power_watts > limit) {
        eprintln!(
            "The hardware could draw {power_watts} W already, which is over the limit. \
             Running VMs continue, but no new GPU VM starts."
        );
    }
}

impl Show for Circuit {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            ("Limit", format!("{} W", self.limit_watts)),
            ("At most now", format!("{} W", self.power_watts)),
            ("Hosts", self.hosts.join(", ")),
        ]
    }
}
