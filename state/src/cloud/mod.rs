//! The cloud's own record: its settings, its protocol version, its clock and its restores.

pub(crate) mod clock;
pub(crate) mod commands;
pub(crate) mod creation;
pub(crate) mod protocol;
pub(crate) mod restore;
pub(crate) mod settings;
