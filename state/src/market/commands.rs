//! The commands of this part of the state, and their lines in the audit trail.

use std::ops::ControlFlow;

use gpucloud_common::money::format_money;

use crate::audit::events::{about, happening};
use crate::store::command::Action;
use crate::store::{Happening, Offer};
use crate::{Applied, CLOUD, State};

impl State {
    /// Applies a command of this part, and passes any other on.
    pub(crate) fn apply_to_market(&mut self, action: Action) -> ControlFlow<Applied, Action> {
        ControlFlow::Break(match action {
            Action::CreatePool(pool) => self.create_pool(pool),
            Action::UpdatePool(update) => self.update_pool(update),
            Action::DeletePool(id) => self.delete_pool(&id),
            Action::PutOffer(put) => self.put_offer(put),
            Action::DeleteOffer(id) => self.delete_offer(&id),
            Action::EndRental(end) => self.end_rental(end),
            Action::Tick(tick) => self.tick(tick),
            Action::Pay(payment) => self.pay(payment),
            Action::SetBudget(set) => self.set_budget(set),
            Action::Exhaust(tenant_id) => self.exhaust(&tenant_id),
            Action::Forewarn(warning) => self.forewarn(warning),
            Action::Forfeit(id) => self.forfeit(&id),
            other => return ControlFlow::Continue(other),
        })
    }

    /// The audit event of a command of this part. The cloud's routine has none.
    pub(crate) fn describe_in_market(&self, action: &Action, _tenant_id: &str) -> Option<Happening> {
        let owned = |verb: &str, id: &str| self.possession(id).ok().map(|owned| Happening::to(&owned, verb));
        let provider = |pool: &str| self.pool(pool).map_or(CLOUD, |pool| &pool.tenant_id);
        let offer =
            |verb: &str, it: &Offer| happening(&format!("offer.{verb}"), provider(&it.pool_id), &it.id, &it.gpu);
        let money = |micros| format_money(micros, self.currency());
        Some(match action {
            Action::CreatePool(new) => happening("pool.create", &new.tenant_id, &new.id, &new.name),
            Action::UpdatePool(update) => {
                update.pool.as_ref().map(|it| happening("pool.update", &it.tenant_id, &it.id, &it.name))?
            }
            Action::DeletePool(id) => about(&self.market.pools, "pool.delete", provider(id), id),
            Action::PutOffer(put) => {
                let new = put.offer.as_ref()?;
                let prices = format!("{}, spot from {}", money(new.price_micros), money(new.price_for(true)));
                offer(if put.old.is_some() { "update" } else { "create" }, new).because(prices)
            }
            Action::DeleteOffer(id) => offer("delete", self.market.offers.require(id).ok()?),
            Action::EndRental(end) if end.is_eviction => {
                let pool_id = &self.compute.vms.require(&end.vm_id).ok()?.live_rental()?.pool_id;
                happening("rental.evict", provider(pool_id), &end.rental_id, &end.rental_id).because(&end.reason)
            }
            Action::Pay(payment) => {
                let action = format!("payment.{}", payment.kind().as_str_name().to_lowercase());
                about(&self.access.tenants, &action, &payment.tenant_id, &payment.tenant_id)
                    .because(money(payment.request.as_ref()?.amount_micros))
            }
            Action::SetBudget(set) => about(&self.access.tenants, "budget.set", &set.tenant_id, &set.tenant_id)
                .because(set.budget_micros.map_or("none".to_owned(), money)),
            Action::Exhaust(id) => about(&self.access.tenants, "tenant.run-out", id, id)
                .because(format!("of its {}", self.shortfall(id, self.now_ms)?.noun())),
            Action::Forfeit(id) => owned("delete", id)?.because("its grace period is over"),
            _ => return None,
        })
    }
}
