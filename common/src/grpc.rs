//! Turns our errors into gRPC statuses. No other place does that.

use tonic::Status;

use crate::Invalid;

impl From<Invalid> for Status {
    fn from(invalid: Invalid) -> Self {
        Self::invalid_argument(invalid.0)
    }
}
