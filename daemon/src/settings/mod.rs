//! The settings of `up`, `controller` and `host`. One struct is the flags, the config file and what the data directory remembers.

mod values;

use std::path::{Path, PathBuf};

use clap::{ArgAction, Args, ValueEnum};
use gpucloud_api::gpu::ModelEntry;
use gpucloud_common::{Invalid, text};
use serde::{Deserialize, Serialize};
pub use values::given;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Up,
    Controller,
    Host,
}

impl Role {
    pub fn command(self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Controller => "controller",
            Self::Host => "host",
        }
    }

    /// By the flag's id. A config file may have them all, so that one serves every machine.
    pub fn takes(self, flag: &str) -> bool {
        match flag {
            "config" | "service" | "data_dir" | "join" | "name" | "log" | "log_format" => true,
            "listen"
            | "advertise"
            | "rejoin"
            | "tls_cert"
            | "tls_key"
            | "spot_notice"
            | "spot_min_runtime"
            | "certificate_lifetime"
            | "allow_test_offers"
            | "currency"
            | "platform_fee"
            | "bid_margin"
            | "grace_period"
            | "job_retention"
            | "open_source_only" => self != Self::Host,
            _ => self != Self::Controller,
        }
    }
}

#[derive(Clone, Default, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Where the cloud keeps its state and disks [default: ~/.local/share/gpucloud]
    #[arg(long, value_name = "DIR")]
    #[serde(alias = "data-dir", skip_serializing)]
    pub data_dir: Option<PathBuf>,
    /// Join the cloud that this token from `gcloudctl join-token create` is for; ignored once it has been used
    #[arg(long, value_name = "TOKEN", env = "GPUCLOUD_JOIN_TOKEN", hide_env_values = true)]
    #[serde(skip_serializing)]
    pub join: Option<String>,
    /// Set this controller's store aside and copy the others' state; with --join, also after it has been locked out
    #[arg(long)]
    #[serde(skip)]
    pub rejoin: bool,
    /// The address to serve on; port 0 picks one and keeps it [default: 127.0.0.1:7443, or 0.0.0.0:7443 when joining other machines]
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<String>,
    /// The address or DNS name that clients, hosts and other controllers use [default: from --listen]
    #[arg(long, value_name = "ADDRESS")]
    pub advertise: Option<String>,
    /// A certificate with its chain, in PEM, for browsers that ask for one of its names; none undoes it
    #[arg(long, value_name = "FILE")]
    #[serde(alias = "tls-cert")]
    pub tls_cert: Option<PathBuf>,
    /// Its key [default: in the same file]
    #[arg(long, value_name = "FILE")]
    #[serde(alias = "tls-key")]
    pub tls_key: Option<PathBuf>,
    /// Its name in the cloud [default: the machine's for a host, and a numbered one for a controller]
    #[arg(long)]
    pub name: Option<String>,
    /// The real cards to take: all, none, or PCI addresses separated by commas [default: none]
    #[arg(long, value_name = "LIST")]
    pub gpus: Option<String>,
    /// Also take the card that shows the host's console; `gpucloudd doctor` prints the boot settings for that
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[serde(alias = "take-boot-display")]
    pub take_boot_display: Option<bool>,
    /// Take cards although pcie_acs_override is on; only where all users trust each other
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[serde(alias = "allow-acs-override")]
    pub allow_acs_override: Option<bool>,
    /// Cards joined by NVLink, which never go to two tenants, as 01:00.0+02:00.0,41:00.0+42:00.0; none undoes it
    #[arg(long, value_name = "LIST")]
    pub nvlink: Option<String>,
    /// What a card must have had before it changes tenant [default: scrubbed]
    #[arg(long, value_name = "LEVEL")]
    #[serde(alias = "require-clean")]
    pub require_clean: Option<CleanChoice>,
    /// Only reset cards between VMs; a card then stays with its tenant, unless --require-clean is reset
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[serde(alias = "no-scrub")]
    pub no_scrub: Option<bool>,
    /// Warn, and after a minute stop, a VM that reports a GPU this hot, in degrees Celsius; 0 undoes it
    #[arg(long, value_name = "DEGREES")]
    #[serde(alias = "max-gpu-temp")]
    pub max_gpu_temp: Option<u32>,
    /// A directory that every VM of this host reads at /mnt/NAME; may be repeated; none undoes it
    #[arg(long, value_name = "NAME=DIR")]
    #[serde(alias = "host-share")]
    pub host_share: Option<Vec<String>>,
    /// Offer emulated display devices as GPUs, such as a6000x8 or a6000x4,t4x2; none undoes it
    #[arg(long, value_name = "LIST")]
    #[serde(alias = "emulate-gpus")]
    pub emulate_gpus: Option<String>,
    /// Run a simulated host for each row of a CSV file: name, gpu_model, gpus, vcpus, memory_mib; none undoes it
    #[arg(long, value_name = "HOSTS.csv")]
    pub simulate: Option<PathBuf>,
    /// What runs the guests [default: auto]
    #[arg(long)]
    pub vmm: Option<VmmChoice>,
    /// Hardware virtualisation or software emulation [default: auto]
    #[arg(long)]
    pub accel: Option<AccelChoice>,
    /// Let guests run VMs of their own, which exposes much more of the host's KVM to them; --allow-nested=false undoes it
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[serde(alias = "allow-nested")]
    pub allow_nested: Option<bool>,
    /// Guests' network: routed needs root; a host with user serves one trusted tenant [default: auto]
    #[arg(long)]
    pub net: Option<NetChoice>,
    /// What carries tenants' traffic between hosts; vxlan is not encrypted [default: auto, which is wireguard or none]
    #[arg(long)]
    pub overlay: Option<OverlayChoice>,
    /// The IPv4 address at which other hosts and users reach this host [default: the one that leads to the controllers]
    #[arg(long, value_name = "ADDRESS")]
    #[serde(alias = "host-address")]
    pub host_address: Option<String>,
    /// Give guests no way out; --no-egress=false undoes it
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[serde(alias = "no-egress")]
    pub no_egress: Option<bool>,
    /// The time from a spot VM's notice to its end [default: 120s]
    #[arg(long, value_name = "DURATION")]
    #[serde(alias = "spot-notice")]
    pub spot_notice: Option<String>,
    /// How long a spot VM is safe from on-demand VMs and higher bids [default: 0s]
    #[arg(long, value_name = "DURATION")]
    #[serde(alias = "spot-min-runtime")]
    pub spot_min_runtime: Option<String>,
    /// Offer no image with closed software, such as NVIDIA's libraries; --open-source-only=false undoes it
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[serde(alias = "open-source-only")]
    pub open_source_only: Option<bool>,
    /// Let emulated and simulated GPUs be offered for rent; --allow-test-offers=false undoes it
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[serde(alias = "allow-test-offers")]
    pub allow_test_offers: Option<bool>,
    /// The cloud's one currency, which cannot change once there are offers or payments [default: USD]
    #[arg(long, value_name = "CODE")]
    pub currency: Option<String>,
    /// The platform's part of what renters pay in providers' pools [default: 0%]
    #[arg(long, value_name = "PERCENT")]
    #[serde(alias = "platform-fee")]
    pub platform_fee: Option<String>,
    /// By how much a spot bid must beat another to displace it [default: 10%]
    #[arg(long, value_name = "PERCENT")]
    #[serde(alias = "bid-margin")]
    pub bid_margin: Option<String>,
    /// How long a rented disk stays once its credit or its offer has ended [default: 7d]
    #[arg(long, value_name = "DURATION")]
    #[serde(alias = "grace-period")]
    pub grace_period: Option<String>,
    /// How long an ended job's log and files are kept [default: 7d]
    #[arg(long, value_name = "DURATION")]
    #[serde(alias = "job-retention")]
    pub job_retention: Option<String>,
    /// How long the certificates of controllers and hosts last; they are renewed after a third of it [default: 30d]
    #[arg(long, value_name = "DURATION")]
    #[serde(alias = "certificate-lifetime")]
    pub certificate_lifetime: Option<String>,
    /// How long a guest may take to come up, plus 1s for each GiB of its memory and BARs and 20s for each GPU [default: 180s]
    #[arg(long, value_name = "DURATION")]
    #[serde(alias = "boot-timeout")]
    pub boot_timeout: Option<String>,
    /// Where built images are kept [default: $GPUCLOUD_IMAGE_CACHE or ~/.cache/gpucloud/images]
    #[arg(long, value_name = "DIR")]
    #[serde(alias = "image-cache")]
    pub image_cache: Option<PathBuf>,
    /// Additions to the GPU catalogue, as `[[gpu_models]]` tables. There is no flag.
    #[arg(skip)]
    #[serde(alias = "gpu-models")]
    pub gpu_models: Option<Vec<ModelEntry>>,
}

