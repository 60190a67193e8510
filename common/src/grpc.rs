//! Turns our errors into gRPC statuses. No other place does that.

use tonic::Status;

use crate::{Invalid, Rejection};

impl From<Invalid> for Status {
    fn from(invalid: Invalid) -> Self {
        Self::invalid_argument(invalid.0)
    }
}

impl From<Rejection> for Status {
    fn from(rejection: Rejection) -> Self {
        Self::new((rejection.kind as i32).into(), rejection.message)
    }
}
