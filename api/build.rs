use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;
use protox::prost_reflect::DescriptorPool;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = Vec::new();
    for package in ["proto/gpucloud/v1", "proto/gpucloud/host/v1"] {
        for entry in fs::read_dir(package)? {
            files.push(entry?.path());
        }
    }
    files.sort();
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true).open_files(files)?;
    let (descriptors, out_dir) = (compiler.file_descriptor_set(), PathBuf::from(env::var("OUT_DIR")?));
    let encoded = descriptors.encode_to_vec();
    fs::write(out_dir.join("descriptors.bin"), &encoded)?;
    fs::write(out_dir.join("methods.rs"), methods(&compiler.descriptor_pool()).ok_or("access.proto has changed")?)?;

    tonic_prost_build::configure()
        .compile_well_known_types(true)
        // Some are part of the replicated state, which must encode alike on every controller.
        .btree_map(".gpucloud.host")
        .extern_path(".google.protobuf", "::pbjson_types")
        .compile_fds(descriptors)?;
    pbjson_build::Builder::new()
        .register_descriptors(&encoded)?
        .preserve_proto_field_names()
        .emit_fields()
        .build(&[".gpucloud.v1"])?;
    Ok(())
}

/// The table of `src/methods.rs`. prost drops a method's options, so they are read here.
fn methods(pool: &DescriptorPool) -> Option<String> {
    let (option, levels) =
        (pool.get_extension_by_name("gpucloud.v1.access")?, pool.get_enum_by_name("gpucloud.v1.Access")?);
    let mut rows = Vec::new();
    for method in pool.services().flat_map(|service| service.methods().collect::<Vec<_>>()) {
        let level = levels.get_value(method.options().get_extension(&option).as_enum_number()?)?;
        let (initial, rest) = level.name().trim_start_matches("ACCESS_").split_at(1);
        rows.push(format!(
            "Method {{ path: \"/{}/{}\", access: Access::{initial}{}, streams_requests: {}, streams_replies: {}, is_bulk: {} }}",
            method.parent_service().full_name(),
            method.name(),
            rest.to_lowercase(),
            method.is_client_streaming(),
            method.is_server_streaming(),
            ["Chunk", "Block", "JobOutput", "Uploaded"].contains(&method.output().name()),
        ));
    }
    rows.sort();
    Some(format!("[{}]", rows.join(",\n")))
}
