//! A stand-in for nvidia-smi. Like the real one, it works whether or not CUDA does.
//! It notes each command that changes something in /run/nvidia-smi.log.

mod card;

use std::fs::{self, File};
use std::io::{self, Write};
use std::process::ExitCode;

use card::{MEMORY_MIB, MIG, NVIDIA, PLAIN_MEMORY_MIB, Registers};

const LOG: &str = "/run/nvidia-smi.log";
/// The recipe gives the image's manifest the same version.
const DRIVER_VERSION: &str = "580.95.05";
const ECC_CURRENT: usize = 0x0c;
const ECC_PENDING: usize = 0x10;
const NO_ECC: u32 = 2;
const UNKNOWN: &str = "[N/A]";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match run(&Vec::from_iter(arguments.iter().map(String::as_str))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // The real program complains on stdout too.
            println!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> io::Result<()> {
    let mut command = arguments.to_vec();
    let mut cards: Vec<_> = card::addresses(NVIDIA).into_iter().enumerate().collect();
    if let Some(position) = command.windows(2).position(|pair| pair[0] == "-i") {
        let wanted = command[position + 1].to_lowercase();
        command.drain(position..position + 2);
        cards.retain(|(index, address)| wanted == index.to_string() || wanted.ends_with(address));
    }
    if cards.is_empty() {
        return Err(io::Error::other("No devices were found"));
    }
    if let Some(fields) = command.iter().find_map(|argument| argument.strip_prefix("--query-gpu=")) {
        for (index, address) in &cards {
            let values: Vec<_> = fields.split(',').map(|field| query(*index, address, field)).collect();
            println!("{}", values.join(", "));
        }
    } else if matches!(command[..], [] | ["-L"]) {
        cards.iter().for_each(|(index, address)| list(*index, address));
    } else {
        writeln!(File::options().create(true).append(true).open(LOG)?, "{}", arguments.join(" "))?;
        cards.iter().try_for_each(|(_, address)| change(address, &command))?;
    }
    Ok(())
}

/// Reads a file with which a test changes an answer.
fn setting(name: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/etc/stand-in-{name}")).ok()?.trim().to_owned())
}

fn query(index: usize, address: &str, field: &str) -> String {
    let read = |register| Registers::open(address).ok().map(|registers| registers.read(register));
    let mode = |register| match read(register) {
        Some(0) => "Disabled".to_owned(),
        Some(1) => "Enabled".to_owned(),
        _ => UNKNOWN.to_owned(),
    };
    match field {
        "index" => index.to_string(),
        "uuid" => card::uuid(address).unwrap_or(UNKNOWN.to_owned()),
        "pci.bus_id" => format!("0000{}", address.to_uppercase()),
        "driver_version" => setting("driver-version").unwrap_or(DRIVER_VERSION.to_owned()),
        "memory.used" => format!("{} MiB", setting("used-mib").unwrap_or(PLAIN_MEMORY_MIB.to_string())),
        "memory.total" => read(MEMORY_MIB).map_or(UNKNOWN.to_owned(), |mib| format!("{mib} MiB")),
        "mig.mode.current" => mode(MIG),
        "ecc.mode.current" => mode(ECC_CURRENT),
        "ecc.mode.pending" if read(ECC_CURRENT) != Some(NO_ECC) => mode(ECC_PENDING),
        _ => UNKNOWN.to_owned(),
    }
}

fn list(index: usize, address: &str) {
    println!("GPU {index}: Stand-in (UUID: {})", query(index, address, "uuid"));
    let profiles = fs::read_to_string(card::instances_file(address)).unwrap_or_default();
    for (instance, profile) in profiles.lines().enumerate() {
        println!("  MIG {profile} Device {instance}: (UUID: {})", card::instance_uuid(address, instance));
    }
}

fn change(address: &str, command: &[&str]) -> io::Result<()> {
    match command {
        ["-e", mode @ ("0" | "1")] => {
            let registers = Registers::open(address)?;
            if registers.read(ECC_CURRENT) == NO_ECC {
                return Err(io::Error::other(format!("ECC features not supported for GPU {address}.")));
            }
            registers.write(ECC_PENDING, u32::from(*mode == "1"));
        }
        ["-mig", mode @ ("0" | "1")] => {
            Registers::open(address)?.write(MIG, u32::from(*mode == "1"));
            fs::write(card::instances_file(address), "")?;
        }
        ["mig", "-cgi", profiles, "-C"] => {
            if Registers::open(address)?.read(MIG) == 0 {
                return Err(io::Error::other("No MIG-enabled devices found."));
            }
            fs::write(card::instances_file(address), profiles.replace(',', "\n"))?;
        }
        ["mig", "-dgi"] => fs::write(card::instances_file(address), "")?,
        // Other commands are only noted in the log.
        _ => {}
    }
    Ok(())
}
