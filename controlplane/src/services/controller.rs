use std::time::Duration;

use gpucloud_api::v1::controller_service_server::ControllerService;
use gpucloud_api::v1::*;
use gpucloud_state::store::RequestRotation;
use gpucloud_state::store::command::Action;
use gpucloud_state::{CLOUD, Object, State, Topic, controller_id};
use tokio::time::Instant;
use tonic::{Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, paginate};
use crate::leader::Leader;
use crate::leader::warnings::ROTATION_WAITS;
use crate::secrets::keys::is_exposed;

/// Longer than a new leader waits for its hosts.
const ROTATION_PATIENCE: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(50);
const NOT_ROTATED: &str =
    "it still has the cloud's keys; upgrade every controller, and run `gcloudctl controller rotate-keys`";
const NEW_CA: &str = "the cloud has a new CA; give the output of `gcloudctl ca` to programs that have a copy of ca.pem, and \
                      fetch new kubeconfigs";

#[tonic::async_trait]
impl ControllerService for Api {
    async fn list_controllers(&self, request: Request<ListControllersRequest>) -> Reply<ListControllersResponse> {
        let call = self.call(request)?;
        call.reply(|state| {
            let from = |first: &str| views(&call.leader, state, first).into_iter();
            let (controllers, next_page_token) = paginate(&call.message.page, from, |view| view.name.clone());
            Ok(ListControllersResponse { controllers, next_page_token })
        })
    }

    async fn remove_controller(&self, request: Request<RemoveControllerRequest>) -> Reply<RemoveControllerResponse> {
        let call = self.call(request)?;
        let (leader, _turn) = (&call.leader, call.leader.removing.lock().await);
        let mut changes = leader.replica.subscribe(Topic::Controllers);
        // So that who answers is known as of now.
        leader.confirm().await?;
        let dismissed = call.commit(|state| {
            let id = state.fleet.controllers.find(CLOUD, &call.message.controller)?.id().to_string();
            check_quorum_without(leader, state, &id)?;
            Ok(match state.runs_protocol(2) {
                true => call.request_rotation(state, id, call.message.keep_old_tokens),
                false => Action::DismissController(id),
            })
        });
        let id = dismissed.await?;
        while leader.read(|state| state.fleet.controllers.require(&id).is_ok()) {
            changes.changed().await;
        }
        Ok(Response::new(RemoveControllerResponse { id, warnings: call.await_rotation().await }))
    }

    async fn rotate_keys(&self, request: Request<RotateKeysRequest>) -> Reply<RotateKeysResponse> {
        let call = self.call(request)?;
        let requested = call.commit(|state| {
            state.check_protocol(2, "key rotation")?;
            Ok(call.request_rotation(state, String::new(), call.message.keep_old_tokens))
        });
        requested.await?;
        Ok(Response::new(RotateKeysResponse { warnings: call.await_rotation().await }))
    }

    /// The receipt names who led. That one hands over, and the call is then retried at the next, which answers it.
    async fn step_down(&self, request: Request<StepDownRequest>) -> Reply<Controller> {
        let call = self.call(request)?;
        let (leader, own) = (&call.leader, controller_id(call.leader.replica.id()).to_string());
        let heir = || choose_heir(leader, call.message.to.trim());
        let noted = call.once(|request| async {
            heir()?;
            leader.commit(request, Action::Note(own.clone())).await
        });
        if noted.await? == own
            && let Some(heir) = heir()?
        {
            leader.replica.hand_over(heir).await.map_err(|cause| Status::aborted(cause.to_string()))?;
            return Err(leader.deposed().await);
        }
        call.reply(|state| Ok(views(leader, state, "").into_iter().find(|view| view.leader).unwrap_or_default()))
    }
}

