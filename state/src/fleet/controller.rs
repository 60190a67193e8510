//! The controllers that the cloud should have.
//!
//! The state only lists the controllers, and the leader makes Raft's members match the list. A join or a removal that is
//! cut short is therefore finished by the next leader.

use gpucloud_api::link::Greeting;
use gpucloud_api::v1::join_token::Role as JoinRole;
use gpucloud_common::Rejection;
use gpucloud_common::ids::ControllerId;
use gpucloud_common::node::Protocols;

use crate::proto::JoinController;
use crate::{Applied, CLOUD, Fleet, Object, State, Topic};

const MAX_CONTROLLERS: usize = 9;

/// A gpucloudd that stores a copy of the state.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Controller {
    /// The controller's id in Raft. A number is never used twice.
    pub number: u64,
    pub name: String,
    pub public_key: Vec<u8>,
    /// What the controller last reported about itself.
    pub greeting: Greeting,
    /// Whether the controller is to be removed from Raft's members.
    pub leaving: bool,
}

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
        &self.greeting.address
    }
}

impl Fleet {
    /// A controller that has rejoined is listed twice for a while. This returns the newer record.
    pub fn controller_with_key(&self, key: &[u8]) -> Option<&Controller> {
        self.controllers.all().filter(|controller| controller.public_key == key).last()
    }

    /// Returns the newest version of the protocol that every controller speaks.
    pub fn common_protocol(&self) -> u32 {
        self.controllers.all().map(|controller| controller.greeting.newest_protocol).min().unwrap_or(0)
    }
}

impl State {
    /// A controller whose key is known has lost its Raft log. It replaces itself under a new number, because under its old
    /// number it could vote twice in one term.
    pub(crate) fn join_controller(&mut self, JoinController { token_id, controller }: JoinController) -> Applied {
        let mut new = Controller::from(controller.unwrap_or_default());
        let old = self.fleet.controller_with_key(&new.public_key).cloned();
        let others = || self.fleet.controllers.all().filter(|other| other.public_key != new.public_key);
        if self.cloud.removed_controller_keys.contains(&new.public_key) || (token_id.is_empty() && old.is_none()) {
            return Err(Rejection::forbidden("this controller is not in the cloud; give --join a new token"));
        }
        protocols_of(&new.greeting)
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
            return Err(Rejection::exhausted(format!(
                "a cloud has at most {MAX_CONTROLLERS} controllers; remove one first"
            )));
        }
        match &old {
            Some(old) => new.name = old.name.clone(),
            None => self.fleet.controllers.check_name(&new)?,
        }
        if !token_id.is_empty() {
            self.fleet.use_join_token(&token_id, JoinRole::Controller, &new.public_key, self.now_ms)?;
        }
        if let Some(old) = old {
            self.put_controller(Controller { name: old.id().into(), leaving: true, ..old });
        }
        Ok(self.add_controller(new).to_string())
    }

    /// Stores the controller under the next number, and returns that number.
    pub(crate) fn add_controller(&mut self, mut controller: Controller) -> u64 {
        self.cloud.last_controller_number += 1;
        let number = self.cloud.last_controller_number;
        if controller.name.is_empty() {
            controller.name = self.fleet.controllers.find_free_name(CLOUD, &format!("controller-{number}"));
        }
        controller.greeting.id = number;
        self.put_controller(Controller { number, ..controller });
        number
    }

    pub(crate) fn put_controller(&mut self, controller: Controller) {
        self.changes.extend([Topic::Controllers, Topic::CloudInfo]);
        self.fleet.controllers.put(controller);
    }

    pub(crate) fn update_controller(&mut self, greeting: Greeting) -> Applied {
        let controller = self.fleet.controllers.require(&controller_id(greeting.id))?.clone();
        self.put_controller(Controller { greeting, ..controller });
        Ok(String::new())
    }

    /// Begins the removal of a controller. `forget_controller` finishes it.
    pub(crate) fn remove_controller(&mut self, id: &str) -> Applied {
        let controller = self.fleet.controllers.require(id)?.clone();
        if self.fleet.controllers.all().all(|other| other.leaving || other.number == controller.number) {
            return Err(Rejection::wrong_state(format!(
                "{} is the only controller; join another first",
                controller.name
            )));
        }
        self.put_controller(Controller { leaving: true, ..controller });
        Ok(id.to_owned())
    }

    /// Deletes the record and locks the controller's key out, once Raft no longer counts on that controller.
    pub(crate) fn forget_controller(&mut self, id: &str) -> Applied {
        let key = self.fleet.controllers.require(id)?.public_key.clone();
        self.fleet.controllers.remove(&id.into());
        if self.fleet.controller_with_key(&key).is_none() {
            self.cloud.removed_controller_keys.push(key);
        }
        self.changes.extend([Topic::Controllers, Topic::CloudInfo]);
        Ok(id.to_owned())
    }
}
