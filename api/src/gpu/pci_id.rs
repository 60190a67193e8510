//! The PCI ids by which a model recognises its cards.
//!
//! Several products can share one device id. NVIDIA tells them apart by the subsystem id, and AMD by the revision. So
//! a model can list an id in three forms: `10de:1e30`, `10de:1e30/10de:129e` and `1002:744c/rev-cc`.

/// What a card reports about itself, in lower-case hexadecimal.
#[derive(Debug, Clone, Default)]
pub struct PciIdentity {
    /// The vendor and the device, as `10de:1e30`.
    pub id: String,
    /// The subsystem's vendor and device, as `10de:129e`.
    pub subsystem: Option<String>,
    /// The revision, as two digits such as `cc`.
    pub revision: Option<String>,
}

impl PciIdentity {
    /// Returns the ids under which a model may list this card, the most specific first.
    pub(super) fn listings(&self) -> impl Iterator<Item = String> {
        let by_subsystem = self.subsystem.as_ref().map(|subsystem| format!("{}/{subsystem}", self.id));
        let by_revision = self.revision.as_ref().map(|revision| format!("{}/rev-{revision}", self.id));
        by_subsystem.into_iter().chain(by_revision).chain([self.id.clone()])
    }
}

/// Returns a listed id without its subsystem or revision.
pub(super) fn device_of(listed: &str) -> &str {
    listed.split_once('/').map_or(listed, |(device, _)| device)
}

pub(super) fn is_well_formed(listed: &str) -> bool {
    let is_hex = |text: &str, digits| text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_pair = |text: &str| text.split_once(':').is_some_and(|(left, right)| is_hex(left, 4) && is_hex(right, 4));
    let is_revision = |text: &str| text.strip_prefix("rev-").is_some_and(|revision| is_hex(revision, 2));
    match listed.split_once('/') {
        Some((device, detail)) => is_pair(device) && (is_pair(detail) || is_revision(detail)),
        None => is_pair(listed),
    }
}
