//! Keeps a VM's start from resetting its cards more often than necessary. `gpu::function_resets` explains why.

use anyhow::Result;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::layout::{FunctionResets, Layout};
use crate::gpu::function_resets::{ResetsDisabled, turn_off};
use crate::gpu::worker::vfio::{DEVICE_PCI_HOT_RESET, DEVICE_RESET};

/// Turns the cards' function resets off. Call it before the VMM starts, and drop the result once the VMM has opened the
/// cards.
pub fn suspend_function_resets(layout: &Layout) -> ResetsDisabled {
    let functions = |when: FunctionResets| {
        layout.slots().filter(move |slot| slot.function_resets == when).flat_map(|slot| &slot.functions)
    };
    for function in functions(FunctionResets::Never) {
        turn_off(function);
    }
    ResetsDisabled::of(functions(FunctionResets::OnceOpen))
}

/// A seccomp filter under which a VMM's requests to reset a card succeed and do nothing.
pub fn filter_that_skips_resets() -> Result<BpfProgram> {
    let is_request = |request: libc::Ioctl| {
        SeccompRule::new(vec![SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, request)?])
    };
    let rules = [(libc::SYS_ioctl, vec![is_request(DEVICE_RESET)?, is_request(DEVICE_PCI_HOT_RESET)?])];
    let architecture = std::env::consts::ARCH.try_into()?;
    Ok(SeccompFilter::new(rules.into(), SeccompAction::Allow, SeccompAction::Errno(0), architecture)?.try_into()?)
}
