//! Checks what a user asks of a VM.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use gpucloud_api::gpu::parse_request;
use gpucloud_api::mounts::mount_path;
use gpucloud_api::net::{OVERLAY_PORT, TENANTS_PORTS};
use gpucloud_api::v1::vm::OnPreempt;
use gpucloud_api::v1::{CreateVmRequest, IoLimits, Port, ShareMount, Timeouts, UpdateVmRequest};
use gpucloud_common::labels::normal_labels;
use gpucloud_common::openssh::parse_public_keys;
use gpucloud_common::spec::{DISK_MIB, MEMORY_MIB, MIN_IDLE_TIMEOUT_S, VCPUS, mig};
use gpucloud_common::units::{GIB, MAX_MBIT, format_mib};
use gpucloud_common::{Invalid, invalid, money};
use gpucloud_scheduler::queue::MAX_TENANT_PRIORITY;
use gpucloud_state::store::{Pool, VmSpec};
use gpucloud_state::{State, StoreKind, changed_limits, changed_timeouts, not_found};
use tonic::Status;

use super::vm_image;
use crate::leader::caller::Caller;

const PRIORITIES: RangeInclusive<i32> = -MAX_TENANT_PRIORITY..=1000;
const MAX_SSH_KEYS: usize = 32;
const MAX_PORTS: usize = 16;

pub fn created(state: &State, caller: &Caller, request: &CreateVmRequest) -> Result<VmSpec, Status> {
    let gpu = parse_request(&state.fleet.catalogue, &request.gpu, request.gpu_count, request.min_vram_mib)?;
    let mut ssh_keys = Vec::new();
    for text in &request.ssh_keys {
        ssh_keys.extend(parse_public_keys(text)?.into_iter().map(|key| key.line));
        if ssh_keys.len() > MAX_SSH_KEYS {
            return Err(invalid!("a VM can have at most {MAX_SSH_KEYS} SSH keys of its own").into());
        }
    }
    checked(VmSpec {
        gpu: Some(gpu),
        spot: request.spot,
        on_preempt: on_preempt(request.on_preempt, request.spot)?.unwrap_or(OnPreempt::Stop).into(),
        vcpus: request.vcpus,
        memory_mib: request.memory_mib,
        disk_mib: request.disk_mib,
        image: vm_image::key(state, caller.tenant.as_str(), request.image.trim())?,
        sealed_user_data: Vec::new(),
        mig: mig(&request.mig)?,
        ssh_keys,
        ports: ports(caller, &[], &request.ports)?,
        limits: changed_limits(None, checked_limits(request.limits)?),
        shares: shares(state, caller, &request.shares)?,
        labels: normal_labels(&request.labels)?,
        priority: priority(caller, request.priority, 0)?,
        timeouts: changed_timeouts(None, checked_timeouts(request.timeouts)?),
        pool_id: pool_id(state, caller, request)?,
        max_price_micros: max_price(request.max_price_micros)?,
        trusts_provider: request.trusts_provider,
    })
}

pub fn updated(state: &State, caller: &Caller, old: &VmSpec, request: &UpdateVmRequest) -> Result<VmSpec, Status> {
    let gpu = match (&request.gpu, request.gpu_count, request.min_vram_mib) {
        (Some(text), count, min_vram_mib) => parse_request(&state.fleet.catalogue, text, count, min_vram_mib)?,
        (None, None, None) => old.gpu().clone(),
        (None, count, min_vram_mib) if old.gpu().count == 0 => {
            parse_request(&state.fleet.catalogue, "", count, min_vram_mib)?
        }
        (None, count, min_vram_mib) => {
            let (count, min_vram_mib) =
                (count.or(Some(old.gpu().count)), min_vram_mib.or(Some(old.gpu().min_vram_mib)));
            parse_request(&state.fleet.catalogue, &old.gpu().alternatives(), count, min_vram_mib)?
        }
    };
    let spot = request.spot.unwrap_or(old.spot);
    checked(VmSpec {
        gpu: Some(gpu),
        spot,
        on_preempt: on_preempt(request.on_preempt, spot)?.map_or(old.on_preempt, Into::into),
        vcpus: request.vcpus.or(old.vcpus),
        memory_mib: request.memory_mib.or(old.memory_mib),
        disk_mib: request.disk_mib.or(old.disk_mib),
        ports: request.ports.as_ref().map_or(Ok(old.ports.clone()), |new| ports(caller, &old.ports, &new.values))?,
        limits: changed_limits(old.limits, checked_limits(request.limits)?),
        shares: request.shares.as_ref().map_or(Ok(old.shares.clone()), |new| shares(state, caller, &new.values))?,
        labels: request.labels.as_ref().map_or(Ok(old.labels.clone()), |new| normal_labels(&new.values))?,
        mig: request.mig.as_ref().map_or(Ok(old.mig.clone()), |new| mig(&new.values))?,
        priority: priority(caller, request.priority.unwrap_or(old.priority), old.priority)?,
        timeouts: changed_timeouts(old.timeouts, checked_timeouts(request.timeouts)?),
        max_price_micros: max_price(request.max_price_micros)?
            .or(old.max_price_micros.filter(|_| !request.lift_max_price)),
        ..old.clone()
    })
}

