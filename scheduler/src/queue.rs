//! The order in which waiting requests are tried: fair shares between tenants, and between the users of each tenant.
//!
//! 1. Urgent requests, which have a priority above [`MAX_TENANT_PRIORITY`], come first.
//! 2. Next comes each tenant's oldest request, if it has waited for a day.
//! 3. Then the tenants take turns. The tenant that has used the least GPU time for its weight goes next.
//! 4. Within a tenant, a higher priority goes first. At equal priority the users take turns in the same way.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

/// A priority up to this one counts only within its tenant. A higher priority goes before every tenant's fair share.
pub const MAX_TENANT_PRIORITY: i32 = 100;
/// After this time a tenant's oldest request goes first, so that no share or priority can starve it.
const MAX_WAIT_S: u64 = 86_400;
/// A GPU that a tenant holds, or has requested further ahead in the queue, counts as this much use. Tenants therefore
/// take turns at once, and not only after their use has added up.
pub const TURN_S: u64 = 3600;

pub struct QueuedRequest<'a> {
    pub tenant: &'a str,
    pub user: &'a str,
    pub priority: i32,
    /// The GPUs of all of the request's VMs.
    pub gpus: u32,
    pub queued_at_s: u64,
}

/// Tells how much each tenant and user has used recently, and how much a tenant is entitled to.
pub trait FairShares {
    /// Returns the recent GPU-seconds of one user, or of the whole tenant if `user` is `None`.
    fn used_gpu_s(&self, tenant: &str, user: Option<&str>) -> u64;
    fn weight(&self, tenant: &str) -> u32;
}

/// The requests of one tenant or one user.
struct Subqueue {
    used_gpu_s: u64,
    /// Indexes into the list of all requests, in the order in which this tenant or user wants them served.
    requests: VecDeque<usize>,
}

/// Sorts the queue. `requests` must be sorted by age, the oldest first. Returns indexes into `requests`.
pub fn serving_order(requests: &[QueuedRequest], shares: &impl FairShares, now_s: u64) -> Vec<usize> {
    let mut order = Vec::new();
    let mut by_tenant_and_user = BTreeMap::<&str, BTreeMap<&str, Vec<usize>>>::new();
    for (index, request) in requests.iter().enumerate() {
        let is_tenants_oldest = !by_tenant_and_user.contains_key(request.tenant);
        let is_overdue = is_tenants_oldest && now_s.saturating_sub(request.queued_at_s) >= MAX_WAIT_S;
        let by_user = by_tenant_and_user.entry(request.tenant).or_default();
        if is_overdue || request.priority > MAX_TENANT_PRIORITY {
            order.push(index);
        } else {
            by_user.entry(request.user).or_default().push(index);
        }
    }
    // Urgent requests sort by their priority. Overdue requests all tie behind them, and so stay sorted by age.
    order.sort_by_key(|index| Reverse(requests[*index].priority.max(MAX_TENANT_PRIORITY)));

    let mut tenants = Vec::new();
    for (tenant, by_user) in by_tenant_and_user {
        let mut users = Vec::new();
        for (user, mut indexes) in by_user {
            indexes.sort_by_key(|index| Reverse(requests[*index].priority));
            users.push(Subqueue { used_gpu_s: shares.used_gpu_s(tenant, Some(user)), requests: indexes.into() });
        }
        let merged = take_turns(requests, users, |used_gpu_s, request| (Reverse(request.priority), used_gpu_s));
        tenants.push(Subqueue { used_gpu_s: shares.used_gpu_s(tenant, None), requests: merged });
    }
    order.extend(take_turns(requests, tenants, |used_gpu_s, request| {
        used_gpu_s * 1000 / u64::from(shares.weight(request.tenant).max(1))
    }));
    order
}

/// Merges subqueues. Each turn goes to the subqueue with the lowest `sort_key`, which is computed from the subqueue's
/// use so far and its next request. A tie goes to the older request. A turn adds to the use of the subqueue that got
/// it.
fn take_turns<Key: Ord>(
    requests: &[QueuedRequest],
    mut subqueues: Vec<Subqueue>,
    sort_key: impl Fn(u64, &QueuedRequest) -> Key,
) -> VecDeque<usize> {
    let next_turn = |subqueue_index: usize, subqueue: &Subqueue| {
        let request_index = *subqueue.requests.front()?;
        let key = sort_key(subqueue.used_gpu_s, &requests[request_index]);
        Some(Reverse((key, request_index, subqueue_index)))
    };
    let mut turns: BinaryHeap<_> =
        subqueues.iter().enumerate().filter_map(|(index, subqueue)| next_turn(index, subqueue)).collect();
    let mut merged = VecDeque::new();
    while let Some(Reverse((_, request_index, subqueue_index))) = turns.pop() {
        merged.push_back(request_index);
        let subqueue = &mut subqueues[subqueue_index];
        subqueue.requests.pop_front();
        subqueue.used_gpu_s += u64::from(requests[request_index].gpus.max(1)) * TURN_S;
        turns.extend(next_turn(subqueue_index, subqueue));
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tenant a has used just over two turns, all of them by ann. Tenant c has three times the weight of the others.
    struct ExampleShares;

    impl FairShares for ExampleShares {
        fn used_gpu_s(&self, tenant: &str, user: Option<&str>) -> u64 {
            if tenant == "a" && user != Some("al") { 2 * TURN_S + 1 } else { 0 }
        }

        fn weight(&self, tenant: &str) -> u32 {
            if tenant == "c" { 3 } else { 1 }
        }
    }

    /// Queues one request for each pair of a user and a priority. A user's tenant is the first letter of the user's
    /// name. Returns the order as text, in which each request is its user and its index.
    fn order_of(users_and_priorities: &[(&'static str, i32)], now_s: u64) -> String {
        let mut requests = Vec::new();
        for &(user, priority) in users_and_priorities {
            requests.push(QueuedRequest { tenant: &user[..1], user, priority, gpus: 1, queued_at_s: 0 });
        }
        let order = serving_order(&requests, &ExampleShares, now_s);
        order.into_iter().map(|index| format!("{}{index} ", requests[index].user)).collect()
    }

    #[test]
    fn those_that_have_used_the_least_go_first_and_then_turns_alternate() {
        let users = ["ann", "ann", "al", "bo", "bo", "bo", "bo"].map(|user| (user, 0));
        assert_eq!(order_of(&users, 0), "bo3 bo4 bo5 al2 bo6 ann0 ann1 ");
        assert_eq!(order_of(&users, MAX_WAIT_S), "ann0 bo3 bo4 bo5 bo6 al2 ann1 ");
        let weighted_users = ["bo", "bo", "cy", "cy", "cy", "cy"].map(|user| (user, 0));
        assert_eq!(order_of(&weighted_users, 0), "bo0 cy2 cy3 cy4 bo1 cy5 ");
    }

    #[test]
    fn a_priority_counts_within_its_tenant_unless_it_is_urgent() {
        assert_eq!(order_of(&[("al", 0), ("ann", 100), ("bo", -5), ("bo", 0)], 0), "bo3 bo2 ann1 al0 ");
        assert_eq!(order_of(&[("bo", 0), ("ann", 101), ("ann", 500)], 0), "ann2 ann1 bo0 ");
    }
}
