//! The operator's settings for the whole cloud.

use std::sync::LazyLock;
use std::time::Duration;

use gpucloud_common::Rejection;

use crate::store::Settings;
use crate::{Applied, Object, State, Topic};

const DEFAULT_CERTIFICATE_LIFETIME_S: u32 = 30 * 86_400;
const DEFAULT_CURRENCY: &str = "USD";
const DEFAULT_BID_MARGIN_BP: u32 = 1000;
const DEFAULT_GRACE_PERIOD_S: u32 = 7 * 86_400;
pub(crate) const DEFAULT_JOB_RETENTION_S: u32 = 7 * 86_400;

impl State {
    pub fn settings(&self) -> &Settings {
        static NONE: LazyLock<Settings> = LazyLock::new(Settings::default);
        self.cloud.settings.as_ref().unwrap_or(&NONE)
    }

    pub(crate) fn configure(&mut self, mut settings: Settings) -> Applied {
        if !self.runs_protocol(2) {
            settings.job_retention_s = None;
        }
        let has_amounts =
            || self.market.offers.all().next().is_some() || self.access.tenants.all().any(|it| it.account.is_some());
        if settings.currency.as_deref().unwrap_or(DEFAULT_CURRENCY) != self.currency() && has_amounts() {
            return Err(Rejection::wrong_state(format!(
                "the cloud has prices or payments in {}, so --currency cannot change",
                self.currency()
            )));
        }
        self.cloud.settings = Some(settings);
        self.changes.extend([Topic::Settings, Topic::Surroundings]);
        self.fleet.touched_hosts.get_mut().unwrap().extend(self.fleet.hosts.all().map(Object::id));
        self.rebuild_catalogue();
        Ok(self.cloud.id.clone())
    }

    pub fn certificate_lifetime(&self) -> Duration {
        let given = Some(self.settings().certificate_lifetime_s).filter(|seconds| *seconds > 0);
        Duration::from_secs(given.unwrap_or(DEFAULT_CERTIFICATE_LIFETIME_S).into())
    }

    pub fn spot_min_runtime_s(&self) -> u32 {
        self.settings().spot_min_runtime_s
    }

    pub fn is_open_source_only(&self) -> bool {
        self.settings().open_source_only
    }

    pub fn spot_notice_s(&self) -> u32 {
        self.settings().spot_notice_s
    }

    pub fn currency(&self) -> &str {
        self.settings().currency.as_deref().unwrap_or(DEFAULT_CURRENCY)
    }

    pub fn bid_margin_bp(&self) -> u32 {
        self.settings().bid_margin_bp.unwrap_or(DEFAULT_BID_MARGIN_BP)
    }

    pub fn job_retention_s(&self) -> u32 {
        self.settings().job_retention_s.unwrap_or(DEFAULT_JOB_RETENTION_S)
    }

    pub fn grace_period_s(&self) -> u32 {
        self.settings().grace_period_s.unwrap_or(DEFAULT_GRACE_PERIOD_S)
    }
}
