//! Converts [`Controller`] from and to its stored message.

use crate::{Controller, proto};

impl From<proto::Controller> for Controller {
    fn from(message: proto::Controller) -> Self {
        Self {
            number: message.number,
            name: message.name,
            public_key: message.public_key,
            greeting: message.greeting.unwrap_or_default(),
            leaving: message.leaving,
        }
    }
}

impl From<Controller> for proto::Controller {
    fn from(controller: Controller) -> Self {
        Self {
            number: controller.number,
            name: controller.name,
            public_key: controller.public_key,
            greeting: Some(controller.greeting),
            leaving: controller.leaving,
        }
    }
}
