//! The commands of this part of the state, and their lines in the audit trail.

use std::ops::ControlFlow;

use gpucloud_api::link::gpu_order::Goal;

use crate::audit::events::{about, happening};
use crate::store::Happening;
use crate::store::command::Action;
use crate::{Applied, CLOUD, State};

impl State {
    /// Applies a command of this part, and passes any other on.
    pub(crate) fn apply_to_fleet(&mut self, action: Action) -> ControlFlow<Applied, Action> {
        ControlFlow::Break(match action {
            Action::LoseHost(id) => self.lose_host(&id),
            Action::OrderGpu(order) => self.order_gpu(order),
            Action::CreateJoinToken(token) => self.create_join_token(token),
            Action::DeleteJoinToken(id) => self.delete_join_token(&id),
            Action::JoinHosts(join) => self.join_hosts(join),
            Action::UpdateHost(update) => self.update_host(update),
            Action::CordonHost(cordon) => self.cordon_host(cordon),
            Action::RemoveHost(remove) => self.remove_host(remove),
            Action::DeleteOrphan(delete) => self.delete_orphan(delete),
            Action::JoinController(join) => self.join_controller(join),
            Action::UpdateController(greeting) => self.update_controller(greeting),
            Action::DismissController(id) => self.dismiss_controller(&id),
            Action::ForgetController(id) => self.forget_controller(&id),
            Action::Note(text) => Ok(text),
            Action::ConfigureHost(update) => self.configure_host(update),
            Action::SetCircuit(set) => self.set_circuit(set),
            Action::DeleteCircuit(name) => self.delete_circuit(&name),
            Action::RequestRotation(request) => self.request_rotation(request),
            Action::RotateKeys(rotate) => self.rotate_keys(rotate),
            other => return ControlFlow::Continue(other),
        })
    }

    /// The audit event of a command of this part. The cloud's routine has none.
    pub(crate) fn describe_in_fleet(&self, action: &Action, _tenant_id: &str) -> Option<Happening> {
        let provider = |pool: &str| self.pool(pool).map_or(CLOUD, |pool| &pool.tenant_id);
        let provider_of = |id: &str| self.fleet.hosts.require(id).map_or(CLOUD, |host| provider(&host.pool));
        let issuer = |id: &str| self.fleet.join_tokens.require(id).map_or(CLOUD, |token| provider(&token.pool_id));
        let host = |verb: &str, id: &str| about(&self.fleet.hosts, &format!("host.{verb}"), provider_of(id), id);
        Some(match action {
            Action::ConfigureHost(update) => host("update", &update.host),
            Action::SetCircuit(set) => {
                happening("circuit.set", CLOUD, &set.name, &set.name).because(format!("{} W", set.limit_watts))
            }
            Action::DeleteCircuit(name) => happening("circuit.delete", CLOUD, name, name),
            Action::OrderGpu(ordered) => {
                let order = ordered.order.as_ref().filter(|order| order.goal() != Goal::Unspecified)?;
                let action = format!("gpu.{}", order.goal().as_str_name().to_lowercase());
                about(&self.fleet.hosts, &action, provider_of(&ordered.host_id), &ordered.host_id)
                    .because(&order.gpu_id)
            }
            Action::CreateJoinToken(token) => {
                happening("join-token.create", provider(&token.pool_id), &token.id, &token.id)
                    .because(token.role().as_str_name().to_lowercase())
            }
            Action::DeleteJoinToken(id) => happening("join-token.delete", issuer(id), id, id),
            Action::JoinHosts(join) => match &join.request.as_ref()?.hosts[..] {
                [one] => happening("host.join", issuer(&join.token_id), &one.id, &one.name),
                many => happening("host.join", issuer(&join.token_id), "", "").because(format!("{} hosts", many.len())),
            },
            Action::LoseHost(id) => host("unreachable", id),
            Action::CordonHost(cordon) if cordon.drain => host("drain", &cordon.id),
            Action::CordonHost(cordon) => host(if cordon.cordoned { "cordon" } else { "uncordon" }, &cordon.id),
            Action::RemoveHost(remove) => host("remove", &remove.id),
            Action::DeleteOrphan(delete) => host("delete-orphan", &delete.host_id).because(&delete.vm_id),
            Action::JoinController(join) => happening("controller.join", CLOUD, "", &join.controller.as_ref()?.name),
            Action::DismissController(id) => about(&self.fleet.controllers, "controller.remove", CLOUD, id),
            Action::RequestRotation(request) if !request.controller_id.is_empty() => {
                about(&self.fleet.controllers, "controller.remove", CLOUD, &request.controller_id)
            }
            Action::RequestRotation(_) => Happening::of_the_cloud("cloud.request-key-rotation"),
            Action::RotateKeys(rotate) => Happening::of_the_cloud("cloud.rotate-keys")
                .because(format!("revoked tokens: {}", rotate.token_ids.len())),
            Action::Note(id) => about(&self.fleet.controllers, "controller.step-down", CLOUD, id),
            _ => return None,
        })
    }
}
