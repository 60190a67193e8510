use gpucloud_api::v1::circuit_service_server::CircuitService;
use gpucloud_api::v1::*;
use gpucloud_common::ids;
use gpucloud_common::units::MAX_WATTS;
use gpucloud_state::store::command::Action;
use gpucloud_state::{Object, State};
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Reply, paginate};

#[tonic::async_trait]
impl CircuitService for Api {
    async fn set_circuit(&self, request: Request<SetCircuitRequest>) -> Reply<Circuit> {
        let call = self.call(request)?;
        ids::check_name("circuit", &call.message.name)?;
        if !(1..=MAX_WATTS).contains(&call.message.limit_watts) || call.message.name == "none" {
            return Err(Status::invalid_argument(
                "a circuit needs a --limit from 1W to 10000kW, and another name than none",
            ));
        }
        let name = call.commit(|_| Ok(Action::SetCircuit(call.message.clone()))).await?;
        call.reply(|state| Ok(view(state, &name)))
    }

    async fn list_circuits(&self, request: Request<ListCircuitsRequest>) -> Reply<ListCircuitsResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |first: &str| state.cloud.circuits.range(first.to_owned()..).map(|(name, _)| view(state, name));
            let (circuits, next_page_token) = paginate(&call.message.page, from, |circuit| circuit.name.clone());
            Ok(ListCircuitsResponse { circuits, next_page_token })
        })
    }

    async fn delete_circuit(&self, request: Request<DeleteCircuitRequest>) -> Reply<DeleteCircuitResponse> {
        let call = self.call(request)?;
        let name = call.commit(|_| Ok(Action::DeleteCircuit(call.message.circuit.trim().to_owned()))).await?;
        Ok(Response::new(DeleteCircuitResponse { name }))
    }
}

fn view(state: &State, name: &str) -> Circuit {
    let draws = state.hosts_on(name).map(|host| state.held_watts(host));
    let mut hosts: Vec<_> = state.hosts_on(name).map(|host| host.name().to_owned()).collect();
    hosts.sort();
    let limit_watts = state.cloud.circuits.get(name).copied().unwrap_or(0);
    Circuit { name: name.to_owned(), limit_watts, power_watts: draws.fold(0, u32::saturating_add), hosts }
}
