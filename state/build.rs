fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["proto/records.proto", "proto/commands.proto"], ["proto", "../api/proto"])?;
    prost_build::Config::new()
        .btree_map(["."])
        .bytes([".gpucloud.store.HistoryRow.value"])
        // Most VMs have none.
        .boxed(".gpucloud.store.Vm.node")
        .boxed(".gpucloud.store.Vm.rental")
        .boxed(".gpucloud.store.Vm.shelved")
        .extern_path(".gpucloud.v1", "::gpucloud_api::v1")
        .extern_path(".gpucloud.host.v1", "::gpucloud_api::link")
        .compile_fds(descriptors)?;
    Ok(())
}
