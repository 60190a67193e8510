//! The time of one decision in the scheduler alone, on a fleet and on one of ten times its size.

use std::collections::BTreeSet;
use std::time::Duration;

use gpucloud_api::gpu::Catalogue;
use gpucloud_scheduler::Request;
use gpucloud_scheduler::replay::{Job, Replay, plain_host};

use crate::trace::{self, FILL_LISTS, Machine, Wish};
use crate::{percentile, timed, verdict};

const LARGER: usize = 10;
const ROUNDS: usize = 5;

pub fn run() -> bool {
    if !trace::is_given("decisions") {
        return false;
    }
    let machines = trace::machines("hosts");
    println!("The mean time of a decision, on {} hosts and on {LARGER} times as many", machines.len());
    let cases = FILL_LISTS.map(|list| (list, None)).into_iter().chain([(FILL_LISTS[1], Some(FILL_LISTS[0]))]);
    cases.fold(true, |met, (list, spot_list)| {
        let (wishes, spot) = (trace::wishes(list), spot_list.map(trace::wishes).unwrap_or_default());
        let rounds = (0..ROUNDS).map(|_| [1, LARGER].map(|copies| mean(&machines, &spot, &wishes, copies)));
        let (small, large): (Vec<_>, Vec<_>) = rounds.map(|[small, large]| (small, large)).unzip();
        let (small, large) = (percentile(&small, 50), percentile(&large, 50));
        let (ratio, evicting) =
            (large.div_duration_f64(small), spot_list.map_or("", |_| ", on a fleet full of spot VMs"));
        let figure = format!("{list}{evicting}: {small:.1?} and {large:.1?}, {ratio:.2} times as long");
        verdict(&figure, "at most 2", ratio <= 2.0) & met
    })
}

/// The hosts and both lists are taken `copies` times over. Requests come a second apart, and the spot ones first.
fn mean(machines: &[Machine], spot: &[Wish], wishes: &[Wish], copies: usize) -> Duration {
    let (catalogue, models) = (Catalogue::builtin(), BTreeSet::from_iter(machines.iter().map(|it| it.model.clone())));
    let host = |(number, Machine { model, size: [gpus, vcpus, memory_mib], .. }): (usize, &Machine)| {
        let rank = catalogue.stand_in(model).map_or(0, |known| known.rank);
        plain_host(&number.to_string(), (model, rank), *gpus, *vcpus, *memory_mib)
    };
    let mut replay = Replay::on(repeated(machines, copies).enumerate().map(host));
    let all = repeated(spot, copies).map(|wish| (wish, true)).chain(repeated(wishes, copies).map(|wish| (wish, false)));
    let job = |(now_s, (Wish { models: wanted, size: [gpus, vcpus, memory_mib], .. }, spot)): (u64, (&Wish, bool))| {
        let models = if wanted.is_empty() { models.iter().cloned().collect() } else { wanted.clone() };
        let (gpus, vcpus, memory_mib) = (*gpus, Some(*vcpus), Some(*memory_mib));
        Job { request: Request { gpus, models, vcpus, memory_mib, spot, now_s, ..Request::default() }, run_s: None }
    };
    let jobs: Vec<_> = (0..).zip(all).map(job).collect();
    let (earlier, measured) = jobs.split_at(spot.len() * copies);
    earlier.iter().for_each(|job| replay.decide(job));
    timed(|| measured.iter().for_each(|job| replay.decide(job))) / measured.len() as u32
}

fn repeated<T>(items: &[T], copies: usize) -> impl Iterator<Item = &T> {
    items.iter().cycle().take(items.len() * copies)
}
