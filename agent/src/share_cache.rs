//! Lets a share have any number of files.
//!
//! The host's virtiofsd holds a descriptor for each file that the guest's kernel remembers, and that kernel forgets
//! files only when memory runs short. So the agent makes it forget them before the descriptors run out. Open files are
//! not affected.

use std::time::Duration;
use std::{fs, io, thread};

const INTERVAL: Duration = Duration::from_millis(500);

/// Returns how many files of shares the kernel has in its inode cache.
fn count_cached_files() -> io::Result<u64> {
    let caches = fs::read_to_string("/proc/slabinfo")?;
    let counts = caches.lines().find_map(|line| line.strip_prefix("fuse_inode "));
    Ok(counts.and_then(|counts| counts.split_whitespace().next()?.parse().ok()).unwrap_or(0))
}

/// Empties the kernel's inode cache whenever it holds too many files of shares. It returns only with an error.
pub fn keep_below(max_open_files: u64) -> io::Result<()> {
    // This is the lowest count since the caches were last dropped. That many files are in use, so dropping the caches
    // again for their sake would only empty other caches.
    let mut in_use = 0;
    loop {
        let files = count_cached_files()?;
        in_use = files.min(in_use);
        if files >= (max_open_files / 2).max(in_use + max_open_files / 8) {
            // This drops the unused directory entries and inodes.
            fs::write("/proc/sys/vm/drop_caches", "2")?;
            in_use = files.min(count_cached_files()?);
        }
        thread::sleep(INTERVAL);
    }
}
