//! Brings up the image's driver, and checks that it has every GPU.

use std::path::Path;
use std::{fs, io};

use gpucloud_agent::{Driver, Gpus};

use crate::tools::{ask_tool, run_tool};
use crate::{cdi, warn_if_failed};

pub const AMD_DEVICES: &str = "/sys/bus/pci/drivers/amdgpu";
pub const DEVICES: &str = "/sys/bus/pci/devices";

/// Of all GPUs, emulated ones too, in order.
pub fn addresses() -> io::Result<Vec<String>> {
    let is_gpu = |address: &String| {
        let class = fs::read_to_string(Path::new(DEVICES).join(address).join("class")).unwrap_or_default();
        address.ends_with(".0") && (class.starts_with("0x03") || class.starts_with("0x12"))
    };
    let addresses = fs::read_dir(DEVICES)?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    let mut gpus: Vec<_> = addresses.filter(is_gpu).collect();
    gpus.sort();
    Ok(gpus)
}

/// It can be done again.
pub fn bring_up(gpus: &Gpus) -> io::Result<()> {
    let Some(driver) = gpus.driver.filter(|_| gpus.count > 0) else { return Ok(()) };
    let (name, prefix, found) = match driver {
        Driver::Nvidia => ("NVIDIA", "NVRM: ", count_nvidia()),
        Driver::Amd => ("amdgpu", "amdgpu", count_amd()),
    };
    if !found.as_ref().is_ok_and(|found| *found >= gpus.count) {
        let log = ask_tool("dmesg", &["--notime", "--level=emerg,alert,crit,err,warn"]).unwrap_or_default();
        let last_word = log.lines().rfind(|line| line.contains(prefix)).map(String::from);
        let (count, failure) = found.map_or_else(|error| (0, Some(error.to_string())), |count| (count, None));
        let causes: String = last_word.into_iter().chain(failure).map(|cause| format!(": {}", cause.trim())).collect();
        return Err(io::Error::other(format!("the {name} driver sees {count} of {} GPUs{causes}", gpus.count)));
    }
    if driver == Driver::Nvidia {
        partition(&gpus.mig, &smi).map_err(|error| io::Error::other(format!("cannot set up MIG: {error}")))?;
        // Without it, each program waits seconds for the cards to start.
        warn_if_failed("keep the GPUs up", run_tool("systemctl", &["start", "--no-block", "nvidia-persistenced"]));
    }
    cdi::write(driver).map_err(|error| io::Error::other(format!("cannot describe the GPUs for containers: {error}")))
}

pub fn smi(arguments: &[&str]) -> io::Result<String> {
    ask_tool("nvidia-smi", arguments)
}

/// One value for each GPU.
pub fn query(smi: &dyn Fn(&[&str]) -> io::Result<String>, fields: &str) -> io::Result<Vec<String>> {
    let table = smi(&[&format!("--query-gpu={fields}"), "--format=csv,noheader"])?;
    Ok(table.lines().map(|row| row.trim().to_owned()).filter(|row| !row.is_empty()).collect())
}

fn count_nvidia() -> io::Result<usize> {
    run_tool("modprobe", &["nvidia"])?;
    let count = query(&smi, "uuid")?.len();
    // CUDA needs this module and its devices, and a container cannot make them.
    run_tool("modprobe", &["nvidia-uvm"])?;
    run_tool("nvidia-modprobe", &["-u", "-c=0"])?;
    Ok(count)
}

fn count_amd() -> io::Result<usize> {
    run_tool("modprobe", &["amdgpu"])?;
    let count = fs::read_dir(AMD_DEVICES)?.flatten().filter(|device| device.path().join("drm").exists()).count();
    if count > 0 && !Path::new("/dev/kfd").exists() {
        return Err(io::Error::other("there is no /dev/kfd"));
    }
    Ok(count)
}

/// Without profiles it turns MIG off, since an A100 remembers the mode from its last user.
fn partition(profiles: &[String], smi: &dyn Fn(&[&str]) -> io::Result<String>) -> io::Result<()> {
    let (wanted, flag) = if profiles.is_empty() { ("Disabled", "0") } else { ("Enabled", "1") };
    let is_right = || {
        let modes = query(smi, "mig.mode.current")?;
        io::Result::Ok(modes.iter().all(|mode| mode == wanted || (profiles.is_empty() && mode != "Enabled")))
    };
    if !is_right()? {
        let switched = smi(&["-mig", flag]);
        // Ampere changes its mode only with a reset, which a VM may not be allowed.
        let has_switched = is_right()? || (smi(&["--gpu-reset"]).is_ok() && is_right()?);
        if !has_switched {
            switched?;
            return Err(io::Error::other("the new mode needs a reset; run `gcloudctl vm reboot`"));
        }
    }
    if !profiles.is_empty() && !smi(&["-L"])?.contains("MIG-") {
        smi(&["mig", "-cgi", &profiles.join(","), "-C"]).inspect_err(|_| {
            // Some may have been made, and the next attempt would take those for all.
            ["-dci", "-dgi"].iter().for_each(|undo| drop(smi(&["mig", undo])));
        })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// The commands that change a card, whose mode is each of `modes` in turn, and the error.
    fn story(profiles: &[&str], modes: &[&str]) -> (String, Option<String>) {
        let (changes, modes) = (RefCell::new(Vec::new()), RefCell::new(modes.iter()));
        let smi = |arguments: &[&str]| match arguments {
            ["--query-gpu=mig.mode.current", _] => Ok(format!("{}\n", modes.borrow_mut().next().unwrap())),
            ["-L"] => Ok("GPU 0: A100 (UUID: GPU-1)".to_owned()),
            _ => {
                changes.borrow_mut().push(arguments.join(" "));
                if arguments.contains(&"9g.1gb") { Err(io::Error::other("no such profile")) } else { Ok(String::new()) }
            }
        };
        let outcome = partition(&Vec::from_iter(profiles.iter().map(|it| it.to_string())), &smi);
        (changes.into_inner().join("; "), outcome.err().map(|error| error.to_string()))
    }

    #[test]
    fn a_card_ends_in_the_mode_that_was_asked_for_or_says_why_not() {
        assert_eq!(story(&[], &["[N/A]"]), (String::new(), None));
        assert_eq!(story(&[], &["Enabled", "Disabled"]), ("-mig 0".into(), None));
        let two = story(&["3g.40gb", "1g.10gb"], &["Disabled", "Disabled", "Enabled"]);
        assert_eq!(two, ("-mig 1; --gpu-reset; mig -cgi 3g.40gb,1g.10gb -C".into(), None));
        assert!(story(&["3g.40gb"], &["Disabled"; 3]).1.unwrap().contains("vm reboot"));
        let undone = ("mig -cgi 9g.1gb -C; mig -dci; mig -dgi".into(), Some("no such profile".into()));
        assert_eq!(story(&["9g.1gb"], &["Enabled"]), undone);
    }
}
