//! Removes credentials from the copy of a VM's disk, before that copy becomes an image for the whole tenant.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::convert::Converter;
use super::ext4::{Entry, FileSystem};

/// The files that are removed from each user's home. Each part of a path may have one `*`. docs/images.md describes
/// them.
const IN_HOMES: &[&str] = &[
    ".*_history",
    ".aws/*/cache/*",
    ".aws/credentials",
    ".azure/*",
    ".boto",
    ".cache/huggingface/*token",
    ".cache/huggingface/stored_tokens",
    ".cargo/credentials*",
    ".config/containers/auth.json",
    ".config/gcloud/*.db",
    ".config/gcloud/*.json",
    ".config/gcloud/legacy_credentials/*/*",
    ".config/gcloudctl/*",
    ".config/gh/hosts.yml",
    ".config/git/credentials",
    ".config/kaggle/kaggle.json",
    ".config/rclone/rclone.conf",
    ".databrickscfg",
    ".docker/config.json",
    ".env",
    ".git-credentials",
    ".gnupg/private-keys-v1.d/*",
    ".huggingface/token",
    ".kaggle/*",
    ".kube/config*",
    ".local/share/keyrings/*",
    ".my.cnf",
    ".netrc",
    ".ngc/config",
    ".npmrc",
    ".pgpass",
    ".pypirc",
    ".s3cfg",
    ".ssh/*",
    ".ssh/*/*",
    ".terraform.d/credentials.tfrc.json",
    ".terraformrc",
    ".vault-token",
];
/// Paths with these endings match a pattern above, but hold no secret.
const HARMLESS: [&str; 3] = [".ssh/config", ".ssh/known_hosts", ".pub"];
/// The files outside homes that are removed: the VM's user data, and its credentials as part of a Kubernetes cluster.
const ELSEWHERE: [&str; 7] = [
    "etc/kubernetes/*.conf",
    "var/lib/cloud/instances/*/*.pkl",
    "var/lib/cloud/instances/*/cloud-config.txt",
    "var/lib/cloud/instances/*/scripts/*",
    "var/lib/cloud/instances/*/user-data.txt*",
    "var/lib/cloud/instances/*/boothooks/*",
    "var/lib/kubelet/pki/*",
];
const MAX_LINKS: usize = 8;

fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => {
            ![".", ".."].contains(&name) && name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end))
        }
        None => pattern == name,
    }
}

/// Resolves an entry of `directory` through any symbolic links, because people often link to their dotfiles. Returns
/// `None` for a broken link.
async fn resolve_links(files: &mut FileSystem<'_>, mut directory: Entry, mut entry: Entry) -> Result<Option<Entry>> {
    let mut names_left: Vec<String> = Vec::new();
    let mut links = 0;
    loop {
        if entry.is(libc::S_IFLNK) {
            links += 1;
            let target = files.link_target(&entry).await?;
            if target.starts_with('/') {
                directory = Entry::root();
            }
            names_left.extend(target.rsplit('/').filter(|name| !name.is_empty()).map(String::from));
        } else {
            directory = entry;
        }
        let Some(name) = names_left.pop() else { return Ok(Some(directory)) };
        if links > MAX_LINKS || !directory.is(libc::S_IFDIR) {
            return Ok(None);
        }
        let Some(next) = files.list(&directory).await?.into_iter().find(|next| next.name == name) else {
            return Ok(None);
        };
        entry = next;
    }
}

/// Finds the regular files that match a pattern. Returns the path and the inode of each.
async fn find_files(files: &mut FileSystem<'_>, pattern: &str) -> Result<Vec<(String, u32)>> {
    let mut found = vec![(String::new(), Entry::root())];
    for part in pattern.split('/') {
        for (path, directory) in std::mem::take(&mut found).into_iter().filter(|(_, entry)| entry.is(libc::S_IFDIR)) {
            for entry in files.list(&directory).await?.into_iter().filter(|entry| matches(part, &entry.name)) {
                let path = format!("{path}/{}", entry.name);
                found.extend(resolve_links(files, directory.clone(), entry).await?.map(|target| (path, target)));
            }
        }
    }
    Ok(found
        .into_iter()
        .filter(|(_, entry)| entry.is(libc::S_IFREG))
        .map(|(path, entry)| (path, entry.inode))
        .collect())
}

/// Removes the credentials from the converter's raw disk, and returns their paths.
pub async fn remove_from(converter: &Converter<'_>) -> Result<Vec<String>> {
    let mut removed = Vec::new();
    let mut has_root = false;
    for mut files in FileSystem::all_on(converter).await? {
        files.repair().await?;
        let is_root = !find_files(&mut files, "etc/passwd").await?.is_empty();
        has_root |= is_root;
        // Any other partition may be the one for /home.
        let homes: &[&str] = if is_root { &["root", "home/*"] } else { &["*"] };
        let in_homes = homes.iter().flat_map(|home| IN_HOMES.iter().map(move |file| format!("{home}/{file}")));
        let mut found = BTreeMap::new();
        for pattern in Vec::from_iter(in_homes.chain(ELSEWHERE.map(String::from))) {
            found.extend(find_files(&mut files, &pattern).await?);
        }
        found.retain(|path, _| !HARMLESS.iter().any(|end| path.ends_with(end)));
        files.delete_and_wipe(found.values().copied().collect()).await?;
        removed.extend(found.into_keys());
    }
    ensure!(has_root, "its root file system is not a plain ext4");
    Ok(removed)
}
