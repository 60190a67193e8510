//! Which pools and hosts a caller sees, and which it manages.

use gpucloud_state::store::{Host, Pool};
use gpucloud_state::{CLOUD, State, not_found};
use tonic::Status;

use super::call::Call;

impl<T> Call<T> {
    /// It is the operator, or in the pool's provider. The gate has checked its role there.
    pub(super) fn manages(&self, pool: &Pool) -> bool {
        self.caller.is_operator() || pool.tenant_id == self.tenant()
    }

    pub(super) fn sees_pool(&self, pool: &Pool) -> bool {
        self.caller.is_operator() || pool.is_shown_to(self.tenant())
    }

    pub(super) fn sees(&self, state: &State, host: &Host) -> bool {
        self.sees_pool(state.pool_of(host))
            || state.market.meters.rented_on(&host.id).any(|meter| meter.charge().tenant_id == self.tenant())
    }

    pub(super) fn seen_pool<'a>(&self, state: &'a State, name: &str) -> Result<&'a Pool, Status> {
        Ok(Some(state.pool(name)?).filter(|pool| self.sees_pool(pool)).ok_or_else(|| not_found::<Pool>(name.trim()))?)
    }

    pub(super) fn seen_host<'a>(&self, state: &'a State, name: &str) -> Result<&'a Host, Status> {
        let host = state.fleet.hosts.find(CLOUD, name)?;
        Ok(self.sees(state, host).then_some(host).ok_or_else(|| not_found::<Host>(name.trim()))?)
    }

    pub(super) fn check_manages(&self, pool: &Pool) -> Result<(), Status> {
        let who = if pool.is_operators() { "an operator" } else { "its provider" };
        let refusal = || Status::permission_denied(format!("in the pool {}, only {who} can do this", pool.name));
        self.manages(pool).then_some(()).ok_or_else(refusal)
    }

    pub(super) fn own_pool<'a>(&self, state: &'a State, name: &str) -> Result<&'a Pool, Status> {
        let pool = self.seen_pool(state, name)?;
        self.check_manages(pool).map(|()| pool)
    }

    pub(super) fn own_host<'a>(&self, state: &'a State, name: &str) -> Result<&'a Host, Status> {
        let host = self.seen_host(state, name)?;
        self.check_manages(state.pool_of(host)).map(|()| host)
    }

    /// For data that is put on a host by name, which no offer covers.
    pub(super) fn host_for_data<'a>(&self, state: &'a State, name: &str) -> Result<&'a Host, Status> {
        let host = self.seen_host(state, name)?;
        let refusal = || format!("the host {name} is another party's; leave --host out, and it goes where its VM is");
        (!state.is_foreign(host, self.tenant())).then_some(host).ok_or_else(|| Status::failed_precondition(refusal()))
    }
}
