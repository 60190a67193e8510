//! Tells from the kernel's counters whether programs are at work, as in preprocessing or a download.

use std::time::Instant;
use std::{fs, io};

/// The guest is busy once it uses this percentage of one CPU. The guest's own services stay far below this.
const BUSY_CPU_PERCENT: f64 = 25.0;
const BUSY_NETWORK_BYTES_PER_S: f64 = 100_000.0;

pub struct Counters {
    time: Instant,
    /// The time that all CPUs have spent in programs, in the kernel and waiting for disks, in hundredths of a second.
    cpu_ticks: u64,
    /// The bytes received and sent on all interfaces but loopback.
    network_bytes: u64,
}

/// Adds up some columns of a line of numbers. Columns are counted from 0.
fn sum_of_columns(line: &str, columns: &[usize]) -> u64 {
    columns.iter().filter_map(|column| line.split_whitespace().nth(*column)?.parse::<u64>().ok()).sum()
}

impl Counters {
    pub fn read() -> io::Result<Self> {
        Ok(Self::parse(&fs::read_to_string("/proc/stat")?, &fs::read_to_string("/proc/net/dev")?, Instant::now()))
    }

    fn parse(stat: &str, interfaces: &str, time: Instant) -> Self {
        // The first line is the total. These columns are user, nice, system and iowait.
        let cpu_ticks = sum_of_columns(stat, &[1, 2, 3, 5]);
        let interfaces = interfaces.lines().filter_map(|line| line.split_once(':'));
        let external = interfaces.filter(|(name, _)| name.trim() != "lo");
        Self { time, cpu_ticks, network_bytes: external.map(|(_, counts)| sum_of_columns(counts, &[0, 8])).sum() }
    }

    pub fn show_work_since(&self, earlier: &Self) -> bool {
        let seconds = (self.time - earlier.time).as_secs_f64();
        let rate = |now: u64, before: u64| now.saturating_sub(before) as f64 / seconds;
        rate(self.cpu_ticks, earlier.cpu_ticks) >= BUSY_CPU_PERCENT
            || rate(self.network_bytes, earlier.network_bytes) >= BUSY_NETWORK_BYTES_PER_S
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn computing_reading_and_downloading_are_work_and_background_noise_is_not() {
        let start = Counters::parse("cpu  0 0 0 0 0 0 0 0 0 0", "", Instant::now());
        let after_ten_seconds = |cpu: &str, interface: &str| {
            let stat = format!("cpu  {cpu} 0 0 0 0 0\ncpu0 9999 9999 9999 9999 9999 0 0 0 0 0\n");
            Counters::parse(&stat, interface, start.time + Duration::from_secs(10)).show_work_since(&start)
        };
        assert!(!after_ten_seconds("20 0 30 7950 0", "  eth0: 9000 60 0 0 0 0 0 0 9000 60 0 0 0 0 0 0"));
        assert!(!after_ten_seconds("0 0 0 8000 0", "    lo: 5000000 1 0 0 0 0 0 0 5000000 1 0 0 0 0 0 0"));
        assert!(after_ten_seconds("0 1000 0 7000 0", ""));
        assert!(after_ten_seconds("10 0 10 7080 900", ""));
        assert!(after_ten_seconds("0 0 0 8000 0", "  eth0: 5000000 1 0 0 0 0 0 0 0 0 0 0 0 0 0 0"));
        assert!(after_ten_seconds("0 0 0 8000 0", "  eth0: 0 0 0 0 0 0 0 0 5000000 1 0 0 0 0 0 0"));
    }
}
