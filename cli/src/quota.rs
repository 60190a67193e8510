use clap::Subcommand;
use gpucloud_api::v1::amounts::OfModel;
use gpucloud_api::v1::quota_service_client::QuotaServiceClient;
use gpucloud_api::v1::*;
use gpucloud_client::{call, list};
use gpucloud_common::units::{format_mib, parse_mib};
use gpucloud_common::{Invalid, invalid};

use crate::error::{Exit, Result};
use crate::limits::parse_count;
use crate::output::{Fields, Show};
use crate::session::Session;

/// `None` lifts it. 0 is a limit like any other.
#[derive(Clone, Copy)]
pub struct Limit(Option<u32>);

fn limit(text: &str, parse: fn(&str) -> std::result::Result<u32, Invalid>) -> std::result::Result<Limit, Invalid> {
    let is_lifted = ["none", "unlimited"].contains(&text.trim().to_lowercase().as_str());
    (!is_lifted).then(|| parse(text.trim())).transpose().map(Limit)
}

fn of_model(text: &str) -> std::result::Result<OfModel, Invalid> {
    let (model, gpus) = text.split_once('=').ok_or_else(|| invalid!("write it as MODEL=N, such as a100=4"))?;
    Ok(OfModel { model: model.to_owned(), gpus: limit(gpus, parse_count)?.0 })
}

#[derive(Subcommand)]
pub enum Command {
    /// Limit what the tenant, or one of its users, has at once; none lifts a limit
    #[command(visible_alias = "update")]
    Set {
        /// An admin can set these; the tenant's own takes an operator
        #[arg(long)]
        user: Option<String>,
        /// On-demand GPUs
        #[arg(long, value_name = "N", value_parser = |text: &str| limit(text, parse_count))]
        gpus: Option<Limit>,
        /// On-demand GPUs of one model or family, as a100=4; may be repeated
        #[arg(long, value_name = "MODEL=N", value_parser = of_model, value_delimiter = ',')]
        model: Vec<OfModel>,
        /// Spot GPUs, which the two above do not count
        #[arg(long, value_name = "N", value_parser = |text: &str| limit(text, parse_count))]
        spot_gpus: Option<Limit>,
        /// Root disks, volumes, snapshots and shares, such as 2T
        #[arg(long, value_name = "SIZE", value_parser = |text: &str| limit(text, parse_mib))]
        disk: Option<Limit>,
    },
    /// Show what the tenant and each of its users have, and may have
    #[command(visible_aliases = ["ls", "get"])]
    List,
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    let Command::Set { user, gpus, model, spot_gpus, disk } = command else {
        return output.list(&list!(client, QuotaServiceClient.list_quotas, ListQuotasRequest, quotas).await?, "");
    };
    if model.is_empty() && gpus.or(spot_gpus).or(disk).is_none() {
        return Err(Exit::Usage.because("nothing to set; give --gpus, --model, --spot-gpus or --disk"));
    }
    let [lift_gpus, lift_spot_gpus, lift_disk] =
        [gpus, spot_gpus, disk].map(|given| matches!(given, Some(Limit(None))));
    let [gpus, spot_gpus, disk_mib] = [gpus, spot_gpus, disk].map(|given| given.and_then(|Limit(limit)| limit));
    let set = Some(Amounts { gpus, models: model, spot_gpus, disk_mib });
    let change = Some(QuotaChange { set, lift_gpus, lift_spot_gpus, lift_disk });
    output.one(&match user {
        Some(user) => call!(client, QuotaServiceClient.set_user_quota, SetUserQuotaRequest { user, change }).await?,
        None => call!(client, QuotaServiceClient.set_tenant_quota, SetTenantQuotaRequest { change }).await?,
    })
}

impl Show for Quota {
    fn row(&self) -> Fields {
        let [limits, used] = [&self.limits, &self.used].map(|amounts| amounts.clone().unwrap_or_default());
        let of = |used: u32, limit: Option<u32>, show: fn(u32) -> String| {
            limit.map_or(show(used), |limit| format!("{}/{}", show(used), show(limit)))
        };
        let count = |gpus: u32| gpus.to_string();
        let models = limits
            .models
            .iter()
            .zip(&used.models)
            .map(|(limit, used)| format!("{} {}", limit.model, of(used.gpus(), limit.gpus, count)));
        vec![
            ("Of", if self.user.is_empty() { format!("the tenant {}", self.tenant) } else { self.user.clone() }),
            ("GPUs", of(used.gpus(), limits.gpus, count)),
            ("Models", models.collect::<Vec<_>>().join(", ")),
            ("Spot GPUs", of(used.spot_gpus(), limits.spot_gpus, count)),
            ("Disk", of(used.disk_mib(), limits.disk_mib, format_mib)),
            ("Recent GPU-hours", format!("{:.1}", self.recent_gpu_hours)),
        ]
    }
}
