//! The errors that users see: input that must be corrected, and requests that the cloud rejects.

/// Input that a person must correct. The message names the cause and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Formats an [`Invalid`].
#[macro_export]
macro_rules! invalid {
    ($($format:tt)*) => { $crate::Invalid(format!($($format)*)) };
}

/// Why the replicated state or the planner turns a request down. The message is for the user.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    pub kind: RejectionKind,
    pub message: String,
}

/// The numbers are stored in the controllers' log, and are those of gRPC's status codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RejectionKind {
    /// The request itself must be corrected.
    Invalid = 3,
    NotFound = 5,
    AlreadyExists = 6,
    Forbidden = 7,
    /// There is no capacity, quota or credit for the request.
    Exhausted = 8,
    /// The object's present state does not allow the request.
    WrongState = 9,
    /// The state has changed since the decision was made, so another try may work.
    Stale = 10,
    /// This release does not know the command.
    Unsupported = 12,
    Internal = 13,
    Unauthenticated = 16,
}

impl RejectionKind {
    pub fn from_number(number: i32) -> Self {
        use RejectionKind::*;
        let kinds =
            [Invalid, NotFound, AlreadyExists, Forbidden, Exhausted, WrongState, Stale, Unsupported, Unauthenticated];
        kinds.into_iter().find(|kind| *kind as i32 == number).unwrap_or(Internal)
    }
}

impl Rejection {
    pub fn new(kind: RejectionKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(RejectionKind::Invalid, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(RejectionKind::NotFound, message)
    }

    pub fn already_exists(message: impl Into<String>) -> Self {
        Self::new(RejectionKind::AlreadyExists, message)
    }

    pub fn forbidden(message: impl Into<String>) -> Self {
        Self::new(RejectionKind::Forbidden, message)
    }

    pub fn exhausted(message: impl Into<String>) -> Self {
        Self::new(RejectionKind::Exhausted, message)
    }

    pub fn wrong_state(message: impl Into<String>) -> Self {
        Self::new(RejectionKind::WrongState, message)
    }

    pub fn stale(message: impl Into<String>) -> Self {
        Self::new(RejectionKind::Stale, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(RejectionKind::Unsupported, message)
    }

    pub fn unauthenticated(message: impl Into<String>) -> Self {
        Self::new(RejectionKind::Unauthenticated, message)
    }
}

impl From<Invalid> for Rejection {
    fn from(invalid: Invalid) -> Self {
        Self::invalid(invalid.0)
    }
}
