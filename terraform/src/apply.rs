//! Reads, creates, updates and deletes a resource of any type, and works out the state that Terraform should record.
//! The API calls for each type are in `resources/`.

use std::cell::RefCell;

use tokio::sync::watch;
use tonic::{Code, Status};

use crate::journal::{Entry, HistoryBuffer};
use crate::object;
use crate::operation::{DEFAULT_TIMEOUT_S, Operation, Result, ignore_not_found};
use crate::resources::{ResourceType, Update};
use crate::schema::{Change, TIMEOUTS};
use crate::session::Session;
use crate::value::{Object, Value};

/// Runs one of Terraform's requests for one resource type.
pub struct ResourceRunner<'a> {
    pub session: &'a Session,
    pub resource: &'a ResourceType,
    /// Becomes true when the user interrupts Terraform.
    pub stop: &'a watch::Sender<bool>,
    pub warnings: &'a RefCell<Vec<String>>,
}

/// The state to record, and the outcome. A failed step can leave a state too.
pub type StepOutcome = (Option<Object>, Result);

fn timeout_s(object: &Object, step: &str) -> u32 {
    let given = object[TIMEOUTS].entries().find(|(name, _)| *name == step);
    given.and_then(|(_, seconds)| seconds.int()).unwrap_or(DEFAULT_TIMEOUT_S)
}

/// Replaces the plan's unknown values with null.
fn without_unknowns(planned: &Object) -> Object {
    planned
        .iter()
        .map(|(name, value)| (name.clone(), if value.is_known() { value.clone() } else { Value::Null }))
        .collect()
}

/// Fills the plan's unknown values in from `found`. Terraform rejects any change to a value that the plan knew.
fn fill_unknowns(planned: &Object, found: &Object) -> Object {
    planned
        .iter()
        .map(|(name, value)| (name.clone(), if value.is_known() { value } else { &found[name] }.clone()))
        .collect()
}

