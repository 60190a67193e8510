//! Takes what a job's command writes, masks the secrets in it, and stores it in the log and in a batch script's files.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use gpucloud_agent::job::{Job, WORKDIR, log_line};

use super::{command, log_message, slurm};
use crate::masking::Masker;

/// The command's stdout or its stderr.
pub struct Output<'a> {
    is_stderr: bool,
    masker: Masker,
    log: &'a File,
    copy: Option<File>,
}

impl<'a> Output<'a> {
    pub fn new(job: &Job, is_stderr: bool, masked: &[String], log: &'a File) -> io::Result<Self> {
        let mut copy = None;
        if let Some(name) = slurm::output_file(job, is_stderr) {
            match open_as_user(&Path::new(WORKDIR).join(&name)) {
                Ok(file) => copy = Some(file),
                Err(_) => log_message(log, &format!("cannot write to {name}, so that output is only in this log"))?,
            }
        }
        Ok(Self { is_stderr, masker: Masker::new(masked), log, copy })
    }

    /// If the disk is full, the output is lost but the job goes on.
    pub fn write(&mut self, data: &[u8], is_last: bool) {
        for piece in self.masker.mask(data, is_last).chunks(16 << 10) {
            self.log.write_all(log_line(self.is_stderr, piece).as_bytes()).ok();
            if let Some(copy) = &mut self.copy {
                copy.write_all(piece).ok();
            }
        }
    }
}

/// The login user creates the file and its directory, so that the command can write there too.
fn open_as_user(path: &Path) -> io::Result<File> {
    let mut create = command::as_user("sh");
    if !create.args(["-c", r#"mkdir -p "${1%/*}" && : >>"$1""#, "sh"]).arg(path).output()?.status.success() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    File::options().append(true).open(path)
}
