//! Converts [`Attachment`] from and to its stored message.

use crate::convert::{enum_or_default, non_empty, or_empty};
use crate::{Attachment, proto};

impl From<proto::Attachment> for Attachment {
    fn from(message: proto::Attachment) -> Self {
        Self {
            volume_id: message.volume_id.into(),
            path: non_empty(message.path),
            phase: enum_or_default(message.phase),
            serial: message.serial,
        }
    }
}

impl From<Attachment> for proto::Attachment {
    fn from(attachment: Attachment) -> Self {
        Self {
            volume_id: attachment.volume_id.into(),
            path: or_empty(attachment.path),
            phase: attachment.phase.into(),
            serial: attachment.serial,
        }
    }
}
