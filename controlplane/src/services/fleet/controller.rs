//! `ControllerService`: listing and removing controllers, moving the leadership, and rotating the cloud's keys.
//!
//! The handlers change only the state's list of controllers, and `reconcilers/membership.rs` makes Raft's members match
//! that list. If a join or a removal is cut short, the next leader therefore finishes it.

use std::time::Duration;

use gpucloud_api::v1::controller_service_server::ControllerService;
use gpucloud_api::v1::*;
use gpucloud_state::proto::RequestRotation;
use gpucloud_state::proto::command::Action;
use gpucloud_state::{self as records, CLOUD, Object, State, Topic, controller_id};
use tokio::time::{Instant, sleep};
use tonic::{Request, Response, Status};

use crate::leader::Leader;
use crate::services::Api;
use crate::services::cloud::warnings::ROTATION_PENDING;
use crate::services::request::{Call, Reply, non_blank, paginate};

/// This is longer than a new leader waits for its hosts.
const ROTATION_TIMEOUT: Duration = Duration::from_secs(15);
const ROTATION_POLL_INTERVAL: Duration = Duration::from_millis(50);
const NOT_ROTATED: &str = "the removed controller still has the cloud's keys; upgrade every controller, and run \
                           `gcloudctl controller rotate-keys`";
const NEW_CA: &str = "the cloud has a new CA; give the output of `gcloudctl ca` to programs that have a copy of \
                      ca.pem, and fetch new kubeconfigs";

#[tonic::async_trait]
impl ControllerService for Api {
    async fn list_controllers(&self, request: Request<ListControllersRequest>) -> Reply<ListControllersResponse> {
        let call = Call::new(request)?;
        call.reply(|state| {
            let list_from = |first: &str| controller_views(&call.leader, state, first).into_iter();
            let (controllers, next_page_token) = paginate(&call.message.page, list_from, |view| view.name.clone());
            Ok(ListControllersResponse { controllers, next_page_token })
        })
    }

    /// A removed controller still has the cloud's keys on its disk, so a removal also rotates the keys.
    async fn remove_controller(&self, request: Request<RemoveControllerRequest>) -> Reply<RemoveControllerResponse> {
        let call = Call::new(request)?;
        let leader = &call.leader;
        let _only_removal = leader.controller_removal.lock().await;
        let mut changes = leader.replica.subscribe(Topic::Controllers);
        // This round trip shows which controllers answer now, for the check of the quorum.
        leader.confirm_leadership().await?;
        let id = call
            .commit(|state| {
                let id = state.fleet.controllers.find(CLOUD, &call.message.controller)?.id().to_string();
                check_quorum_without(leader, state, &id)?;
                if !state.runs_protocol(2) {
                    return Ok(Action::RemoveController(id));
                }
                Ok(call.plan_rotation(state, Some(id), call.message.keep_old_tokens))
            })
            .await?;
        while leader.read(|state| state.fleet.controllers.require(&id).is_ok()) {
            changes.changed().await;
        }
        let warnings = call.wait_for_rotation().await;
        Ok(Response::new(RemoveControllerResponse { id, warnings }))
    }

    async fn rotate_keys(&self, request: Request<RotateKeysRequest>) -> Reply<RotateKeysResponse> {
        let call = Call::new(request)?;
        call.commit(|state| {
            state.check_protocol(2, "key rotation")?;
            Ok(call.plan_rotation(state, None, call.message.keep_old_tokens))
        })
        .await?;
        let warnings = call.wait_for_rotation().await;
        Ok(Response::new(RotateKeysResponse { warnings }))
    }

    /// The request's receipt names the controller that led when the request first arrived. That controller hands over
    /// and fails the call. The retry reaches the new leader, which finds another controller in the receipt and answers.
    async fn step_down(&self, request: Request<StepDownRequest>) -> Reply<Controller> {
        let call = Call::new(request)?;
        let leader = &call.leader;
        let own_id = controller_id(leader.replica.id()).to_string();
        let wanted = non_blank(&call.message.to);
        let first_leader_id = call
            .run_once(|request| async {
                choose_successor(leader, wanted)?;
                leader.commit(request, Action::RecordStepDown(own_id.clone())).await
            })
            .await?;
        if first_leader_id == own_id
            && let Some(successor) = choose_successor(leader, wanted)?
        {
            leader.replica.transfer_leadership(successor).await.map_err(|cause| Status::aborted(cause.to_string()))?;
            return Err(leader.wait_for_leadership_loss().await);
        }
        call.reply(|state| {
            Ok(controller_views(leader, state, "").into_iter().find(|view| view.leader).unwrap_or_default())
        })
    }
}