#[derive(Debug, Clone, Copy, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VmmChoice {
    Auto,
    CloudHypervisor,
    Qemu,
    Libvirt,
}

#[derive(Debug, Clone, Copy, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CleanChoice {
    Reset,
    Scrubbed,
    Verified,
}

#[derive(Debug, Clone, Copy, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AccelChoice {
    Auto,
    Kvm,
    Tcg,
}

#[derive(Debug, Clone, Copy, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NetChoice {
    Auto,
    Routed,
    User,
}

#[derive(Debug, Clone, Copy, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OverlayChoice {
    Auto,
    Wireguard,
    Vxlan,
    None,
}

/// The settings that decide which cards are usable, as flags of the commands that only look or try.
#[derive(Args)]
pub struct Acceptance {
    /// Count the card that shows the host's console as usable
    #[arg(long)]
    take_boot_display: bool,
    /// Count cards as usable although pcie_acs_override is on
    #[arg(long)]
    allow_acs_override: bool,
}

impl Acceptance {
    pub fn into_settings(self) -> Settings {
        Settings {
            take_boot_display: self.take_boot_display.then_some(true),
            allow_acs_override: self.allow_acs_override.then_some(true),
            ..Settings::default()
        }
    }
}

/// The value that turns off a remembered setting.
const NONE: &str = "none";

