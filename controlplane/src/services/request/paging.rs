//! Cuts lists into pages.

use gpucloud_api::v1::Page;
use tonic::Status;

const DEFAULT_PAGE_SIZE: usize = 500;
const MAX_PAGE_SIZE: usize = 1000;

/// Returns one page, and the token of the next page, which is empty after the last page.
///
/// A token is the key of the first item on its page. `list_from` lists the items in the order of their keys, beginning
/// at the given key.
pub fn paginate<T, I: Iterator<Item = T>>(
    page: &Option<Page>,
    list_from: impl FnOnce(&str) -> I,
    key: impl Fn(&T) -> String,
) -> (Vec<T>, String) {
    let mut items = list_from(page_token(page));
    let this_page = items.by_ref().take(page_size(page)).collect();
    let next_page_token = items.next().map(|next| key(&next)).unwrap_or_default();
    (this_page, next_page_token)
}

/// Like [`paginate`], for a list that has no keys and is computed whole for each page. Its tokens are positions.
pub fn paginate_by_position<T>(page: &Option<Page>, items: impl IntoIterator<Item = T>) -> (Vec<T>, String) {
    let list_from = |first: &str| items.into_iter().enumerate().skip(first.parse().unwrap_or(0));
    let (numbered, next_page_token) = paginate(page, list_from, |(position, _)| position.to_string());
    (numbered.into_iter().map(|(_, item)| item).collect(), next_page_token)
}

pub fn page_size(page: &Option<Page>) -> usize {
    match page {
        Some(page) if page.size > 0 => MAX_PAGE_SIZE.min(page.size as usize),
        _ => DEFAULT_PAGE_SIZE,
    }
}

/// The token is empty for the first page.
pub fn page_token(page: &Option<Page>) -> &str {
    page.as_ref().map_or("", |page| &page.token)
}

pub fn bad_page_token() -> Status {
    Status::invalid_argument("that is not a page token of this list; start again without a token")
}
