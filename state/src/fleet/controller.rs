//! The controllers that the cloud should have. `loops/membership` makes Raft's members match them.

use gpucloud_api::link::Greeting;
use gpucloud_api::v1::join_token::Role;
use gpucloud_common::Rejection;
use gpucloud_common::ids::ControllerId;
use gpucloud_common::node::Protocols;

use crate::store::{Controller, JoinController};
use crate::{Applied, CLOUD, Object, State, Topic};

const MAX_CONTROLLERS: usize = 9;

pub fn controller_id(number: u64) -> ControllerId {
    ControllerId::from_entropy(number.to_be_bytes())
}

pub fn protocols_of(greeting: &Greeting) -> Protocols {
    Protocols { oldest: greeting.oldest_protocol, newest: greeting.newest_protocol }
}

impl Object for Controller {
    type Id = ControllerId;
    const NOUN: &str = "controller";
    const LISTED_BY: &str = "controller list";

    fn id(&self) -> ControllerId {
        controller_id(self.number)
    }
    fn name(&self) -> &str {
        &self.name
    }
    fn scope(&self) -> &str {
        CLOUD
    }
}

impl Controller {
    pub fn address(&self) -> &str {
        self.greeting.as_ref().map_or("", |greeting| &greeting.address)
    }
}

impl State {
    pub fn controller_with_key(&self, key: &[u8]) -> Option<&Controller> {
        self.fleet.controllers.all().filter(|controller| controller.public_key == key).last()
    }

    /// The newest version of the protocol that every controller speaks.
    pub fn common_protocol(&self) -> u32 {
        let newest = |controller: &Controller| controller.greeting.as_ref().map_or(0, |said| said.newest_protocol);
        self.fleet.controllers.all().map(newest).min().unwrap_or(0)
    }

    /// One with a known key has lost its store. It takes its own place under a new number, which has never voted.
    pub(crate) fn join_controller(&mut self, JoinController { token_id, controller }: JoinController) -> Applied {
        let mut new = controller.unwrap_or_default();
        let old = self.controller_with_key(&new.public_key).cloned();
        let others = || self.fleet.controllers.all().filter(|other| other.public_key != new.public_key);
        if self.cloud.removed_controller_keys.contains(&new.public_key) || (token_id.is_empty() && old.is_none()) {
            return Err(Rejection::forbidden("this controller is not in the cloud; give --join a new token"));
        }
        protocols_of(&new.greeting.clone().unwrap_or_default())
            .check("this machine", self.cloud.protocol)
            .map_err(|cause| Rejection::wrong_state(cause.0))?;
        if let Some(other) = others().find(|other| other.address() == new.address()) {
            return Err(Rejection::already_exists(format!(
                "the controller {0} has the address {1}; choose another, or `gcloudctl controller remove {0}`",
                other.name,
                new.address()
            )));
        }
        if others().count() >= MAX_CONTROLLERS {
            return Err(Rejection::exhausted(format!("a cloud has at most {MAX_CONTROLLERS} controllers")));
        }
        match &old {
            Some(old) => new.name = old.name.clone(),
            None => self.fleet.controllers.check_name(&new)?,
        }
        if !token_id.is_empty() {
            self.spend_join_token(&token_id, Role::Controller, &new.public_key)?;
        }
        if let Some(old) = old {
            self.put_controller(Controller { name: old.id().to_string(), leaving: true, ..old });
        }
        Ok(self.number_and_add(new).to_string())
    }

    pub(crate) fn number_and_add(&mut self, mut controller: Controller) -> u64 {
        self.cloud.last_controller_number += 1;
        let number = self.cloud.last_controller_number;
        if controller.name.is_empty() {
            controller.name = self.fleet.controllers.free_name(CLOUD, &format!("controller-{number}"));
        }
        controller.greeting.get_or_insert_default().id = number;
        self.put_controller(Controller { number, ..controller });
        number
    }

    pub(crate) fn put_controller(&mut self, controller: Controller) {
        self.changes.extend([Topic::Controllers, Topic::Surroundings]);
        self.fleet.controllers.put(controller);
    }

    pub(crate) fn update_controller(&mut self, greeting: Greeting) -> Applied {
        let controller = self.fleet.controllers.require(controller_id(greeting.id).as_str())?.clone();
        self.put_controller(Controller { greeting: Some(greeting), ..controller });
        Ok(String::new())
    }

    pub(crate) fn dismiss_controller(&mut self, id: &str) -> Applied {
        let controller = self.fleet.controllers.require(id)?.clone();
        if self.fleet.controllers.all().all(|other| other.leaving || other.number == controller.number) {
            return Err(Rejection::wrong_state(format!("{} is the only controller", controller.name)));
        }
        self.put_controller(Controller { leaving: true, ..controller });
        Ok(id.to_owned())
    }

    /// Locks it out, once Raft no longer counts on it.
    pub(crate) fn forget_controller(&mut self, id: &str) -> Applied {
        let key = self.fleet.controllers.require(id)?.public_key.clone();
        self.fleet.controllers.remove(&id.into());
        if self.controller_with_key(&key).is_none() {
            self.cloud.removed_controller_keys.push(key);
        }
        self.changes.extend([Topic::Controllers, Topic::Surroundings]);
        Ok(id.to_owned())
    }
}