impl Settings {
    /// Paths in the file count from the file's own directory.
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let mut settings: Self = text::read_toml(path)?;
        let paths = [
            &mut settings.data_dir,
            &mut settings.simulate,
            &mut settings.image_cache,
            &mut settings.tls_cert,
            &mut settings.tls_key,
        ];
        for value in paths.into_iter().flatten().filter(|value| *value != Path::new(NONE)) {
            *value = path.with_file_name(value.to_string_lossy().trim());
        }
        for share in settings.host_share.iter_mut().flatten() {
            if let Some((name, directory)) = share.split_once('=') {
                *share = format!("{name}={}", path.with_file_name(directory.trim()).display());
            }
        }
        Ok(settings)
    }

    pub fn over_file(self, config: Option<&Path>) -> Result<Self, Invalid> {
        Ok(self.over(config.map(Self::read).transpose()?.unwrap_or_default()))
    }

    /// These settings, with `lower` filling in what they leave open.
    pub fn over(self, lower: Self) -> Self {
        Self {
            data_dir: self.data_dir.or(lower.data_dir),
            join: self.join.or(lower.join),
            rejoin: self.rejoin,
            certificate_lifetime: self.certificate_lifetime.or(lower.certificate_lifetime),
            listen: self.listen.or(lower.listen),
            advertise: self.advertise.or(lower.advertise),
            // A remembered key does not go with another certificate.
            tls_key: self
                .tls_key
                .or(lower.tls_key.filter(|_| self.tls_cert.is_none() || self.tls_cert == lower.tls_cert)),
            tls_cert: self.tls_cert.or(lower.tls_cert),
            name: self.name.or(lower.name),
            gpus: self.gpus.or(lower.gpus),
            take_boot_display: self.take_boot_display.or(lower.take_boot_display),
            allow_acs_override: self.allow_acs_override.or(lower.allow_acs_override),
            nvlink: self.nvlink.or(lower.nvlink),
            require_clean: self.require_clean.or(lower.require_clean),
            no_scrub: self.no_scrub.or(lower.no_scrub),
            max_gpu_temp: self.max_gpu_temp.or(lower.max_gpu_temp),
            host_share: self.host_share.or(lower.host_share),
            emulate_gpus: self.emulate_gpus.or(lower.emulate_gpus),
            simulate: self.simulate.or(lower.simulate),
            vmm: self.vmm.or(lower.vmm),
            accel: self.accel.or(lower.accel),
            allow_nested: self.allow_nested.or(lower.allow_nested),
            net: self.net.or(lower.net),
            overlay: self.overlay.or(lower.overlay),
            host_address: self.host_address.or(lower.host_address),
            no_egress: self.no_egress.or(lower.no_egress),
            spot_min_runtime: self.spot_min_runtime.or(lower.spot_min_runtime),
            open_source_only: self.open_source_only.or(lower.open_source_only),
            allow_test_offers: self.allow_test_offers.or(lower.allow_test_offers),
            currency: self.currency.or(lower.currency),
            platform_fee: self.platform_fee.or(lower.platform_fee),
            bid_margin: self.bid_margin.or(lower.bid_margin),
            grace_period: self.grace_period.or(lower.grace_period),
            job_retention: self.job_retention.or(lower.job_retention),
            spot_notice: self.spot_notice.or(lower.spot_notice),
            boot_timeout: self.boot_timeout.or(lower.boot_timeout),
            image_cache: self.image_cache.or(lower.image_cache),
            gpu_models: self.gpu_models.or(lower.gpu_models),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_packaged_file_sets_nothing_and_shows_every_key() {
        let file = include_str!("../../../packaging/gpucloud.toml");
        assert!(toml::from_str::<toml::Table>(file).unwrap().is_empty());
        let examples = file.lines().filter_map(|line| line.strip_prefix('#').filter(|it| !it.starts_with([' ', '#'])));
        let examples = Vec::from_iter(examples).join("\n");
        toml::from_str::<Settings>(&examples).unwrap().of_the_cloud().unwrap();
        let keys: toml::Table = toml::from_str(&examples).unwrap();
        let flags = Settings::augment_args(clap::Command::new("up"));
        let lacking = flags.get_arguments().map(|flag| flag.get_id().as_str()).filter(|id| !keys.contains_key(*id));
        assert_eq!(Vec::from_iter(lacking), ["data_dir", "rejoin"]);
    }
}
