//! The errors that end up before a user.

/// Input that a person must correct. The message names the cause and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Formats an [`Invalid`].
#[macro_export]
macro_rules! invalid {
    ($($format:tt)*) => { $crate::Invalid(format!($($format)*)) };
}
