//! The leader's background work. Each loop begins anew with each term, from the replicated state alone.

mod billing;
#[cfg(test)]
mod books_tests;
pub mod clusters;
mod drain;
pub mod expiry;
pub mod fleet;
mod host_view;
pub mod images;
pub mod key_rotation;
mod liveness;
mod membership;
pub mod placement;
pub mod queue;
mod reasons;
mod supervisor;
#[cfg(test)]
mod tests;
mod ways;
mod webhooks;

use std::sync::Arc;

use gpucloud_raft::{Standing, Term};
use supervisor::supervised;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::core::{Core, Leader, Seat};
use crate::links::Links;
use crate::state::Object;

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
    let expected = core.read(|state| state.hosts.all().filter(|host| !host.unreachable).map(Object::id).collect());
    let (placer, mut asks) = placement::Placer::new();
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
        supervised!("traces", crate::traces::run(&leader)),
        supervised!("webhooks", webhooks::run(&leader)),
        supervised!("membership", membership::run(&leader))
    );
}
