//! Gets the guest ready to lose its cards, and gets it going again on new cards.
//!
//! | Module | Job |
//! |---|---|
//! | `obstacles` | Says beforehand why a freeze would not work |
//! | `proof` | Tests, with a process of the agent's own, that this driver can do it |
//! | `frozen` | Freezes and thaws the guest, with the help of the next three modules |
//! | `holders` | Finds the processes that use the cards |
//! | `descriptors` | Takes the driver's files from processes that have only inherited them |
//! | `cgroups` | Stops all other processes while there is no driver |
//! | `catch_up` | Sets the clock, the random generator and the network right after a resume |

mod catch_up;
mod cgroups;
mod descriptors;
mod frozen;
mod holders;
mod obstacles;
mod proof;

use std::sync::{Mutex, MutexGuard};

pub use catch_up::catch_up;
pub use frozen::Frozen;
pub use obstacles::inspect;
pub use proof::Proof;

/// Keeps the agent's own readings of the cards apart from a freeze. nvidia-smi would hold the driver, or load it again.
pub fn wait_for_gpu_access() -> MutexGuard<'static, ()> {
    static ACCESS: Mutex<()> = Mutex::new(());
    ACCESS.lock().expect("a panic ends the agent")
}
