//! Shows the warnings that the cloud sends with its replies. The same warning is shown at most once an hour.

use std::fs;
use std::time::Duration;

use gpucloud_common::{files, paths};

const QUIET_TIME: Duration = Duration::from_secs(3600);

pub fn print_unless_repeated(warning: &str) {
    let Ok(cache) = paths::client_cache() else { return eprintln!("warning: {warning}") };
    let path = cache.join("warnings");
    let age = fs::metadata(&path).ok().and_then(|file| file.modified().ok()?.elapsed().ok());
    let is_recent = age.is_some_and(|age| age < QUIET_TIME);
    let shown = if is_recent { fs::read_to_string(&path).unwrap_or_default() } else { String::new() };
    if shown.lines().any(|line| line == warning) {
        return;
    }
    eprintln!("warning: {warning}");
    // A failure to write is ignored, because the warning is then only shown more often.
    files::create_private_dir(&cache).and_then(|()| files::write_private(&path, format!("{shown}{warning}\n"))).ok();
}
