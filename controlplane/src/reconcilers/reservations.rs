//! Gives other GPUs to the reservations whose own GPUs have gone out of service.

use std::time::Duration;

use gpucloud_planner::placement::PlacementRequest;

use crate::leader::Leader;

const ROUND_INTERVAL: Duration = Duration::from_secs(5);

pub async fn run(leader: &Leader) {
    loop {
        tokio::time::sleep(ROUND_INTERVAL).await;
        let endangered: Vec<_> = leader.read(|state| {
            let all = state.compute.reservations.all();
            all.filter(|reservation| state.reservation_problem(reservation).is_some()).cloned().collect()
        });
        for reservation in endangered {
            // If there are no other GPUs, the reservation shows its problem, and the next round tries again.
            leader.placer.place(None, PlacementRequest::MoveReservation(Box::new(reservation))).await.ok();
        }
    }
}