impl ResourceRunner<'_> {
    /// Starts an operation in the resource's tenant, and returns it with the normalized form of `state`.
    async fn begin(&self, state: &Object) -> Result<(Operation<'_>, Object)> {
        let Some(client) = self.session.client_for(state).await? else {
            return Err(Status::not_found(format!("there is no tenant {}", state["tenant"].text())));
        };
        let operation = Operation::new(self.session, client, self.warnings);
        Ok((operation, self.session.normalize(&self.resource.schema, state).await?))
    }

    /// Returns the refreshed state, or `None` if the resource no longer exists.
    pub async fn read(&self, state: &Object) -> Result<Option<Object>> {
        let read = async {
            let (operation, current) = self.begin(state).await?;
            let actual = self.resource.api.read(&operation, &current).await?;
            Ok(self.resource.schema.refresh_state(
                state,
                &current,
                &object! { "tenant": operation.tenant }.with(actual),
            ))
        };
        let found = ignore_not_found(read.await)?;
        if found.is_none() && !state["tenant"].is_null() {
            self.session.check_tenant_access(state["tenant"].text()).await?;
        }
        Ok(found)
    }

    pub async fn create(&self, planned: &Object) -> StepOutcome {
        let state = without_unknowns(planned);
        let (operation, wanted) = match self.begin(&state).await {
            Ok(found) => found,
            Err(failure) => return (None, Err(failure)),
        };
        let (created, entry) = match self.create_once(&operation, &wanted).await {
            Ok(created) => created,
            Err(failure) => return (None, Err(failure)),
        };
        let wanted = wanted.with(created.clone());
        let completed = operation.with_timeout(
            timeout_s(&wanted, "create"),
            self.stop,
            self.resource.api.finish_create(&operation, &wanted),
        );
        let outcome = match completed.await {
            // An error would taint the resource, and the next apply would destroy it.
            Err(failure) if matches!(failure.code(), Code::Cancelled | Code::Unavailable) => {
                operation.warn([format!(
                    "{} exists, but may not be ready: {}",
                    created["id"].text(),
                    failure.message()
                )]);
                Ok(())
            }
            outcome => outcome,
        };
        let state = fill_unknowns(planned, &object! { "tenant": operation.tenant }.with(created));
        let found = self.read(&state).await.ok().flatten().unwrap_or(state);
        self.session.journal.keep_until_closed(entry);
        (Some(fill_unknowns(planned, &found)), outcome)
    }

    /// Creates the resource, unless an apply that was killed made the same request and its resource still exists.
    async fn create_once(&self, operation: &Operation<'_>, wanted: &Object) -> Result<(Object, Entry)> {
        let ResourceType { schema, api } = self.resource;
        let journal = &self.session.journal;
        let request = wanted.clone().with(object! { "tenant": operation.tenant.as_str(), "timeouts": Value::Null });
        let key = HistoryBuffer::key(schema.name, &Value::Map(request).to_msgpack());
        // Only the reply to the create request holds a secret, so such a request is repeated even if its id is known.
        let has_secret = schema.attributes.iter().any(|attribute| attribute.is_output() && attribute.is_sensitive);
        loop {
            let earlier = journal.abandoned(&key).next();
            let is_resumed = earlier.is_some();
            let mut entry = match earlier {
                Some(entry) => entry,
                None => journal.begin(&key)?,
            };
            let mut outcome = match entry.outcome() {
                Some([.., id]) if !has_secret => Ok(object! { "id": id }),
                _ => {
                    let client = operation.client.clone().with_request_id(entry.request_id, is_resumed);
                    api.create(&Operation::new(self.session, (client, operation.tenant.clone()), self.warnings), wanted)
                        .await
                }
            };
            // The resource of an earlier apply may have been deleted since.
            if is_resumed
                && let Ok(created) = &outcome
                && let Err(failure) = api.read(operation, &wanted.clone().with(created.clone())).await
            {
                outcome = Err(failure);
            }
            match outcome {
                Ok(created) => {
                    entry.record_outcome([schema.name, &operation.tenant, created["id"].text()]);
                    return Ok((created, entry));
                }
                Err(failure) if failure.code() == Code::Unavailable => {
                    let advice = "The resource may have been created. Apply again from this directory, \
                                  which finds it and does not create a second one";
                    return Err(Status::unavailable(format!("{}. {advice}", failure.message())));
                }
                Err(failure) => {
                    entry.remove()?;
                    if !is_resumed {
                        return Err(failure);
                    }
                }
            }
        }
    }

    pub async fn update(&self, prior: &Object, planned: &Object) -> StepOutcome {
        let state = without_unknowns(planned);
        let update = async {
            let (operation, new) = self.begin(&state).await?;
            let old = self.session.normalize(&self.resource.schema, prior).await?;
            let mut changed = self.resource.schema.changed_attributes(&old, &new);
            // An attribute that requires replacement can differ here only because an import could not read it.
            changed.retain(|attribute| attribute.name != TIMEOUTS && attribute.change != Change::Replace);
            if changed.is_empty() {
                return Ok(());
            }
            let update = Update { new: &new, changed };
            operation
                .with_timeout(timeout_s(&new, "update"), self.stop, self.resource.api.update(&operation, &update))
                .await
        };
        match update.await {
            Ok(()) => {
                let found = self.read(&state).await.ok().flatten().unwrap_or(state);
                (Some(fill_unknowns(planned, &found)), Ok(()))
            }
            // A failed update may have changed some attributes, so the state is read again.
            Err(failure) => {
                let found = self.read(prior).await.ok().flatten().unwrap_or_else(|| prior.clone());
                (Some(found), Err(failure))
            }
        }
    }

    pub async fn delete(&self, prior: &Object) -> StepOutcome {
        let delete = async {
            let (operation, current) = self.begin(prior).await?;
            operation
                .with_timeout(timeout_s(&current, "delete"), self.stop, self.resource.api.delete(&operation, &current))
                .await
        };
        match ignore_not_found(delete.await) {
            Ok(_) => (None, Ok(())),
            Err(failure) => (Some(prior.clone()), Err(failure)),
        }
    }
}
