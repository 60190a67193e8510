//! A VM that starts again pays no more than it last did, unless its owner has agreed to more.

use crate::proto::PriceLimit;
use crate::{Offer, Vm, VmSpec};

impl Vm {
    /// Returns the prices that the owner last agreed to. A new VM has none, and accepts the current prices.
    fn agreed_prices(&self) -> PriceLimit {
        let (last_price, last_disk_price) = match &self.rental {
            Some(rental) => (Some(rental.price_micros), Some(rental.disk_price_micros)),
            // It has run for nothing, and its GPUs may have been put on offer since.
            None if self.has_disk() && self.spec.max_price_micros.is_none() => (Some(0), Some(0)),
            None => (None, None),
        };
        let accepted = self.accepted_prices.unwrap_or_default();
        PriceLimit {
            price_micros: self.spec.max_price_micros.or(accepted.price_micros).or(last_price),
            disk_price_micros: accepted.disk_price_micros.or(last_disk_price),
        }
    }

    /// Returns those prices of the offer that are above what the owner has agreed to.
    pub fn prices_without_consent(&self, offer: &Offer) -> Option<PriceLimit> {
        let agreed = self.agreed_prices();
        let above = |price: i64, most: Option<i64>| most.is_some_and(|most| price > most).then_some(price);
        let raised = PriceLimit {
            price_micros: above(offer.price_for(self.spec.spot), agreed.price_micros),
            disk_price_micros: above(offer.disk_price_micros, agreed.disk_price_micros),
        };
        (raised != PriceLimit::default()).then_some(raised)
    }

    /// An owner who asks for another kind of GPU, or switches between spot and on-demand, accepts the price of that choice.
    pub(crate) fn accept_prices_of(&mut self, new: &VmSpec) {
        let kind =
            |spec: &VmSpec| (spec.spot, spec.gpu().models.clone(), spec.gpu().min_vram_mib, spec.gpu().count > 0);
        if kind(&self.spec) != kind(new) {
            self.accepted_prices = Some(PriceLimit { price_micros: Some(i64::MAX), disk_price_micros: Some(i64::MAX) });
        }
    }
}
