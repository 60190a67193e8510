//! The controller's background work.
//!
//! A reconciler is a loop that reads the state, asks `gpucloud_planner` what to do, commits the answer and sleeps. It
//! decides nothing itself. The leader starts every reconciler anew in each term, from the replicated state alone, so a
//! failover needs no handover of work. `certificate` and `greetings` run on every controller, and all others only on
//! the leader.

mod billing;
pub mod certificate;
mod clusters;
mod drain;
mod expiry;
pub mod greetings;
mod key_rotation;
mod liveness;
mod membership;
mod placement;
mod supervisor;
mod traces;
mod webhooks;

use std::sync::Arc;

use futures_util::future::join_all;
use gpucloud_raft::{Standing, Term};
use gpucloud_state::Object;
use gpucloud_state::proto::command::Action;
use supervisor::supervised;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::hosts::links::Links;
use crate::leader::placer::Placer;
use crate::leader::{Core, Leader, Seat};

/// Follows this controller's role in Raft. It publishes the role in `seat`, and runs the reconcilers while it is the
/// leader.
pub async fn run(core: Arc<Core>, seat: watch::Sender<Seat>) {
    let mut roles = core.replica.standing();
    loop {
        let role = *roles.borrow_and_update();
        // A change of role drops the other future, and with it all reconcilers of that term.
        let changed = tokio::select! {
            biased;
            changed = roles.changed() => changed,
            () = act_in_role(&core, role, &seat) => unreachable!("the reconcilers never end"),
        };
        if changed.is_err() {
            seat.send_replace(Seat::Adrift);
            return;
        }
    }
}

/// This future never ends by itself.
async fn act_in_role(core: &Arc<Core>, role: Standing, seat: &watch::Sender<Seat>) {
    match role {
        Standing::Leading(term) => return lead(core.clone(), term, seat).await,
        Standing::Following(leader) => {
            tracing::info!("following the controller numbered {leader}");
            seat.send_replace(Seat::Following(leader));
        }
        Standing::Adrift => {
            seat.send_replace(Seat::Adrift);
        }
    }
    std::future::pending().await
}

async fn lead(core: Arc<Core>, term: Term, seat: &watch::Sender<Seat>) {
    tracing::info!("leading");
    let expected_hosts =
        core.read(|state| state.fleet.hosts.all().filter(|host| !host.unreachable).map(Object::id).collect());
    let (placer, mut placer_tasks) = Placer::new();
    let leader = Arc::new(Leader {
        reign: u64::from_le_bytes(core.ambient.entropy()).max(1),
        core,
        term,
        since: Instant::now(),
        links: Links::new(expected_hosts),
        placer,
        contacts: Default::default(),
        throttle: Default::default(),
        removing: Default::default(),
        sights: Default::default(),
        traces: Default::default(),
        new_secrets: Default::default(),
    });
    seat.send_replace(Seat::Leading(leader.clone()));
    tokio::join!(
        supervised!("placement", placement::run(&leader, &mut placer_tasks)),
        supervised!("expiry", expiry::run(&leader)),
        supervised!("billing", billing::run(&leader)),
        supervised!("reservations", placement::replace_lost_reservations(&leader)),
        supervised!("drain", drain::run(&leader)),
        supervised!("clusters", clusters::run(&leader)),
        supervised!("key rotation", key_rotation::run(&leader)),
        supervised!("liveness", liveness::run(&leader)),
        supervised!("traces", traces::run(&leader)),
        supervised!("webhooks", webhooks::run(&leader)),
        supervised!("membership", membership::run(&leader))
    );
}

/// Commits the actions together, so that they share an fsync. A failure is ignored, because the reconciler plans that
/// action again in its next round.
async fn commit_together(leader: &Leader, actions: Vec<Action>) {
    join_all(actions.into_iter().map(|action| leader.commit(None, action))).await;
}
