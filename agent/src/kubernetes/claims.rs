//! Implements the default StorageClass. Each claim is a directory on a volume of the control plane, served over NFS.
//!
//! A node's own disk is lost with a preemption, and a volume follows only one VM. A claim on NFS outlives a spot node,
//! and several nodes can use it at once.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::api::{Api, text};

pub const ROOT: &str = "/srv/claims";
const PROVISIONER: &str = "gpucloud/nfs";
const PROVIDED_BY: &str = "pv.kubernetes.io/provisioned-by";
const VOLUMES: &str = "/api/v1/persistentvolumes";

/// Returns the directory of a PersistentVolume. Kubernetes allows no name that holds a slash or is `..`.
fn directory(name: &str) -> PathBuf {
    Path::new(ROOT).join(name)
}

/// Creates a directory and a PersistentVolume for each new claim.
pub fn provision_volumes(api: &Api) -> ! {
    let provision = |claim: &Value, is_gone: bool| {
        let metadata = &claim["metadata"];
        let spec = &claim["spec"];
        let is_ours = metadata["annotations"]["volume.kubernetes.io/storage-provisioner"] == PROVISIONER;
        // A claim that asks for a block device, a copy or a certain volume is left pending.
        let is_plain = spec["volumeMode"] == "Filesystem" && spec["dataSource"].is_null() && spec["selector"].is_null();
        if is_gone || !is_ours || !is_plain || spec["volumeName"].is_string() {
            return Ok(());
        }
        let name = format!("pvc-{}", text(&metadata["uid"]));
        fs::create_dir_all(directory(&name))?;
        // A pod may run as any user.
        fs::set_permissions(directory(&name), Permissions::from_mode(0o777))?;
        let class = api.get(&format!("/apis/storage.k8s.io/v1/storageclasses/{}", text(&spec["storageClassName"])))?;
        let volume = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name, "annotations": {PROVIDED_BY: PROVISIONER}},
            "spec": {
                "accessModes": spec["accessModes"],
                "capacity": {"storage": spec["resources"]["requests"]["storage"]},
                "claimRef": {"namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"]},
                "storageClassName": spec["storageClassName"],
                "persistentVolumeReclaimPolicy": class["reclaimPolicy"],
                "mountOptions": ["nfsvers=4.2"],
                "nfs": {"server": api.host(), "path": format!("/{name}")},
            },
        });
        api.send("PATCH", &format!("{VOLUMES}/{name}?fieldManager=gpucloud"), "apply-patch+yaml", &volume)
    };
    api.watch("/api/v1/persistentvolumeclaims?", provision)
}

/// Deletes the directory and the PersistentVolume of each deleted claim, if the reclaim policy says so.
pub fn reclaim_volumes(api: &Api) -> ! {
    let reclaim = |volume: &Value, is_gone: bool| {
        let metadata = &volume["metadata"];
        let name = text(&metadata["name"]);
        let is_released =
            volume["status"]["phase"] == "Released" && volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete";
        if is_gone || !is_released || metadata["annotations"][PROVIDED_BY] != PROVISIONER || name.is_empty() {
            return Ok(());
        }
        match fs::remove_dir_all(directory(name)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ if metadata["deletionTimestamp"].is_string() => Ok(()),
            _ => api.send("DELETE", &format!("{VOLUMES}/{name}"), "json", &json!({})),
        }
    };
    api.watch(&format!("{VOLUMES}?"), reclaim)
}
