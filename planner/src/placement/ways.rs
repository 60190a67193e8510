//! The ways in which a VM could get its place, in the order in which they are tried: a pool, and there an offer or none.

use gpucloud_common::Rejection;
use gpucloud_common::money::{decimal, format_money};
use gpucloud_state::store::{Host, Offer, Pool, PriceLimit, Vm};
use gpucloud_state::{Object, State};

use crate::hours::close_time_ms;

/// The lot of the units that are on no offer.
pub const FREE_LOT: &str = "";

#[derive(Clone)]
pub struct Way<'a> {
    pub pool: &'a Pool,
    pub offer: Option<&'a Offer>,
    /// `None` for any unit.
    pub lot: Option<&'a str>,
    pub takes_back: bool,
    pub close_time_ms: i64,
    /// Why it cannot be taken just now.
    pub bar: Option<String>,
    /// No waiting lifts that.
    pub is_hopeless: bool,
}

/// `anchor` is the host that has some of its data.
pub fn pools_for<'a>(state: &'a State, vm: &'a Vm, anchor: Option<&Host>) -> Result<Vec<&'a Pool>, Rejection> {
    let refused = |cause: String| Err(Rejection::wrong_state(cause));
    match (anchor.map(|host| state.pool_of(host)), vm.spec().pool_id.as_str()) {
        (Some(home), _) if home.is_asked_by(vm) || (vm.has_disk() && !home.is_foreign_to(&vm.tenant_id)) => {
            Ok(vec![home])
        }
        (Some(Pool { name, .. }), _) => {
            refused(format!("a volume or a share of it is in the pool {name}; give --pool {name}"))
        }
        (None, "") => Ok(state.market.pools.in_scope(&vm.tenant_id, "").chain([state.operators_pool()]).collect()),
        (None, id) => {
            state.pool(id).map_or_else(|_| refused("its pool has been deleted".to_owned()), |pool| Ok(vec![pool]))
        }
    }
}

/// Ends a sentence about an offer whose prices are above those that the VM's owner has agreed to.
fn ask_for_consent(state: &State, vm: &Vm, raised: PriceLimit) -> String {
    let money = |micros| format_money(micros, state.currency());
    if let Some((price, most)) = raised.price_micros.zip(vm.spec().max_price_micros) {
        return format!("costs {} for a GPU-hour, which is above its --max-price, {}", money(price), money(most));
    }
    let prices = [
        (raised.price_micros, "GPU-hour", "--accept-price"),
        (raised.disk_price_micros, "GiB-month", "--accept-disk-price"),
    ];
    let (costs, flags): (Vec<_>, Vec<_>) = prices
        .into_iter()
        .filter_map(|(price, unit, flag)| {
            Some((format!("{} for a {unit}", money(price?)), format!("{flag} {}", decimal(price?))))
        })
        .unzip();
    format!(
        "costs {}, which is above what it last paid; `gcloudctl vm start {} {}` agrees to that",
        costs.join(" and "),
        vm.name,
        flags.join(" ")
    )
}

fn by_offer<'a>(state: &State, vm: &Vm, count: u32, way: Way<'a>, offer: &'a Offer, now_ms: i64) -> Way<'a> {
    let spot = vm.spec().spot;
    let (price, opening) = (offer.price_for(spot), close_time_ms(offer, now_ms, state.spot_notice_s()));
    let of_offer = |cause: &str| Some(format!("the offer of {} in the pool {} {cause}", offer.gpu, way.pool.name));
    let is_spot_only = !spot && !offer.schedule.is_empty();
    let bar = match (&opening, vm.prices_without_consent(offer)) {
        _ if is_spot_only => of_offer("has a schedule, and so is only for --spot"),
        (Err(cause), _) => of_offer(cause),
        (_, Some(raised)) => of_offer(&ask_for_consent(state, vm, raised)),
        _ => {
            let hourly = price.saturating_mul((vm.spec().gpu().count * count).into());
            state.check_funds(&vm.tenant_id, hourly, now_ms).err().map(|lack| lack.message)
        }
    };
    let is_hopeless = is_spot_only || offer.has_ended(now_ms);
    Way { offer: Some(offer), lot: Some(&offer.id), close_time_ms: opening.unwrap_or(0), bar, is_hopeless, ..way }
}

/// In one pool, the cheapest first. `count` such VMs are to start together.
pub fn ways_in<'a>(
    state: &'a State,
    vm: &Vm,
    count: u32,
    pool: &'a Pool,
    now_ms: i64,
) -> Result<Vec<Way<'a>>, Rejection> {
    let (spec, name) = (vm.spec(), pool.name());
    let free = Way { pool, offer: None, lot: None, takes_back: false, close_time_ms: 0, bar: None, is_hopeless: false };
    let mut offers: Vec<_> = state.market.offers.in_scope(&pool.id, "").collect();
    if state.owns_pool(&vm.tenant_id, pool) {
        return Ok(vec![Way { takes_back: state.market.meters.renters().next().is_some(), ..free }]);
    }
    let refusal = match () {
        () if pool.is_operators() && (offers.is_empty() || spec.gpu().count == 0) => return Ok(vec![free]),
        () if pool.is_operators() => None,
        () if !pool.admits(&vm.tenant_id) => Some(format!("this tenant may not rent in the pool {name}")),
        () if spec.gpu().count == 0 => Some(format!("the pool {name} rents out only VMs that have a --gpu")),
        () => (vm.needs_trust() && !spec.trusts_provider).then(|| {
            format!(
                "the provider of the pool {name} could use its shares and its cluster; --trust-provider allows that"
            )
        }),
    };
    refusal.map_or(Ok(()), |cause| Err(Rejection::wrong_state(cause)))?;
    offers.retain(|_| pool.admits(&vm.tenant_id));
    offers.sort_by_key(|offer| (offer.price_for(spec.spot), offer.disk_price_micros));
    let for_nothing = pool.is_operators().then(|| Way { lot: Some(FREE_LOT), ..free.clone() });
    let rented = offers.into_iter().map(|offer| by_offer(state, vm, count, free.clone(), offer, now_ms));
    Ok(for_nothing.into_iter().chain(rented).collect())
}
