//! Packs pending pods onto the nodes that there are or will be, and onto as few new ones as it can. Pure.
//!
//! It knows resources, node selectors, node affinity and taints. For all else, such as a pod's affinity or its volumes,
//! it learns from the scheduler: see [`Bin::is_settled`].

use std::collections::HashSet;

use super::objects::{Amounts, Expression, Labels, Pod, Taint, Term, Toleration};

/// For the rounding of thousandths of a core.
const SLACK: f64 = 1e-6;
/// And tolerations, since each of one meets each of the other.
const MAX_TAINTS: usize = 64;

#[derive(Debug, Clone, Default)]
pub struct Shape {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub room: Amounts,
}

/// A node, or the place of one.
#[derive(Debug, Default)]
pub struct Bin {
    /// Its VM's id. Empty if it has none yet.
    pub vm_id: String,
    pub pool_id: String,
    /// What it may turn out to be.
    pub shapes: Vec<Shape>,
    /// The scheduler has it.
    pub is_open: bool,
    /// The scheduler has had it as it is for long enough, so a pod that has waited as long does not fit there.
    pub is_settled: bool,
    pub is_empty: bool,
    /// A pending pod is to go there.
    pub is_wanted: bool,
}

pub struct Offer {
    pub pool_id: String,
    pub shapes: Vec<Shape>,
    /// How many more nodes it may have.
    pub spare: u32,
    pub taken: u32,
    /// It would have had more.
    pub is_short: bool,
}

pub struct Wish {
    pub pod: Pod,
    pub is_old: bool,
}

impl Expression {
    fn holds(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        let numbers = || value?.parse::<i64>().ok().zip(self.values.first()?.parse::<i64>().ok());
        match self.operator.as_str() {
            "In" => value.is_some_and(|it| self.values.contains(it)),
            "NotIn" => value.is_none_or(|it| !self.values.contains(it)),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(own, bound)| own > bound),
            "Lt" => numbers().is_some_and(|(own, bound)| own < bound),
            _ => false,
        }
    }
}

impl Toleration {
    fn covers(&self, taint: &Taint) -> bool {
        ["", &taint.key].contains(&self.key.as_str())
            && ["", &taint.effect].contains(&self.effect.as_str())
            && (self.operator == "Exists" || self.value == taint.value)
    }
}

impl Shape {
    fn takes(&self, pod: &Pod, requests: &Amounts) -> bool {
        // Fields can only name nodes that exist.
        let holds = |term: &Term| {
            term.match_fields.is_empty() && term.match_expressions.iter().all(|it| it.holds(&self.labels))
        };
        let is_tolerated = |it: &Taint| {
            it.effect == "PreferNoSchedule" || pod.spec.tolerations.iter().take(MAX_TAINTS).any(|own| own.covers(it))
        };
        requests.iter().all(|(resource, amount)| *amount <= self.room.get(resource).unwrap_or(&0.0) + SLACK)
            && pod.spec.node_selector.iter().all(|(key, value)| self.labels.get(key) == Some(value))
            && pod
                .spec
                .affinity
                .node_affinity
                .required
                .as_ref()
                .is_none_or(|it| it.node_selector_terms.iter().any(holds))
            && self.taints.iter().take(MAX_TAINTS).all(is_tolerated)
    }

    pub fn occupy(&mut self, requests: &Amounts) {
        self.room.iter_mut().for_each(|(resource, left)| *left -= requests.get(resource).unwrap_or(&0.0));
    }
}

fn gpus_in(requests: &Amounts) -> u64 {
    requests.iter().filter(|(resource, _)| resource.ends_with("/gpu")).map(|(_, count)| *count as u64).sum()
}

