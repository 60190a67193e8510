//! Shortens the boot and the shutdown of a guest that has nothing to run but its job.
//!
//! Such a guest has no user data, and its image adds no service and no setting to the boot. The rest of its boot does
//! only what a login does not need either, so the command does not wait for it. Likewise there is no service to stop
//! at the end.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use gpucloud_agent::BootConfig;

use crate::tools::{check_syscall, list_directory};
use crate::{user_data, warn_if_failed};

const ETC: &str = "/etc";
/// systemd takes SIGRTMIN+14 as `poweroff --force`: it ends all processes, unmounts everything and powers off. Its C
/// library counts from 34, whereas the agent's counts from 35.
const POWER_OFF_SIGNAL: libc::c_int = 34 + 14;

static IS_PLAIN: OnceLock<bool> = OnceLock::new();

/// The first answer is kept, because the command may install a service later.
pub fn is_plain(boot: &BootConfig) -> bool {
    let etc = Path::new(ETC);
    *IS_PLAIN
        .get_or_init(|| !boot.imported && !user_data::is_given() && !has_own_services(etc) && !has_boot_settings(etc))
}

fn has_own_services(etc: &Path) -> bool {
    let units = etc.join("systemd/system");
    let is_masked = |unit: &Path| {
        let setting = units.join(unit.file_name().unwrap_or_default());
        fs::read_link(setting).is_ok_and(|target| target == Path::new("/dev/null"))
    };
    let targets = ["multi-user", "graphical", "default", "basic", "sockets", "local-fs"];
    let mut enabled =
        targets.into_iter().flat_map(|target| list_directory(units.join(format!("{target}.target.wants"))));
    enabled.any(|unit| unit.extension().is_some_and(|kind| kind != "target") && !is_masked(&unit))
}

/// Whether the boot has mounts to make, modules to load, or other settings of the image's maker to apply.
fn has_boot_settings(etc: &Path) -> bool {
    let directories = ["sysctl.d", "modules-load.d", "tmpfiles.d", "udev/rules.d"];
    let files = directories.into_iter().flat_map(|name| list_directory(etc.join(name)));
    let applied = files.filter(|file| file.extension().is_some_and(|kind| kind == "conf" || kind == "rules"));
    applied.chain([etc.join("fstab")]).any(|file| {
        let text = fs::read_to_string(file).unwrap_or_default();
        text.lines().map(str::trim).any(|line| !line.is_empty() && !line.starts_with('#'))
    })
}

/// Powers a plain guest off at once. Any other guest is left to the power button, which the host presses too.
pub fn power_off_if_plain(boot: &BootConfig) {
    if is_plain(boot) && !has_own_services(Path::new(ETC)) {
        // SAFETY: the call takes no pointers.
        warn_if_failed("power off", check_syscall(unsafe { libc::kill(1, POWER_OFF_SIGNAL) }).map(drop));
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_service_or_a_setting_counts_unless_it_is_masked_or_a_comment() {
        let directory = tempfile::tempdir().unwrap();
        let etc = directory.path();
        let write = |name: &str, text: &str| {
            fs::create_dir_all(etc.join(name).parent().unwrap()).unwrap();
            fs::write(etc.join(name), text).unwrap();
        };
        write("fstab", "# none\n");
        write("sysctl.d/README.sysctl", "Put settings here.\n");
        write("systemd/system/multi-user.target.wants/remote-fs.target", "");
        write("systemd/system/multi-user.target.wants/unused.service", "");
        symlink("/dev/null", etc.join("systemd/system/unused.service")).unwrap();
        assert_eq!([has_own_services(etc), has_boot_settings(etc)], [false; 2]);
        write("systemd/system/multi-user.target.wants/postgresql.service", "");
        write("sysctl.d/maps.conf", "vm.max_map_count = 1000000\n");
        assert_eq!([has_own_services(etc), has_boot_settings(etc)], [true; 2]);
    }
}
