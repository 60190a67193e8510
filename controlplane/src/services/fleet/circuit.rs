//! `CircuitService`: groups of hosts that share one power limit.

use gpucloud_api::v1::circuit_service_server::CircuitService;
use gpucloud_api::v1::*;
use gpucloud_common::ids;
use gpucloud_common::units::MAX_WATTS;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{Object, State};
use tonic::{Request, Response, Status};

use crate::services::Api;
use crate::services::request::{Call, Reply, paginate};

#[tonic::async_trait]
impl CircuitService for Api {
    async fn set_circuit(&self, request: Request<SetCircuitRequest>) -> Reply<Circuit> {
        let call = Call::new(request)?;
        ids::check_name("circuit", &call.message.name)?;
        if !(1..=MAX_WATTS).contains(&call.message.limit_watts) {
            return Err(Status::invalid_argument("a circuit needs a --limit from 1W to 10000kW"));
        }
        if call.message.name == "none" {
            return Err(Status::invalid_argument("\"none\" takes a host off its circuit; choose another name"));
        }
        let name = call.commit(|_| Ok(Action::SetCircuit(call.message.clone()))).await?;
        call.reply(|state| Ok(circuit_view(state, &name)))
    }

    async fn list_circuits(&self, request: Request<ListCircuitsRequest>) -> Reply<ListCircuitsResponse> {
        let call = Call::new(request)?;
        call.reply(|state| {
            let list_from =
                |first: &str| state.cloud.circuits.range(first.to_owned()..).map(|(name, _)| circuit_view(state, name));
            let (circuits, next_page_token) = paginate(&call.message.page, list_from, |circuit| circuit.name.clone());
            Ok(ListCircuitsResponse { circuits, next_page_token })
        })
    }

    async fn delete_circuit(&self, request: Request<DeleteCircuitRequest>) -> Reply<DeleteCircuitResponse> {
        let call = Call::new(request)?;
        let name = call.commit(|_| Ok(Action::DeleteCircuit(call.message.circuit.trim().to_owned()))).await?;
        Ok(Response::new(DeleteCircuitResponse { name }))
    }
}

fn circuit_view(state: &State, name: &str) -> Circuit {
    let hosts = || state.fleet.hosts_on_circuit(name);
    let mut host_names: Vec<_> = hosts().map(|host| host.name().to_owned()).collect();
    host_names.sort();
    Circuit {
        name: name.to_owned(),
        limit_watts: state.cloud.circuits.get(name).copied().unwrap_or(0),
        power_watts: hosts().map(|host| state.held_watts(host)).fold(0, u32::saturating_add),
        hosts: host_names,
    }
}