impl<T> Call<T> {
    /// The rotation spares the caller's own token, or for a console session the token that the session was made from.
    fn plan_rotation(&self, state: &State, controller_to_remove: Option<String>, keeps_old_tokens: bool) -> Action {
        let root_id = state.access.tokens.get(&self.caller.token).and_then(|token| token.root_id.as_ref());
        Action::RequestRotation(RequestRotation {
            controller_id: controller_to_remove.unwrap_or_default(),
            spared_token_id: root_id.unwrap_or(&self.caller.token).to_string(),
            keeps_old_tokens,
        })
    }

    /// Waits a while for the rotation to finish. Returns warnings that say what is left for the operator to do.
    async fn wait_for_rotation(&self) -> Vec<String> {
        let leader = &self.leader;
        if !leader.read(|state| state.runs_protocol(2)) {
            return vec![NOT_ROTATED.to_owned()];
        }
        let is_done = |state: &State| {
            state.cloud.due_rotation.is_none() && leader.keys().generation() == state.cloud.earlier_keys.len()
        };
        let deadline = Instant::now() + ROTATION_TIMEOUT;
        while !leader.read(is_done) {
            if Instant::now() >= deadline {
                return vec![ROTATION_PENDING.to_owned()];
            }
            sleep(ROTATION_POLL_INTERVAL).await;
        }
        let mut warnings = vec![NEW_CA.to_owned()];
        let is_own_token_exposed = leader.read(|state| {
            let token = state.access.tokens.get(&self.caller.token);
            token.is_some_and(|token| leader.keys().is_token_exposed(state, token))
        });
        if is_own_token_exposed {
            warnings.push(format!(
                "your token is known to a removed controller or to the old keys; make another with `gcloudctl token \
                 create`, and then run `gcloudctl token revoke {}`",
                self.caller.token
            ));
        }
        warnings
    }
}

/// Returns the number of the controller that is to lead next, or `None` if the wanted controller leads already.
fn choose_successor(leader: &Leader, wanted: Option<&str>) -> Result<Option<u64>, Status> {
    const ADVICE: &str = "`gcloudctl controller list` shows the controllers";
    let Some(name) = wanted else {
        return match leader.possible_successors().first() {
            Some(number) => Ok(Some(*number)),
            None => {
                Err(Status::failed_precondition(format!("no other controller is a voter that is up to date; {ADVICE}")))
            }
        };
    };
    let number = leader.read(|state| state.fleet.controllers.find(CLOUD, name).map(|controller| controller.number))?;
    if number == leader.replica.id() {
        return Ok(None);
    }
    if !leader.possible_successors().contains(&number) {
        return Err(Status::failed_precondition(format!("{name} is not a voter that is up to date; {ADVICE}")));
    }
    Ok(Some(number))
}

/// Checks that more than half of the voters that would remain can be reached.
fn check_quorum_without(leader: &Leader, state: &State, removed_id: &str) -> Result<(), Status> {
    let stays = |view: &Controller| {
        view.id != removed_id && state.fleet.controllers.require(&view.id).is_ok_and(|controller| !controller.leaving)
    };
    let voters: Vec<_> =
        controller_views(leader, state, "").into_iter().filter(|view| view.voter && stays(view)).collect();
    if voters.is_empty() {
        return Err(Status::failed_precondition(
            "that is the only controller that votes; add another controller first",
        ));
    }
    let unreachable: Vec<_> = voters.iter().filter(|view| !view.reachable).map(|view| view.name.as_str()).collect();
    if 2 * unreachable.len() >= voters.len() {
        return Err(Status::failed_precondition(format!(
            "that would break the quorum: of the {} voters left, {} cannot be reached. Bring the unreachable \
             controllers back, or remove them first",
            voters.len(),
            unreachable.join(" and ")
        )));
    }
    Ok(())
}

/// Lists the controllers in the order of their names, beginning at the name `first`.
pub fn controller_views(leader: &Leader, state: &State, first: &str) -> Vec<Controller> {
    let members = leader.replica.members();
    let view = |controller: &records::Controller| {
        let member = members.iter().find(|member| member.id == controller.number);
        let greeting = leader.peers.last_greeting(controller.number).unwrap_or_else(|| controller.greeting.clone());
        Controller {
            id: controller.id().to_string(),
            name: controller.name.clone(),
            address: greeting.address,
            leader: controller.number == leader.replica.id(),
            voter: member.is_some_and(|member| member.voter),
            reachable: member.is_some_and(|member| member.is_reachable),
            version: greeting.release,
        }
    };
    state.fleet.controllers.in_scope(CLOUD, first).map(view).collect()
}
