fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["proto/records.proto", "proto/commands.proto"], ["proto", "../api/proto"])?;
    prost_build::Config::new()
        .btree_map(["."])
        .bytes([".gpucloud.state.HistoryRow.value"])
        // These fields are boxed because most VMs have none of them.
        .boxed(".gpucloud.state.Vm.node")
        .boxed(".gpucloud.state.Vm.rental")
        .boxed(".gpucloud.state.Vm.normal_spec")
        .boxed(".gpucloud.state.Vm.saved")
        .boxed(".gpucloud.state.Vm.suspension")
        .boxed(".gpucloud.state.Job.template")
        .extern_path(".gpucloud.v1", "::gpucloud_api::v1")
        .extern_path(".gpucloud.host.v1", "::gpucloud_api::link")
        .compile_fds(descriptors)?;
    Ok(())
}
