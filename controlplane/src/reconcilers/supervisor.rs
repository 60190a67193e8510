//! Keeps a panic in one of the leader's loops from ending them all.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;

const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// Runs one attempt of a loop. Returns whether it has panicked, and must be started again.
///
/// A loop builds all that it knows from the replicated state, so a new start is as safe as a new term.
pub async fn has_panicked(name: &str, attempt: impl Future<Output = ()>) -> bool {
    if AssertUnwindSafe(attempt).catch_unwind().await.is_ok() {
        return false;
    }
    tracing::error!("the leader's {name} loop has panicked and starts again; this is a bug, so please report it");
    tokio::time::sleep(RESTART_PAUSE).await;
    true
}

/// Runs the loop that `$start` begins, and begins it anew after each panic.
macro_rules! supervised {
    ($name:literal, $start:expr) => {
        async { while $crate::reconcilers::supervisor::has_panicked($name, $start).await {} }
    };
}
pub(super) use supervised;

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn a_loop_that_panics_starts_again_and_its_neighbour_goes_on() {
        let (mut faulty_starts, mut sound_starts) = (0, 0);
        let recovered = tokio::sync::Notify::new();
        tokio::join!(
            supervised!("faulty", async {
                faulty_starts += 1;
                assert!(faulty_starts > 1, "the first attempt fails");
                recovered.notify_one();
            }),
            supervised!("sound", async {
                sound_starts += 1;
                recovered.notified().await;
            })
        );
        assert_eq!((faulty_starts, sound_starts), (2, 1));
    }
}
