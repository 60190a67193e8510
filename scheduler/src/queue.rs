//! The order of the queue: fair shares between tenants, and between the users of each.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

/// A priority above this goes before every tenant's share. Up to it, it counts within its tenant.
pub const MAX_TENANT_PRIORITY: i32 = 100;
/// After this long a tenant's oldest request goes first, so that no share or priority can starve it.
const PATIENCE_S: u64 = 86_400;
/// A GPU that is held, or that is ahead in the queue, counts as this much use. So turns alternate at once.
pub const TURN_S: u64 = 3600;

pub struct Waiter<'a> {
    pub tenant: &'a str,
    pub user: &'a str,
    pub priority: i32,
    pub gpus: u32,
    pub since_s: u64,
}

pub trait Shares {
    /// Recent GPU-seconds of a tenant's user, or without one of the tenant.
    fn used(&self, tenant: &str, user: Option<&str>) -> u64;
    fn weight(&self, tenant: &str) -> u32;
}

/// Takes turns among `lines`: each time the head of the one whose key, by what it has been given so far, is least.
fn interleave<K: Ord>(
    waiters: &[Waiter],
    mut lines: Vec<(u64, VecDeque<usize>)>,
    key: impl Fn(u64, &Waiter) -> K,
) -> VecDeque<usize> {
    let head = |line: usize, (used, rest): &(u64, VecDeque<usize>)| {
        rest.front().map(|first| Reverse((key(*used, &waiters[*first]), *first, line)))
    };
    let (mut heads, mut order): (BinaryHeap<_>, _) =
        (lines.iter().enumerate().filter_map(|(line, it)| head(line, it)).collect(), VecDeque::new());
    while let Some(Reverse((_, first, line))) = heads.pop() {
        lines[line].0 += u64::from(waiters[first].gpus.max(1)) * TURN_S;
        order.extend(lines[line].1.pop_front());
        heads.extend(head(line, &lines[line]));
    }
    order
}

/// `waiters` come the oldest first. Returns their positions there, in the order in which they are served.
pub fn order(waiters: &[Waiter], shares: &impl Shares, now_s: u64) -> Vec<usize> {
    let (mut first, mut tenants) = (Vec::new(), BTreeMap::<&str, BTreeMap<&str, Vec<usize>>>::new());
    for (position, waiter) in waiters.iter().enumerate() {
        let is_overdue = !tenants.contains_key(waiter.tenant) && now_s.saturating_sub(waiter.since_s) >= PATIENCE_S;
        let users = tenants.entry(waiter.tenant).or_default();
        match is_overdue || waiter.priority > MAX_TENANT_PRIORITY {
            true => first.push(position),
            false => users.entry(waiter.user).or_default().push(position),
        }
    }
    first.sort_by_key(|position| Reverse(waiters[*position].priority.max(MAX_TENANT_PRIORITY)));
    let of_tenant = |(tenant, users): (&str, BTreeMap<&str, Vec<usize>>)| {
        let of_user = |(user, mut own): (&str, Vec<usize>)| {
            own.sort_by_key(|position| Reverse(waiters[*position].priority));
            (shares.used(tenant, Some(user)), own.into())
        };
        let lines = users.into_iter().map(of_user).collect();
        (shares.used(tenant, None), interleave(waiters, lines, |used, waiter| (Reverse(waiter.priority), used)))
    };
    let lines = tenants.into_iter().map(of_tenant).collect();
    first.extend(interleave(waiters, lines, |used, waiter| {
        used * 1000 / u64::from(shares.weight(waiter.tenant).max(1))
    }));
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tenant a has used two turns, all of them by ann. The tenant c has three times the weight.
    struct Example;

    impl Shares for Example {
        fn used(&self, tenant: &str, user: Option<&str>) -> u64 {
            if tenant == "a" && user != Some("al") { 2 * TURN_S + 1 } else { 0 }
        }

        fn weight(&self, tenant: &str) -> u32 {
            if tenant == "c" { 3 } else { 1 }
        }
    }

    fn served(users: &[(&'static str, i32)], now_s: u64) -> String {
        let waiter = |(user, priority): &(&'static str, i32)| Waiter {
            tenant: &user[..1],
            user,
            priority: *priority,
            gpus: 1,
            since_s: 0,
        };
        let waiters: Vec<_> = users.iter().map(waiter).collect();
        order(&waiters, &Example, now_s).into_iter().map(|at| format!("{}{at} ", users[at].0)).collect()
    }

    #[test]
    fn those_that_have_used_the_least_go_first_and_then_turns_alternate() {
        let users = ["ann", "ann", "al", "bo", "bo", "bo", "bo"].map(|user| (user, 0));
        assert_eq!(served(&users, 0), "bo3 bo4 bo5 al2 bo6 ann0 ann1 ");
        assert_eq!(served(&users, PATIENCE_S), "ann0 bo3 bo4 bo5 bo6 al2 ann1 ");
        assert_eq!(served(&["bo", "bo", "cy", "cy", "cy", "cy"].map(|user| (user, 0)), 0), "bo0 cy2 cy3 cy4 bo1 cy5 ");
    }

    #[test]
    fn a_priority_counts_within_its_tenant_unless_it_is_urgent() {
        assert_eq!(served(&[("al", 0), ("ann", 100), ("bo", -5), ("bo", 0)], 0), "bo3 bo2 ann1 al0 ");
        assert_eq!(served(&[("bo", 0), ("ann", 101), ("ann", 500)], 0), "ann2 ann1 bo0 ");
    }
}
