//! Restarts a reconciler that panics, so that a bug in one of the leader's loops does not end the others.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;

const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// Runs a loop until it ends or panics. Returns true after a panic, and the caller must then start the loop again.
///
/// A loop builds everything that it knows from the replicated state, so a restart is as safe as a new term.
pub async fn run_and_catch_panic(name: &str, attempt: impl Future<Output = ()>) -> bool {
    if AssertUnwindSafe(attempt).catch_unwind().await.is_ok() {
        return false;
    }
    tracing::error!("the leader's {name} loop has panicked and starts again; this is a bug, so please report it");
    tokio::time::sleep(RESTART_PAUSE).await;
    true
}

/// Runs the future that `$start` creates, and evaluates `$start` again after each panic.
macro_rules! supervised {
    ($name:literal, $start:expr) => {
        async { while $crate::reconcilers::supervisor::run_and_catch_panic($name, $start).await {} }
    };
}
pub(super) use supervised;

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn a_loop_that_panics_starts_again_and_its_neighbour_goes_on() {
        let mut faulty_starts = 0;
        let mut sound_starts = 0;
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
        assert_eq!(faulty_starts, 2);
        assert_eq!(sound_starts, 1);
    }
}
