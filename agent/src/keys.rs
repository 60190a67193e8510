//! Installs the SSH keys that the cloud gives the login user.

use std::os::unix::fs::{DirBuilderExt, chown};
use std::path::Path;
use std::{fs, io};

use gpucloud_agent::{KEY_MARK, RUN_DIR, USER};

/// Installs the keys in one of our own images, whose sshd reads a separate file. ~/.ssh/authorized_keys stays the
/// tenant's.
pub fn install(keys: &[String]) -> io::Result<()> {
    crate::tools::replace_file(Path::new(RUN_DIR).join("authorized_keys"), keys.join("\n") + "\n")
}

/// Returns the user id and group id of the login user, once cloud-init has created that user.
pub fn login_user() -> Option<(u32, u32)> {
    let users = fs::read_to_string("/etc/passwd").ok()?;
    let mut fields = users.lines().find_map(|line| line.strip_prefix(USER)?.strip_prefix(':'))?.split(':').skip(1);
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

/// Installs the keys in an imported image, whose sshd reads only ~/.ssh/authorized_keys.
///
/// The file is written in place, to keep its SELinux label.
pub fn install_in_imported(keys: &[String], (user, group): (u32, u32)) -> io::Result<()> {
    let directory = Path::new("/home").join(USER).join(".ssh");
    let file = directory.join("authorized_keys");
    let old = fs::read_to_string(&file).unwrap_or_default();
    let new = replace_managed_keys(&old, keys);
    if new != old {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        fs::write(&file, new)?;
        [directory, file].iter().try_for_each(|path| chown(path, Some(user), Some(group)))?;
    }
    Ok(())
}

fn replace_managed_keys(old: &str, keys: &[String]) -> String {
    let tenant_lines = old.lines().filter(|line| !line.ends_with(KEY_MARK)).map(|line| format!("{line}\n"));
    tenant_lines.chain(keys.iter().map(|key| format!("{key} {KEY_MARK}\n"))).collect()
}
