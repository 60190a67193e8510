//! Errors, and the exit codes that scripts rely on.

use std::io;

use gpucloud_client::classify_status;
use gpucloud_common::Invalid;
use gpucloud_common::text::printable;
use tonic::{Code, Status};

pub const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed, 2 wrong usage or invalid input, 3 not found, 4 not signed \
                              in or not allowed, 5 no capacity, quota or credit, 6 timed out, 7 no controller or no \
                              quorum reachable.";

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Failed = 1,
    Usage = 2,
    NotFound = 3,
    Denied = 4,
    NoCapacity = 5,
    TimedOut = 6,
    Unreachable = 7,
    Interrupted = 130,
    /// The reader of stdout has gone away. A shell reports this code for a program that SIGPIPE ended.
    BrokenPipe = 141,
}

#[derive(Debug)]
pub struct Error {
    pub exit: Exit,
    message: String,
    /// The exit code of a command that ran in a guest, which replaces `exit`.
    code: Option<i32>,
}

impl Exit {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { exit: self, message: message.into(), code: None }
    }
}

impl Error {
    /// Exits with a guest command's code. Codes outside 1 to 255 are ignored, because the shell could read them as
    /// success.
    pub fn with_code(self, code: Option<i32>) -> Self {
        Self { code: code.filter(|code| (1..=255).contains(code)), ..self }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// Prints the error, and returns the exit code.
    pub fn report(self) -> i32 {
        if self.exit != Exit::BrokenPipe {
            eprintln!("error: {}", printable(&self.message));
        }
        self.code.unwrap_or(self.exit as i32)
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let status = classify_status(status);
        let exit = match status.code() {
            Code::InvalidArgument | Code::AlreadyExists | Code::OutOfRange => Exit::Usage,
            Code::NotFound => Exit::NotFound,
            Code::Unauthenticated | Code::PermissionDenied => Exit::Denied,
            Code::ResourceExhausted => Exit::NoCapacity,
            Code::DeadlineExceeded => Exit::TimedOut,
            Code::Unavailable => Exit::Unreachable,
            _ => Exit::Failed,
        };
        exit.because(status.message())
    }
}

impl From<Invalid> for Error {
    fn from(Invalid(message): Invalid) -> Self {
        Exit::Usage.because(message)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let exit = if error.kind() == io::ErrorKind::BrokenPipe { Exit::BrokenPipe } else { Exit::Failed };
        exit.because(error.to_string())
    }
}
