//! Reads, creates, updates and deletes any resource, and says what state that leaves.

use std::cell::RefCell;

use tokio::sync::watch;
use tonic::{Code, Status};

use crate::job::{DEFAULT_TIMEOUT_S, Job, Result, if_found};
use crate::journal::{Entry, Journal};
use crate::object;
use crate::resources::{Declared, Update};
use crate::schema::{Change, TIMEOUTS};
use crate::session::Session;
use crate::value::{Object, Value};

pub struct Run<'a> {
    pub session: &'a Session,
    pub resource: &'a Declared,
    pub stop: &'a watch::Sender<bool>,
    pub warnings: &'a RefCell<Vec<String>>,
}

/// A failure can leave a state too.
pub type Applied = (Option<Object>, Result);

fn limit_s(meaning: &Object, step: &str) -> u32 {
    let given = meaning[TIMEOUTS].entries().find(|(name, _)| *name == step);
    given.and_then(|(_, seconds)| seconds.int()).unwrap_or(DEFAULT_TIMEOUT_S)
}

fn known_part(planned: &Object) -> Object {
    planned.iter().map(|(name, it)| (name.clone(), if it.is_known() { it.clone() } else { Value::Null })).collect()
}

/// Terraform takes no other value for one that the plan knew.
fn filled(planned: &Object, found: &Object) -> Object {
    planned.iter().map(|(name, it)| (name.clone(), if it.is_known() { it } else { &found[name] }.clone())).collect()
}

impl Run<'_> {
    /// With the meaning of `state`.
    async fn job(&self, state: &Object) -> Result<(Job<'_>, Object)> {
        let missing = || Status::not_found(format!("there is no tenant {}", state["tenant"].text()));
        let job = Job::new(self.session, self.session.client_for(state).await?.ok_or_else(missing)?, self.warnings);
        Ok((job, self.session.meaning(&self.resource.schema, state).await?))
    }

    /// `None` if it is gone.
    pub async fn read(&self, state: &Object) -> Result<Option<Object>> {
        let read = async {
            let (job, meant) = self.job(state).await?;
            let actual = self.resource.calls.read(&job, &meant).await?;
            Ok(self.resource.schema.refreshed(state, &meant, &object! { "tenant": job.tenant }.with(actual)))
        };
        let found = if_found(read.await)?;
        if found.is_none() && !state["tenant"].is_null() {
            self.session.check_reaches(state["tenant"].text()).await?;
        }
        Ok(found)
    }

    pub async fn create(&self, planned: &Object) -> Applied {
        let state = known_part(planned);
        let (job, wanted) = match self.job(&state).await {
            Ok(found) => found,
            Err(failure) => return (None, Err(failure)),
        };
        let (made, entry) = match self.create_once(&job, &wanted).await {
            Ok(made) => made,
            Err(failure) => return (None, Err(failure)),
        };
        let wanted = wanted.with(made.clone());
        let completed = job.bound(limit_s(&wanted, "create"), self.stop, self.resource.calls.complete(&job, &wanted));
        let outcome = match completed.await {
            // An error would taint it, and the next apply would destroy it.
            Err(failure) if matches!(failure.code(), Code::Cancelled | Code::Unavailable) => {
                job.warn([format!("{} exists, but may not be ready: {}", made["id"].text(), failure.message())]);
                Ok(())
            }
            outcome => outcome,
        };
        let state = filled(planned, &object! { "tenant": job.tenant }.with(made));
        let found = self.read(&state).await.ok().flatten().unwrap_or(state);
        self.session.journal.keep_until_closed(entry);
        (Some(filled(planned, &found)), outcome)
    }

    /// Takes up what an apply that was killed has asked for, if that is the same and still exists.
    async fn create_once(&self, job: &Job<'_>, wanted: &Object) -> Result<(Object, Entry)> {
        let (Declared { schema, calls }, journal) = (self.resource, &self.session.journal);
        let request = wanted.clone().with(object! { "tenant": job.tenant.as_str(), "timeouts": Value::Null });
        let key = Journal::key(schema.name, &Value::Map(request).to_msgpack());
        // Only the reply to the request itself has a secret.
        let has_secret = schema.attributes.iter().any(|it| it.is_output() && it.is_sensitive);
        loop {
            let earlier = journal.abandoned(&key).next();
            let is_resumed = earlier.is_some();
            let mut entry = earlier.map_or_else(|| journal.begin(&key), Ok)?;
            let made = match entry.outcome().filter(|_| !has_secret) {
                Some([.., id]) => Ok(object! { "id": id }),
                None => {
                    let client = job.client.clone().with_request_id(entry.request_id, is_resumed);
                    calls.create(&Job::new(self.session, (client, job.tenant.clone()), self.warnings), wanted).await
                }
            };
            let made = match made {
                Ok(made) if is_resumed => calls.read(job, &wanted.clone().with(made.clone())).await.map(|_| made),
                other => other,
            };
            match made {
                Ok(made) => {
                    entry.note([schema.name, &job.tenant, made["id"].text()]);
                    return Ok((made, entry));
                }
                Err(failure) if failure.code() == Code::Unavailable => {
                    let advice = "It may have been created; the next apply here finds out, and makes no second one";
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

    pub async fn update(&self, prior: &Object, planned: &Object) -> Applied {
        let state = known_part(planned);
        let update = async {
            let (job, new) = self.job(&state).await?;
            let old = self.session.meaning(&self.resource.schema, prior).await?;
            let mut changed = self.resource.schema.differences(&old, &new);
            // One that would replace it differs here only where an import could not read it.
            changed.retain(|it| it.name != TIMEOUTS && it.change != Change::Replace);
            if changed.is_empty() {
                return Ok(());
            }
            job.bound(
                limit_s(&new, "update"),
                self.stop,
                self.resource.calls.update(&job, &Update { new: &new, changed }),
            )
            .await
        };
        match update.await {
            Ok(()) => (Some(filled(planned, &self.read(&state).await.ok().flatten().unwrap_or(state))), Ok(())),
            failed => (Some(self.read(prior).await.ok().flatten().unwrap_or_else(|| prior.clone())), failed),
        }
    }

    pub async fn delete(&self, prior: &Object) -> Applied {
        let delete = async {
            let (job, meant) = self.job(prior).await?;
            job.bound(limit_s(&meant, "delete"), self.stop, self.resource.calls.delete(&job, &meant)).await
        };
        let outcome = if_found(delete.await).map(drop);
        (outcome.is_err().then(|| prior.clone()), outcome)
    }
}