impl<T> Call<T> {
    /// The caller's own token is spared, and so is the token that a console session stems from.
    fn request_rotation(&self, state: &State, controller_id: String, keeps_old_tokens: bool) -> Action {
        let root_id =
            state.access.tokens.get(&self.caller.token).map(|token| token.root_id.clone()).filter(|id| !id.is_empty());
        let spared_token_id = root_id.unwrap_or_else(|| self.caller.token.to_string());
        Action::RequestRotation(RequestRotation { controller_id, spared_token_id, keeps_old_tokens })
    }

    /// Returns what is left for the operator to do.
    async fn await_rotation(&self) -> Vec<String> {
        let leader = &self.leader;
        if !leader.read(|state| state.runs_protocol(2)) {
            return vec![NOT_ROTATED.to_owned()];
        }
        let is_done = |state: &State| {
            state.cloud.due_rotation.is_none() && leader.keys().generation() == state.cloud.earlier_keys.len()
        };
        let give_up = Instant::now() + ROTATION_PATIENCE;
        while !leader.read(is_done) {
            if Instant::now() >= give_up {
                return vec![ROTATION_WAITS.to_owned()];
            }
            tokio::time::sleep(POLL).await;
        }
        let own_is_exposed = leader.read(|state| {
            state.access.tokens.get(&self.caller.token).is_some_and(|token| is_exposed(&leader.keys(), state, token))
        });
        let own_token = format!(
            "your token is known to a removed controller or to the old keys; make another with `gcloudctl token create`, \
             and then run `gcloudctl token revoke {}`",
            self.caller.token
        );
        [NEW_CA.to_owned()].into_iter().chain(own_is_exposed.then_some(own_token)).collect()
    }
}

/// `None` if the one asked for leads already.
fn choose_heir(leader: &Leader, wanted: &str) -> Result<Option<u64>, Status> {
    let named = leader.read(|state| {
        (!wanted.is_empty()).then(|| state.fleet.controllers.find(CLOUD, wanted).map(|found| found.number)).transpose()
    })?;
    if named == Some(leader.replica.id()) {
        return Ok(None);
    }
    let who = if named.is_some() { format!("{wanted} is not") } else { "no other controller is".to_owned() };
    let heir = leader.heirs().into_iter().find(|id| named.is_none_or(|named| named == *id));
    heir.map(Some).ok_or_else(|| {
        Status::failed_precondition(format!("{who} a voter that is up to date; `gcloudctl controller list` shows them"))
    })
}

fn check_quorum_without(leader: &Leader, state: &State, id: &str) -> Result<(), Status> {
    let stays =
        |view: &Controller| view.id != id && state.fleet.controllers.require(&view.id).is_ok_and(|it| !it.leaving);
    let voters: Vec<_> = views(leader, state, "").into_iter().filter(|view| view.voter && stays(view)).collect();
    let silent: Vec<_> = voters.iter().filter(|view| !view.reachable).map(|view| view.name.as_str()).collect();
    match silent.len() {
        _ if voters.is_empty() => {
            Err(Status::failed_precondition("it is the only controller that votes; add another first"))
        }
        count if 2 * count >= voters.len() => Err(Status::failed_precondition(format!(
            "that would break the quorum: of the {} voters left, {} cannot be reached. Bring that back, or remove it \
             first",
            voters.len(),
            silent.join(" and ")
        ))),
        _ => Ok(()),
    }
}

/// By name, from `first`.
pub(super) fn views(leader: &Leader, state: &State, first: &str) -> Vec<Controller> {
    let members = leader.replica.members();
    let view = |stored: &gpucloud_state::store::Controller| {
        let member = members.iter().find(|member| member.id == stored.number);
        let said = leader.peers.heard(stored.number).or(stored.greeting.clone()).unwrap_or_default();
        Controller {
            id: stored.id().to_string(),
            name: stored.name.clone(),
            address: said.address,
            leader: stored.number == leader.replica.id(),
            voter: member.is_some_and(|member| member.voter),
            reachable: member.is_some_and(|member| member.answers),
            version: said.release,
        }
    };
    state.fleet.controllers.in_scope(CLOUD, first).map(view).collect()
}
