//! Which of a host's free units a VM gets: those that are closest together, from the smallest hole that has them.

use std::cmp::Reverse;

use crate::Unit;
use crate::host::count_gpus;

/// What all of a VM's GPUs have in common.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Spread {
    #[default]
    NvLink,
    Switch,
    NumaNode,
    Host,
}

impl Spread {
    pub const WITHIN_A_HOST: [Self; 3] = [Self::NvLink, Self::Switch, Self::NumaNode];

    fn joins(self, a: &Unit, b: &Unit) -> bool {
        match self {
            _ if std::ptr::eq(a, b) => true,
            Self::NvLink => !a.nvlinks.is_disjoint(&b.nvlinks),
            Self::Switch => !a.switch.is_empty() && a.switch == b.switch,
            Self::NumaNode => a.numa_node == b.numa_node,
            Self::Host => true,
        }
    }
}

/// How many of `free` GPUs are that close to `unit`, for each of [`Spread::WITHIN_A_HOST`].
fn holes_around(unit: &Unit, free: &[&Unit]) -> [usize; 3] {
    Spread::WITHIN_A_HOST.map(|spread| free.iter().filter(|it| spread.joins(unit, it)).map(|it| it.gpus.len()).sum())
}

fn is_flat(free: &[&Unit]) -> bool {
    let is_plain = |unit: &Unit| unit.gpus.len() == 1 && unit.nvlinks.is_empty() && unit.switch.is_empty();
    free.iter().all(|unit| is_plain(unit) && unit.numa_node == free[0].numa_node)
}

/// For each of [`Spread::WITHIN_A_HOST`].
pub(crate) fn largest_holes(free: &[&Unit]) -> [usize; 3] {
    if is_flat(free) {
        return [free.len().min(1), free.len().min(1), free.len()];
    }
    let larger = |a: [usize; 3], b: [usize; 3]| [0, 1, 2].map(|level| a[level].max(b[level]));
    free.iter().map(|unit| holes_around(unit, free)).fold([0; 3], larger)
}

/// Whole units with exactly `gpus` GPUs between them.
pub(crate) fn choose<'a>(free: &[&'a Unit], gpus: usize) -> Option<(Vec<&'a Unit>, Spread)> {
    if gpus == 0 || is_flat(free) {
        return Some((free.get(..gpus)?.to_vec(), if gpus > 1 { Spread::NumaNode } else { Spread::NvLink }));
    }
    // The largest holes first and each in one piece, so that a VM that must span some spans few.
    let mut sorted: Vec<_> = free.iter().map(|unit| (*unit, holes_around(unit, free))).collect();
    sorted.sort_by_key(|&(unit, [link, switch, node])| {
        (Reverse(node), unit.numa_node, Reverse(switch), &unit.switch, Reverse(link), &unit.nvlinks)
    });
    let within = |spread: Spread| {
        let around = |(centre, holes): &(&Unit, [usize; 3])| {
            let near: Vec<_> = sorted.iter().map(|(unit, _)| *unit).filter(|unit| spread.joins(centre, unit)).collect();
            Some((count_gpus(&near), *holes, exactly(&near, gpus)?))
        };
        let centres = if spread == Spread::Host { &sorted[..1] } else { &sorted[..] };
        centres
            .iter()
            .filter_map(around)
            .min_by_key(|(hole, holes, _)| (*hole, *holes))
            .map(|(.., units)| (units, spread))
    };
    Spread::WITHIN_A_HOST.into_iter().chain([Spread::Host]).find_map(within)
}

/// As few units as possible, so that single cards stay free, and among equals the first.
fn exactly<'a>(units: &[&'a Unit], gpus: usize) -> Option<Vec<&'a Unit>> {
    if units.iter().all(|unit| unit.gpus.len() == 1) {
        return units.get(..gpus).map(<[_]>::to_vec);
    }
    let mut best: Vec<Option<Vec<&Unit>>> = vec![None; gpus + 1];
    best[0] = Some(Vec::new());
    for unit in units {
        for total in (unit.gpus.len()..=gpus).rev() {
            if let Some(rest) = &best[total - unit.gpus.len()]
                && best[total].as_ref().is_none_or(|known| rest.len() + 1 < known.len())
            {
                best[total] = Some([rest.as_slice(), &[*unit]].concat());
            }
        }
    }
    best.pop().flatten()
}
