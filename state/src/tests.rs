//! The rules of placement, receipts and routing, through whole commands.

use gpucloud_api::link::vm_report::Phase;
use gpucloud_api::link::{HostGpu, Inventory, VmReport};
use gpucloud_api::v1::vm::State as VmState;
use gpucloud_api::v1::vm::State::*;
use gpucloud_api::v1::{GpuModel, GpuRequest, Sizes};
use gpucloud_common::RejectionKind;
use prost::Message;
use prost::encoding::WireType;

use crate::proto::command::Action;
use crate::proto::{Command, CreateVm, Placement, ReportVms, RequestKey};
use crate::*;

/// Returns a cloud of one host, with the single GPUs "a" and "b", and the pair "c" and "d".
fn cloud() -> State {
    let gpu = |(address, unit): (&str, &str)| HostGpu {
        address: address.into(),
        unit: unit.into(),
        model: "t4".into(),
        ..HostGpu::default()
    };
    let inventory = Inventory {
        gpus: [("a", "a"), ("b", "b"), ("c", "c"), ("d", "c")].map(gpu).into(),
        models: vec![GpuModel { name: "t4".into(), ..GpuModel::default() }],
        capacity: Some(Sizes { vcpus: 8, memory_mib: 8, disk_mib: 8 }),
        ..Inventory::default()
    };
    let mut state = State::default();
    state.access.tenants.put(Tenant::default());
    state.access.users.put(User { operator: true, ..User::default() });
    state.put_host(Host { id: "h".into(), pool_name: DEFAULT_POOL.into(), inventory, ..Host::default() });
    state
}

fn apply(state: &mut State, action: Action) -> Result<(), RejectionKind> {
    let outcome = state.apply(Command { action: Some(action), ..Command::default() });
    outcome.into_result().map(drop).map_err(|rejection| rejection.kind)
}

fn creation(id: &str, spot: bool, gpus: &[&str], vcpus: u32, victims: &[&str]) -> Action {
    let strings = |items: &[&str]| items.iter().map(ToString::to_string).collect();
    let gpu = GpuRequest { count: gpus.len() as u32, ..GpuRequest::default() };
    let spec = VmSpec { gpu: Some(gpu), spot, ..VmSpec::default() };
    let sizes = Some(Sizes { vcpus, memory_mib: 1, disk_mib: 1 });
    Action::CreateVm(CreateVm {
        vm: Some(Vm { id: id.into(), name: id.into(), spec, ..Vm::default() }.into()),
        placement: Some(Placement {
            host_id: "h".into(),
            gpus: strings(gpus),
            sizes,
            victim_ids: strings(victims),
            ..Placement::default()
        }),
    })
}

fn report(state: &mut State, host: &str, id: &str, run: u64, phase: Phase) {
    let reports = vec![VmReport { id: id.into(), run, phase: phase.into(), ..VmReport::default() }];
    _ = apply(state, Action::ReportVms(ReportVms { host_id: host.into(), reports, heard: Vec::new() }));
}

#[test]
fn a_member_whose_role_is_missing_or_unknown_is_a_viewer() {
    for roles in [[].into(), [("t".to_owned(), 99)].into()] {
        let user = User::from(proto::User { tenant_ids: vec!["t".into()], roles, ..Default::default() });
        assert_eq!(user.role_in("t"), Some(gpucloud_api::v1::user::Role::Viewer));
    }
}

fn states<const N: usize>(state: &State, ids: [&str; N]) -> [VmState; N] {
    ids.map(|id| state.compute.vms.require(id).map_or(Unspecified, |vm| vm.state))
}

/// Returns a cloud with a spot VM on "a" that an on-demand VM has just evicted.
fn mid_preemption() -> State {
    let mut state = cloud();
    apply(&mut state, creation("spot", true, &["a"], 4, &[])).unwrap();
    apply(&mut state, creation("urgent", false, &["a"], 6, &["spot"])).unwrap();
    assert_eq!(states(&state, ["spot", "urgent"]), [Preempting, Queued]);
    state
}

#[test]
fn a_wrong_placement_is_rejected_and_changes_nothing() {
    let mut state = cloud();
    apply(&mut state, creation("spot", true, &["a"], 1, &[])).unwrap();
    apply(&mut state, creation("firm", false, &["b"], 1, &[])).unwrap();
    for (why, action) in [
        ("a taken GPU", creation("x", false, &["a"], 1, &[])),
        ("half a unit", creation("x", false, &["c"], 1, &[])),
        ("one GPU twice", creation("x", false, &["c", "c"], 1, &[])),
        ("a GPU that is not there", creation("x", false, &["z"], 1, &[])),
        ("too many vCPUs", creation("x", false, &["a"], 8, &["spot"])),
        ("an on-demand victim", creation("x", false, &["b"], 1, &["firm"])),
        ("spot evicting spot", creation("x", true, &["a"], 1, &["spot"])),
    ] {
        assert_eq!(apply(&mut state, action), Err(RejectionKind::Stale), "{why}");
        assert_eq!(states(&state, ["spot", "firm", "x"]), [Starting, Starting, Unspecified], "{why}");
    }
}

