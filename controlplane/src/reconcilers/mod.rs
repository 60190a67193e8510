//! The leader's background work. Each loop begins anew with each term, from the replicated state alone.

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

use gpucloud_raft::{Standing, Term};
use gpucloud_state::Object;
use supervisor::supervised;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::hosts::links::Links;
use crate::leader::placer::Placer;
use crate::leader::{Core, Leader, Seat};

/// Publishes this controller's seat, and runs the loops while it leads.
pub async fn run(core: Arc<Core>, seat: watch::Sender<Seat>) {
    let mut standing = core.replica.standing();
    loop {
        let now = *standing.borrow_and_update();
        let occupy = async {
            match now {
                Standing::Leading(term) => return lead(core.clone(), term, &seat).await,
                Standing::Following(leader) => {
                    tracing::info!("following the controller numbered {leader}");
                    seat.send_replace(Seat::Following(leader))
                }
                Standing::Adrift => seat.send_replace(Seat::Adrift),
            };
            std::future::pending().await
        };
        let changed = tokio::select! {
            biased;
            changed = standing.changed() => changed,
            () = occupy => unreachable!("the loops never end"),
        };
        if changed.is_err() {
            seat.send_replace(Seat::Adrift);
            return;
        }
    }
}

async fn lead(core: Arc<Core>, term: Term, seat: &watch::Sender<Seat>) {
    tracing::info!("leading");
    let expected =
        core.read(|state| state.fleet.hosts.all().filter(|host| !host.unreachable).map(Object::id).collect());
    let (placer, mut asks) = Placer::new();
    let leader = Arc::new(Leader {
        reign: u64::from_le_bytes(core.ambient.entropy()).max(1),
        core,
        term,
        since: Instant::now(),
        links: Links::new(expected),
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
        supervised!("placement", placement::run(&leader, &mut asks)),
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
