use gpucloud_api::v1::billing_service_server::BillingService;
use gpucloud_api::v1::ledger_entry::Kind;
use gpucloud_api::v1::*;
use gpucloud_common::money::{MAX_AMOUNT, checked};
use gpucloud_common::text::quoted;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{self, Payment, RequestKey};
use gpucloud_state::{entry_in, payment_key};
use tonic::{Code, Request, Response, Status};

use super::Api;
use super::call::{Call, Reply, short_text};

/// A payment is tried again whenever another of its tenant's has slipped in.
const MAX_ATTEMPTS: usize = 256;

#[tonic::async_trait]
impl BillingService for Api {
    async fn get_credit(&self, request: Request<GetCreditRequest>) -> Reply<Credit> {
        self.call(request)?.reply_with_credit()
    }

    async fn add_credit(&self, request: Request<PaymentRequest>) -> Reply<Credit> {
        self.call(request)?.pay(Kind::Credit).await
    }

    async fn refund_credit(&self, request: Request<PaymentRequest>) -> Reply<Credit> {
        self.call(request)?.pay(Kind::Refund).await
    }

    async fn pay_out(&self, request: Request<PaymentRequest>) -> Reply<Credit> {
        self.call(request)?.pay(Kind::Payout).await
    }

    async fn set_budget(&self, request: Request<SetBudgetRequest>) -> Reply<Credit> {
        let call = self.call(request)?;
        let budget_micros = checked("a budget", call.message.budget_micros, MAX_AMOUNT)?;
        call.commit(|_| Ok(Action::SetBudget(store::SetBudget { tenant_id: call.tenant().to_owned(), budget_micros })))
            .await?;
        call.reply_with_credit()
    }

    async fn get_usage(&self, request: Request<GetUsageRequest>) -> Reply<GetUsageResponse> {
        self.call(request)?.usage().await.map(Response::new)
    }

    async fn list_charges(&self, request: Request<ListChargesRequest>) -> Reply<ListChargesResponse> {
        self.call(request)?.charges().await.map(Response::new)
    }

    async fn get_invoice(&self, request: Request<GetInvoiceRequest>) -> Reply<Invoice> {
        self.call(request)?.invoice().await.map(Response::new)
    }

    async fn list_ledger(&self, request: Request<ListLedgerRequest>) -> Reply<ListLedgerResponse> {
        self.call(request)?.ledger().await.map(Response::new)
    }
}

impl<T> Call<T> {
    fn reply_with_credit(&self) -> Reply<Credit> {
        self.reply(|state| {
            let (funds, account) =
                (state.funds(self.tenant(), self.leader.ambient.now_ms()), state.account(self.tenant()));
            Ok(Credit {
                tenant: state.tenant_name(self.tenant()),
                currency: state.currency().to_owned(),
                balance_micros: funds.balance_micros,
                hourly_micros: funds.hourly_micros,
                spent_micros: funds.spent_micros,
                budget_micros: funds.budget_micros,
                runway_s: funds.runway().map(|(seconds, _)| seconds.try_into().unwrap_or(u32::MAX)),
                is_exhausted: account.is_exhausted,
                earnings_micros: state.unpaid_earnings_micros(self.tenant()),
            })
        })
    }
}

impl Call<PaymentRequest> {
    async fn pay(&self, kind: Kind) -> Reply<Credit> {
        let PaymentRequest { amount_micros, key, reference } = &self.message;
        if checked("an amount", Some(*amount_micros), MAX_AMOUNT)? == Some(0) {
            return Err(Status::invalid_argument("the amount must be above 0"));
        }
        let (key, reference) = (short_text("--key", key)?, short_text("--reference", reference)?);
        let wanted = PaymentRequest { amount_micros: *amount_micros, key, reference };
        let paid = self.once(async |request| {
            for _ in 1..MAX_ATTEMPTS {
                match self.attempt(kind, &wanted, request.clone()).await {
                    Err(clash) if clash.code() == Code::Aborted => {}
                    outcome => return outcome,
                }
            }
            self.attempt(kind, &wanted, request).await
        });
        paid.await?;
        self.reply_with_credit()
    }

    async fn attempt(
        &self,
        kind: Kind,
        wanted: &PaymentRequest,
        request: Option<RequestKey>,
    ) -> Result<String, Status> {
        // Before the key is looked up, so that a payment which that misses has changed the count.
        let earlier_payments = self.leader.read(|state| state.account(self.tenant()).payments);
        let key = payment_key(self.tenant(), &wanted.key);
        let rows =
            self.leader.replica.history.forwards(&key, &key, 1).map_err(|cause| self.leader.unavailable(cause))?;
        let Some(earlier) = rows.first().and_then(|row| entry_in(&row.key, &row.value)) else {
            let (tenant_id, kind) = (self.tenant().to_owned(), kind.into());
            let payment = Payment { tenant_id, kind, request: Some(wanted.clone()), earlier_payments };
            return self.leader.commit(request, Action::Pay(payment)).await;
        };
        let LedgerEntry { amount_micros, reference, .. } = earlier.entry();
        if (earlier.entry().kind(), *amount_micros, reference) != (kind, wanted.amount_micros, &wanted.reference) {
            let key = quoted(&wanted.key);
            return Err(Status::already_exists(format!(
                "the key {key} was used for a different payment; give a new one"
            )));
        }
        self.leader.confirm().await.map(|()| String::new())
    }
}