#[test]
fn only_the_hosts_report_of_this_run_hands_a_gpu_over() {
    let mut state = mid_preemption();
    assert_eq!(apply(&mut state, creation("gpu-thief", false, &["a"], 1, &[])), Err(RejectionKind::Stale));
    assert_eq!(apply(&mut state, creation("cpu-thief", false, &["b"], 3, &[])), Err(RejectionKind::Stale));
    report(&mut state, "other-host", "spot", 1, Phase::Stopped);
    report(&mut state, "h", "spot", 0, Phase::Stopped);
    assert_eq!(states(&state, ["spot", "urgent"]), [Preempting, Queued]);
    report(&mut state, "h", "spot", 1, Phase::Stopped);
    assert_eq!(states(&state, ["spot", "urgent"]), [Stopped, Starting]);
}

#[test]
fn deleting_the_requester_releases_its_reservation() {
    let mut state = mid_preemption();
    apply(&mut state, Action::DeleteVm("urgent".into())).unwrap();
    assert_eq!(apply(&mut state, creation("next", true, &["a"], 8, &[])), Ok(()));
}

#[test]
fn silence_releases_reservations_but_never_holds() {
    let mut state = mid_preemption();
    apply(&mut state, Action::MarkHostUnreachable("h".into())).unwrap();
    assert!(state.compute.vms.require("urgent").unwrap().is_unplaced());
    assert_eq!(state.compute.vms.require("spot").unwrap().gpus(), ["a"]);
}

#[test]
fn a_delete_is_a_tombstone_until_the_host_confirms() {
    let mut state = cloud();
    apply(&mut state, creation("old", false, &["a"], 1, &[])).unwrap();
    apply(&mut state, Action::DeleteVm("old".into())).unwrap();
    apply(&mut state, creation("new", false, &["a"], 1, &[])).unwrap();
    assert_eq!(states(&state, ["old", "new"]), [Deleting, Queued]);
    report(&mut state, "h", "old", 1, Phase::Deleted);
    assert_eq!(states(&state, ["old", "new"]), [Unspecified, Starting]);
}

#[test]
fn a_snapshot_keeps_claims_and_receipts() {
    let keyed = |id: &str, time_ms, action| {
        let request = RequestKey { id: id.into(), ..RequestKey::default() };
        Command { time_ms, request: Some(request), action: Some(action), ..Command::default() }
    };
    let mut original = mid_preemption();
    original.apply(keyed("1", 0, creation("first", false, &[], 1, &[])));
    let mut copy = State::default();
    original.export().for_each(|record| copy.import(record));
    assert!(copy.export().eq(original.export()));

    assert_eq!(copy.apply(keyed("1", 0, creation("retry", false, &[], 1, &[]))).object_id, "first");
    assert_eq!(apply(&mut copy, creation("thief", false, &["a"], 1, &[])), Err(RejectionKind::Stale));
    copy.apply(keyed("2", 3_600_001, Action::DeleteVm("first".into())));
    assert_eq!(copy.access.receipts.all().count(), 2, "a jump of the clock forgets nothing");
    (3..=10_001)
        .for_each(|id| drop(copy.apply(keyed(&id.to_string(), 3_600_001, Action::RecordStepDown(String::new())))));
    assert_eq!(copy.access.receipts.all().next().unwrap().time_ms, 3_600_001);
}

#[test]
fn one_tenant_cannot_push_out_the_receipts_of_another() {
    let mut state = State::default();
    state.cloud.protocol = 2;
    let mut send = |tenant: &str, id: u32, text: &str| {
        let request = RequestKey {
            id: id.to_string(),
            user_id: tenant.into(),
            tenant_id: tenant.into(),
            ..RequestKey::default()
        };
        state
            .apply(Command {
                request: Some(request),
                action: Some(Action::RecordStepDown(text.into())),
                ..Command::default()
            })
            .object_id
    };
    send("quiet", 0, "first");
    (0..60_000).for_each(|id| drop(send("busy", id, "")));
    assert_eq!(send("quiet", 0, "again"), "first");
    assert_eq!(state.access.receipts.all().count(), 50_000);
}

#[test]
fn every_command_belongs_to_one_part() {
    let mut commands = 0;
    for tag in 1..=200u32 {
        // An empty message or text, or the number 0, in the field with that tag.
        let encodings = [WireType::LengthDelimited, WireType::Varint].map(|wire_type| {
            let mut bytes = Vec::new();
            prost::encoding::encode_key(tag, wire_type, &mut bytes);
            bytes.push(0);
            bytes
        });
        let decoded = encodings.iter().filter_map(|bytes| Command::decode(bytes.as_slice()).ok());
        for action in decoded.filter_map(|command| command.action) {
            commands += 1;
            assert_ne!(apply(&mut cloud(), action.clone()), Err(RejectionKind::Unsupported), "{action:?}");
        }
    }
    assert!(commands > 80, "only {commands} commands were found");
}
