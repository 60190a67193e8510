//! Helpers for the `*_proto.rs` files, which convert the records from and to their stored messages.
//!
//! Protobuf writes an absent id or text as "", and an absent number as 0. Every message that a controller stores comes
//! back from its record byte for byte, because controllers of two releases must export the same snapshot. No conversion
//! panics: what no controller writes, such as an unknown enum number, becomes a default.

pub(crate) fn non_empty<T: From<String>>(text: String) -> Option<T> {
    if text.is_empty() { None } else { Some(text.into()) }
}

pub(crate) fn or_empty(value: Option<impl Into<String>>) -> String {
    value.map(Into::into).unwrap_or_default()
}

pub(crate) fn non_zero<T: Default + PartialEq>(number: T) -> Option<T> {
    if number == T::default() { None } else { Some(number) }
}

pub(crate) fn enum_or_default<T: TryFrom<i32> + Default>(number: i32) -> T {
    T::try_from(number).unwrap_or_default()
}

pub(crate) fn convert_all<T, U: From<T>>(items: Vec<T>) -> Vec<U> {
    items.into_iter().map(U::from).collect()
}
