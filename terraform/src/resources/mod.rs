//! The resources. Each declares its attributes, and makes the calls. All objects here are meanings, not spellings.

mod access;
mod cluster;
mod limits;
mod machine;
mod node_pool;
mod offer;
mod pool;
mod quota;
mod storage;
mod tenant;
mod tokens;
mod vm;
mod vm_power;

use tonic::Status;

use crate::job::{Job, Result};
use crate::kind::{Kind, TEXT};
use crate::meaning::Fault;
use crate::object;
use crate::schema::{Attribute, Schema, TIMEOUTS, chosen, optional, output};
use crate::value::Object;

pub struct Declared {
    pub schema: Schema,
    pub calls: Box<dyn Calls>,
}

impl Declared {
    /// A plan refuses each change that would replace such a resource, because its data would be lost.
    fn holding_data(mut self) -> Self {
        self.schema.attributes.iter_mut().for_each(|attribute| attribute.guards_data = true);
        self
    }
}

pub struct Update<'a> {
    pub new: &'a Object,
    pub changed: Vec<&'a Attribute>,
}

impl Update<'_> {
    pub fn has(&self, names: &[&str]) -> bool {
        self.changed.iter().any(|attribute| names.contains(&attribute.name))
    }
}

#[tonic::async_trait(?Send)]
pub trait Calls {
    /// What the attributes' own declarations do not catch. This and `review` may see unknown values.
    fn check(&self, _wanted: &Object) -> Result<(), Fault> {
        Ok(())
    }

    /// Likewise, with the cloud at hand and for a plan.
    async fn review(&self, _job: &Job<'_>, _wanted: &Object, _changed: &[&str]) -> Result<(), Fault> {
        Ok(())
    }

    /// Exactly one mutation, since its request id is fixed. Returns the id, and any secret.
    async fn create(&self, job: &Job<'_>, wanted: &Object) -> Result<Object>;

    /// The rest of a creation, by then with an id.
    async fn complete(&self, _job: &Job<'_>, _wanted: &Object) -> Result {
        Ok(())
    }

    /// By the id alone. `NotFound` if it is gone, or on its way out. What it leaves out stays as the state has it.
    async fn read(&self, job: &Job<'_>, meant: &Object) -> Result<Object>;

    async fn update(&self, _job: &Job<'_>, _update: &Update<'_>) -> Result {
        Ok(())
    }

    async fn delete(&self, job: &Job<'_>, meant: &Object) -> Result;

    /// Enough of a state to read what an import names.
    fn locate(&self, id: &str) -> Object {
        let (tenant, id) = id.split_once('/').unwrap_or(("", id));
        object! { "tenant": tenant, "id": id }
    }

    fn import_form(&self) -> &'static str {
        "[TENANT/]NAME"
    }
}

fn gone() -> Status {
    Status::not_found("it is gone")
}

/// As an enum of the API has it.
fn shouted(object: &Object, name: &str) -> String {
    object[name].text().to_uppercase()
}

fn declare(
    (name, example): (&'static str, &'static str),
    about: &'static str,
    mut attributes: Vec<Attribute>,
    calls: impl Calls + 'static,
) -> Declared {
    let limit = |step| optional(step, Kind::Seconds(1..=u32::MAX), "Such as `10m`. The default is `30m`.");
    let limits = Kind::Record(["create", "update", "delete"].map(limit).into());
    if name != "tenant" {
        attributes.push(chosen("tenant", Kind::Reference, "The provider's by default.").fixed());
    }
    attributes.extend([optional(TIMEOUTS, limits, "How long each step may wait."), output("id", TEXT, "Its id.")]);
    Declared { schema: Schema { name, about, example, attributes }, calls: Box::new(calls) }
}

pub fn all() -> Vec<Declared> {
    vec![
        vm::declared(),
        access::ssh_key(),
        storage::volume(),
        storage::attachment(),
        storage::share(),
        cluster::declared(),
        node_pool::declared(),
        tenant::declared(),
        quota::declared(),
        access::user(),
        tokens::token(),
        tokens::join_token(),
        pool::declared(),
        offer::declared(),
    ]
}
