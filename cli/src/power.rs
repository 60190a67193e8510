//! `gcloudctl circuit`, and the flags of a host's power.

use clap::Subcommand;
use gpucloud_api::v1::circuit_service_client::CircuitServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::units::parse_watts;

use crate::error::Result;
use crate::limits::or_none;
use crate::output::{Fields, Show};
use crate::session::Session;
use crate::tenant::but_none;

#[derive(clap::Args)]
pub struct Flags {
    /// Start no GPU VM with which it could draw more, such as 1.6kW; none undoes it
    #[arg(long, value_name = "WATTS", value_parser = limit)]
    power_limit: Option<u32>,
    /// The most that it draws without its GPUs [default: 200]
    #[arg(long, value_name = "WATTS", value_parser = parse_watts)]
    base_watts: Option<u32>,
    /// What each GPU draws while no VM has it [default: 30]
    #[arg(long, value_name = "WATTS", value_parser = parse_watts)]
    idle_gpu_watts: Option<u32>,
    /// The most that each GPU draws; none undoes it [default: the catalogue's figure, or 700]
    #[arg(long, value_name = "WATTS", value_parser = limit)]
    busy_gpu_watts: Option<u32>,
    /// The circuit whose limit it shares with other hosts; none undoes it
    #[arg(long, value_name = "NAME")]
    circuit: Option<String>,
}

/// The API takes 0 for none, which nobody who types it means.
fn limit(text: &str) -> std::result::Result<u32, gpucloud_common::Invalid> {
    or_none(text, |text| {
        Some(parse_watts(text)?)
            .filter(|watts| *watts > 0)
            .ok_or_else(|| gpucloud_common::invalid!("give at least 1W, or none"))
    })
}

impl Flags {
    pub fn given(self) -> Option<PowerSettings> {
        let Self { power_limit: limit_watts, base_watts, idle_gpu_watts, busy_gpu_watts, circuit } = self;
        let circuit = circuit.map(|name| but_none(vec![name]).concat());
        Some(PowerSettings { limit_watts, base_watts, idle_gpu_watts, busy_gpu_watts, circuit })
            .filter(|it| *it != Default::default())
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
    /// Make a circuit or change its limit; `host update --circuit` puts a host on it
    #[command(visible_aliases = ["create", "update"])]
    Set {
        name: String,
        /// Such as 1.8kW
        #[arg(long, visible_alias = "power-limit", value_name = "WATTS", value_parser = parse_watts)]
        limit: u32,
    },
    /// List the circuits, with the most that each could draw now
    #[command(visible_alias = "ls")]
    List,
    /// Delete a circuit; its hosts are then on none
    #[command(visible_alias = "rm")]
    Delete { circuit: String },
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Set { name, limit } => {
            let circuit =
                call!(client, CircuitServiceClient.set_circuit, SetCircuitRequest { name, limit_watts: limit }).await?;
            warn_if_over(circuit.power_watts, Some(limit));
            output.one(&circuit)
        }
        Command::List => output.list(
            &list!(client, CircuitServiceClient.list_circuits, ListCircuitsRequest, circuits).await?,
            "There is no circuit.",
        ),
        Command::Delete { circuit } => {
            output.confirm(&format!("lift the limit of the circuit {circuit}"))?;
            output.json_or(
                &call!(client, CircuitServiceClient.delete_circuit, DeleteCircuitRequest { circuit }).await?,
                || Ok(()),
            )
        }
    }
}

pub fn warn_if_over(power_watts: u32, limit_watts: Option<u32>) {
    if limit_watts.is_some_and(|limit| power_watts > limit) {
        eprintln!("It could draw {power_watts} W already. No VM is stopped for that, and no further GPU VM starts.");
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
