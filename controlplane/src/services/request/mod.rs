//! What every handler gets for free: authorization, acting once, paging, watching and common checks of input.

pub mod authorization;
mod call;
mod input;
mod paging;
pub mod stream_guard;

use std::fmt::Display;

use tonic::{Response, Status};

pub use self::call::{Call, leader_of};
pub use self::input::{check_short_text, name_or_generated, non_blank};
pub use self::paging::{bad_page_token, page_size, page_token, paginate, paginate_by_position};

/// What a handler returns.
pub type Reply<T> = Result<Response<T>, Status>;

/// Makes the status for a failure that no input should cause.
pub fn internal_error(cause: impl Display) -> Status {
    Status::internal(format!("the controller has met an internal error: {cause}; please report this to the operator"))
}
