//! A linearizability checker for one register: Wing and Gong's search, with Lowe's memory of states seen.

use std::collections::HashSet;
use std::time::Instant;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read(u32),
    Write(u32),
}

#[derive(Debug, Clone, Copy)]
pub struct Operation {
    pub access: Access,
    pub called: Instant,
    /// This is `None` for a write whose outcome is unknown. Such a write may take effect at any later time, or never.
    pub returned: Option<Instant>,
}

/// Returns whether the operations can be put in one order that respects real time, and in which each read returns the
/// last write. No two writes may have the same value.
pub fn is_linearizable(initial: u32, history: &[Operation]) -> bool {
    // A write that may never have happened, and that nobody saw, can go last. Leaving it out keeps the search small.
    let was_read = |value| history.iter().any(|other| other.access == Access::Read(value));
    let matters = |operation: &&Operation| {
        operation.returned.is_some() || matches!(operation.access, Access::Write(value) if was_read(value))
    };
    let mut history: Vec<_> = history.iter().filter(matters).collect();
    history.sort_by_key(|operation| operation.called);

    // A state is the value, the next operation not yet looked at, and the earlier ones that are still to be ordered.
    let mut seen = HashSet::new();
    let mut stack = vec![(initial, 0, Vec::<usize>::new())];
    while let Some((value, mut next, mut open)) = stack.pop() {
        let first_return = |open: &[usize]| open.iter().filter_map(|index| history[*index].returned).min();
        while history
            .get(next)
            .is_some_and(|operation| first_return(&open).is_none_or(|returned| operation.called <= returned))
        {
            open.push(next);
            next += 1;
        }
        if open.is_empty() {
            return true;
        }
        let deadline = first_return(&open);
        for index in open.iter().filter(|index| deadline.is_none_or(|returned| history[**index].called <= returned)) {
            let value = match history[*index].access {
                Access::Read(read) if read != value => continue,
                Access::Read(value) | Access::Write(value) => value,
            };
            let state = (value, next, open.iter().copied().filter(|other| other != index).collect());
            if seen.insert(state.clone()) {
                stack.push(state);
            }
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Access::*;
    use super::*;

    #[test]
    fn known_histories_are_judged_right() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        // A return at 0 is an unknown outcome.
        let judge = |history: &[(Access, u64, u64)]| {
            let operation = |(access, called, returned): &(Access, u64, u64)| Operation {
                access: *access,
                called: at(*called),
                returned: if *returned > 0 { Some(at(*returned)) } else { None },
            };
            is_linearizable(0, &history.iter().map(operation).collect::<Vec<_>>())
        };
        assert!(judge(&[(Write(1), 1, 9), (Read(0), 2, 3), (Read(1), 4, 5)]));
        assert!(judge(&[(Write(1), 1, 4), (Write(2), 2, 3), (Read(1), 5, 6)]));
        assert!(judge(&[(Write(1), 1, 0), (Write(2), 2, 3), (Read(2), 4, 5), (Read(1), 6, 7)]));
        assert!(!judge(&[(Write(1), 1, 2), (Read(0), 3, 4)]), "a stale read");
        assert!(!judge(&[(Write(1), 1, 9), (Read(1), 2, 3), (Read(0), 4, 5)]), "a read that goes back");
        assert!(!judge(&[(Write(1), 1, 2), (Write(2), 3, 4), (Read(1), 5, 6)]), "a lost write");
        assert!(!judge(&[(Read(1), 1, 2), (Write(1), 3, 0)]), "a read from the future");
        assert!(!judge(&[(Write(1), 1, 0), (Read(1), 2, 3), (Write(2), 4, 5), (Read(1), 6, 7)]), "a write twice");
    }
}