/// The first bins and the first offers are taken first. `hopeless` has pods' uids, each with a pool whose empty node
/// did not take it, and gets those that are found now.
pub fn pack(wishes: &[Wish], bins: &mut Vec<Bin>, offers: &mut [Offer], hopeless: &mut HashSet<(String, String)>) {
    let mut wishes: Vec<_> = wishes.iter().map(|wish| (wish, wish.pod.requests())).collect();
    wishes.sort_by_key(|(_, requests)| std::cmp::Reverse(gpus_in(requests)));
    for (Wish { pod, is_old }, requests) in wishes {
        let fits = |shapes: &[Shape]| shapes.iter().any(|shape| shape.takes(pod, &requests));
        let key = |pool_id: &String| (pod.metadata.uid.clone(), pool_id.clone());
        let may_take = |bin: &Bin| match bin.is_open {
            true => !(bin.is_settled && *is_old),
            false => !hopeless.contains(&key(&bin.pool_id)),
        };
        let mut found = bins.iter().position(|bin| may_take(bin) && fits(&bin.shapes));
        for offer in offers.iter_mut().filter(|offer| fits(&offer.shapes)) {
            if found.is_some() || hopeless.contains(&key(&offer.pool_id)) {
                continue;
            }
            let is_spurned = |bin: &Bin| bin.pool_id == offer.pool_id && bin.is_open && bin.is_empty && !bin.is_wanted;
            if bins.iter().any(is_spurned) {
                hopeless.insert(key(&offer.pool_id));
            } else if offer.taken == offer.spare {
                offer.is_short = true;
            } else {
                (offer.taken, found) = (offer.taken + 1, Some(bins.len()));
                bins.push(Bin { pool_id: offer.pool_id.clone(), shapes: offer.shapes.clone(), ..Bin::default() });
            }
        }
        if let Some(bin) = found.map(|position| &mut bins[position]) {
            bin.shapes.retain(|shape| shape.takes(pod, &requests));
            bin.shapes.iter_mut().for_each(|shape| shape.occupy(&requests));
            bin.is_wanted = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn shape(gpus: f64) -> Shape {
        Shape {
            labels: [("model".to_owned(), format!("x{gpus}"))].into(),
            taints: Vec::from_iter((gpus == 8.0).then(|| Taint {
                key: "big".into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            })),
            room: [("pods", 110.0), ("cpu", 4.0), ("nvidia.com/gpu", gpus)]
                .map(|(it, amount)| (it.to_owned(), amount))
                .into(),
        }
    }

    fn pod(gpus: u32, mut spec: Value) -> Pod {
        spec["containers"] = json!([{"resources": {"requests": {"nvidia.com/gpu": gpus.to_string(), "cpu": "100m"}}}]);
        serde_json::from_value(json!({"metadata": {"uid": gpus.to_string()}, "spec": spec})).unwrap()
    }

    /// The new nodes of pools with 1, 4 and 8 GPUs, each of which may have three, and how many pairs are hopeless.
    fn new_nodes(pods: &[Pod], is_old: bool, mut bins: Vec<Bin>) -> ([u32; 3], usize) {
        let offer = |gpus: f64| Offer {
            pool_id: gpus.to_string(),
            shapes: vec![shape(gpus)],
            spare: 3,
            taken: 0,
            is_short: false,
        };
        let (mut offers, mut hopeless) = ([1.0, 4.0, 8.0].map(offer), HashSet::new());
        pack(
            &Vec::from_iter(pods.iter().map(|pod| Wish { pod: pod.clone(), is_old })),
            &mut bins,
            &mut offers,
            &mut hopeless,
        );
        (offers.map(|offer| offer.taken), hopeless.len())
    }

    #[test]
    fn pods_get_the_fewest_and_smallest_nodes_that_take_them() {
        let plain = |counts: &[u32]| Vec::from_iter(counts.iter().map(|gpus| pod(*gpus, json!({}))));
        assert_eq!(new_nodes(&plain(&[1, 3, 2, 2]), false, vec![]).0, [0, 2, 0]);
        assert_eq!(new_nodes(&plain(&[1; 5]), false, vec![]).0, [3, 1, 0]);
        assert_eq!(new_nodes(&plain(&[0; 41]), false, vec![]).0, [2, 0, 0]);
        assert_eq!(new_nodes(&plain(&[4; 9]), false, vec![]).0, [0, 3, 0]);
        assert_eq!(new_nodes(&plain(&[8, 9]), false, vec![]).0, [0, 0, 0]);

        let tolerations = json!([{"key": "big", "operator": "Exists"}]);
        let terms = json!([{"matchExpressions": [{"key": "model", "operator": "NotIn", "values": ["x1", "x4"]}]}]);
        let affinity =
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        assert_eq!(
            new_nodes(&[pod(1, json!({"tolerations": tolerations, "affinity": affinity}))], false, vec![]).0,
            [0, 0, 1]
        );
        assert_eq!(new_nodes(&[pod(1, json!({"nodeSelector": {"model": "x4"}}))], false, vec![]).0, [0, 1, 0]);
    }

    #[test]
    fn the_scheduler_has_the_last_word_and_an_empty_node_is_never_doubled() {
        let node = |is_open, is_settled, is_empty| {
            vec![Bin { pool_id: "4".into(), shapes: vec![shape(4.0)], is_open, is_settled, is_empty, ..Bin::default() }]
        };
        let pods = [pod(2, json!({}))];
        assert_eq!(new_nodes(&pods, true, node(false, false, true)), ([0, 0, 0], 0), "one is on its way");
        assert_eq!(new_nodes(&pods, false, node(true, true, false)), ([0, 0, 0], 0), "it has yet to try");
        assert_eq!(new_nodes(&pods, true, node(true, true, false)), ([0, 1, 0], 0), "its pods may be in the way");
        assert_eq!(new_nodes(&pods, true, node(true, true, true)), ([0, 0, 0], 1), "another would be no better");
    }
}
