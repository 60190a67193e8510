//! The advice in a refusal must name a next step that works.

use gpucloud_api::v1::GpuRequest;
use gpucloud_state::proto::command::Action;
use gpucloud_state::proto::{RemoveHost, StopVm};
use gpucloud_state::{DEFAULT_POOL, Host, Vm, VmSpec};

use super::placement::{UNLIMITED_TENANT, World, new_vm};
use crate::placement::{PlacementRequest, check_new_vm_fits};

fn vm_with_gpus(name: &str, model: &str, count: u32, queue: bool) -> Vm {
    let gpu = Some(GpuRequest { models: vec![model.into()], count, ..GpuRequest::default() });
    new_vm(name, UNLIMITED_TENANT, VmSpec { gpu, ..VmSpec::default() }, queue)
}

fn create(world: &mut World, vm: Vm) -> Result<(), String> {
    world.request(PlacementRequest::CreateVms(vec![vm])).map_err(|rejection| rejection.message)
}

fn start(world: &mut World, name: &str, queue: bool) -> Result<(), String> {
    let request = PlacementRequest::StartVm { id: name.into(), queue, for_files: false, accepted_prices: None };
    world.request(request).map_err(|rejection| rejection.message)
}

/// The only host with L4s is full, and has the disk of the stopped VM "stopped".
fn world_without_free_l4() -> World {
    let mut world = World::new();
    create(&mut world, vm_with_gpus("stopped", "l4", 1, false)).unwrap();
    world.apply(Action::StopVm(StopVm { id: "stopped".into(), force: false }));
    world.report_departures_and_arrivals();
    create(&mut world, vm_with_gpus("hog", "l4", 4, false)).unwrap();
    world
}

#[test]
fn the_queue_is_suggested_exactly_when_it_would_take_the_request() {
    for (model, count, can_wait) in [("l4", 1, true), ("l4", 8, false), ("h100", 1, false)] {
        let mut world = world_without_free_l4();
        let refusal = create(&mut world, vm_with_gpus("new", model, count, false)).unwrap_err();
        assert_eq!(refusal.contains("--queue"), can_wait, "{refusal}");
        assert_eq!(refusal.contains("gcloudctl gpu list"), !can_wait, "{refusal}");
        assert_eq!(create(&mut world, vm_with_gpus("new", model, count, true)).is_ok(), can_wait);
    }
}

#[test]
fn the_queue_is_not_suggested_to_a_command_that_has_none() {
    let mut world = world_without_free_l4();
    world.refresh_fleet();
    let refusal = check_new_vm_fits(&world.state, &mut world.fleet, &vm_with_gpus("new", "l4", 1, false)).unwrap_err();
    assert!(refusal.message.ends_with("Ask for less, or stop a VM"), "{refusal}");
}

#[test]
fn a_stopped_vm_is_told_where_its_disk_is_and_that_it_can_wait() {
    let mut world = world_without_free_l4();
    let refusal = start(&mut world, "stopped", false).unwrap_err();
    assert!(refusal.contains("Its disk is on c") && refusal.contains("add --queue"), "{refusal}");
    assert_eq!(start(&mut world, "stopped", true), Ok(()));
}

#[test]
fn a_vm_whose_disk_is_lost_is_not_told_where_its_disk_is() {
    let mut world = world_without_free_l4();
    world.apply(Action::RemoveHost(RemoveHost { id: "c".into(), force: true }));
    let refusal = start(&mut world, "stopped", false).unwrap_err();
    assert!(refusal.contains("no longer in this cloud") && !refusal.contains("Its disk is on"), "{refusal}");
}

#[test]
fn a_request_may_wait_for_a_host_that_has_only_just_joined() {
    for (join_time_ms, can_wait) in [(0, true), (-3_600_000, false)] {
        let mut world = World::new();
        let host = Host { id: "new".into(), pool_name: DEFAULT_POOL.into(), join_time_ms, ..Host::default() };
        world.state.import(host.into());
        assert_eq!(create(&mut world, vm_with_gpus("new", "h100", 1, true)).is_ok(), can_wait);
    }
}
