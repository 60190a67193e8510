//! Webhooks' topics, as people and messages name them.

use std::str::FromStr;

use gpucloud_common::text::quoted;
use gpucloud_common::{Invalid, invalid};

use crate::v1::webhook::Topic;

impl Topic {
    pub const ALL: [Self; 5] = [Self::Preemption, Self::Quarantine, Self::HostLost, Self::LowCredit, Self::Deletion];

    pub fn name(self) -> String {
        self.as_str_name().to_lowercase().replace('_', "-")
    }

    pub fn names(topics: impl IntoIterator<Item = Self>) -> String {
        Vec::from_iter(topics.into_iter().map(Self::name)).join(", ")
    }
}

impl FromStr for Topic {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let found = Self::ALL.into_iter().find(|topic| topic.name() == text.trim().to_lowercase().replace('_', "-"));
        found.ok_or_else(|| invalid!("{} is none of {}", quoted(text), Self::names(Self::ALL)))
    }
}