fn pool_id(state: &State, caller: &Caller, request: &CreateVmRequest) -> Result<String, Status> {
    match request.pool.trim() {
        "" if request.trusts_provider => Err(invalid!("--trust-provider needs the --pool of that provider").into()),
        "" => Ok(String::new()),
        name => {
            let pool =
                Some(state.pool(name)?).filter(|it| caller.is_operator() || it.is_shown_to(caller.tenant.as_str()));
            Ok(pool.map(|pool| pool.id.clone()).ok_or_else(|| not_found::<Pool>(name))?)
        }
    }
}

fn max_price(micros: Option<i64>) -> Result<Option<i64>, Invalid> {
    money::checked("--max-price", micros, money::MAX_PRICE)
}

fn priority(caller: &Caller, wanted: i32, old: i32) -> Result<i32, Status> {
    let (most, who) = match caller.is_admin() {
        true => (MAX_TENANT_PRIORITY, "an operator"),
        false => (0, "an admin"),
    };
    match wanted {
        _ if !PRIORITIES.contains(&wanted) => {
            Err(invalid!("--priority must be from {} to {}", PRIORITIES.start(), PRIORITIES.end()).into())
        }
        _ if wanted > most.max(old) && !caller.is_operator() => {
            Err(Status::permission_denied(format!("only {who} can give a priority above {most}")))
        }
        _ => Ok(wanted),
    }
}

pub fn checked_timeouts(timeouts: Option<Timeouts>) -> Result<Option<Timeouts>, Invalid> {
    match timeouts.unwrap_or_default() {
        given if (1..MIN_IDLE_TIMEOUT_S).contains(&given.idle_timeout_s()) => {
            Err(invalid!("--idle-timeout must be at least {MIN_IDLE_TIMEOUT_S}s"))
        }
        _ => Ok(timeouts),
    }
}

fn shares(state: &State, caller: &Caller, wanted: &[ShareMount]) -> Result<Vec<ShareMount>, Status> {
    let resolve = |mount: &ShareMount| {
        let share = state.storage.stores.find(StoreKind::Share, caller.tenant.as_str(), &mount.share)?;
        if share.only_owner_writes
            && !mount.read_only
            && !share.read_only
            && caller.check_owns(state, &share.owned()).is_err()
        {
            let (name, owner) = (&share.name, state.owner_name(&share.owned()));
            return Err(Status::permission_denied(format!(
                "only {owner} and admins may write to the share {name}; mount it with :ro, or ask for `gcloudctl share update {name} --writers tenant`"
            )));
        }
        Ok(ShareMount {
            share: share.id.clone(),
            path: mount_path(&mount.path, &share.name)?,
            read_only: mount.read_only,
        })
    };
    wanted.iter().map(resolve).collect()
}

fn ports(caller: &Caller, old: &[Port], wanted: &[Port]) -> Result<Vec<Port>, Invalid> {
    if wanted.len() > MAX_PORTS {
        return Err(invalid!("a VM can publish at most {MAX_PORTS} ports"));
    }
    let mut seen = BTreeSet::new();
    let check = |port: &Port| {
        let (port, (first, last)) = (port.normal()?, TENANTS_PORTS.into_inner());
        let is_own = old.iter().any(|old| old.host_port == port.host_port);
        match port.host_port {
            0 => Ok(port),
            number if !seen.insert((number, port.protocol)) => Err(invalid!("the host port {number} is given twice")),
            OVERLAY_PORT => Err(invalid!("the host port {OVERLAY_PORT} carries the traffic between hosts")),
            number if TENANTS_PORTS.contains(&number) || is_own || caller.is_operator() => Ok(port),
            _ => Err(invalid!("only an operator can choose a host port that is not from {first} to {last}")),
        }
    };
    wanted.iter().map(check).collect()
}

pub fn checked_limits(limits: Option<IoLimits>) -> Result<Option<IoLimits>, Invalid> {
    match limits.unwrap_or_default() {
        given if given.net_mbit_per_s() > MAX_MBIT => Err(invalid!("--net-limit can be at most 100gbit")),
        given if given.disk_mib_per_s() > GIB * GIB => Err(invalid!("--disk-limit can be at most 1T")),
        _ => Ok(limits),
    }
}

fn on_preempt(number: i32, spot: bool) -> Result<Option<OnPreempt>, Invalid> {
    match OnPreempt::try_from(number) {
        Ok(OnPreempt::Unspecified) => Ok(None),
        Ok(choice @ (OnPreempt::Delete | OnPreempt::Requeue)) if !spot => Err(invalid!(
            "--on-preempt {} needs --spot: only spot VMs are preempted",
            choice.as_str_name().to_lowercase()
        )),
        Ok(choice) => Ok(Some(choice)),
        Err(_) => Err(invalid!("on_preempt must be STOP, DELETE or REQUEUE")),
    }
}

fn checked(spec: VmSpec) -> Result<VmSpec, Status> {
    let check = |flag, value: Option<u32>, range: RangeInclusive<u32>, show: fn(u32) -> String| match value {
        Some(value) if !range.contains(&value) => {
            Err(invalid!("{flag} must be from {} to {}, not {}", show(*range.start()), show(*range.end()), show(value)))
        }
        _ => Ok(()),
    };
    check("--vcpus", spec.vcpus, VCPUS, |count| count.to_string())?;
    check("--memory", spec.memory_mib, MEMORY_MIB, format_mib)?;
    check("--disk", spec.disk_mib, DISK_MIB, format_mib)?;
    Ok(spec)
}
