//! What every resource's handlers share: the caller, acting once, paging and watching.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use gpucloud_api::v1::Page;
use gpucloud_common::hash::sha256;
use gpucloud_common::text::printable;
use gpucloud_state::store::command::Action;
use gpucloud_state::store::{Happening, Refusal, RequestKey};
use gpucloud_state::{State, Topic};
use prost::Message;
use tonic::{Code, Request, Response, Status};

use super::Api;
use crate::leader::Leader;
use crate::leader::caller::Caller;

const DEFAULT_PAGE_SIZE: usize = 500;
const MAX_PAGE_SIZE: usize = 1000;
const MAX_TEXT_CHARS: usize = 200;

pub type Reply<T> = Result<Response<T>, Status>;

/// A user's request, opened.
pub struct Call<T> {
    pub(super) leader: Arc<Leader>,
    pub caller: Caller,
    pub message: T,
}

pub fn leader_of<T>(request: &Request<T>) -> Result<Arc<Leader>, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::internal("the call did not pass the gate"))
}

impl Api {
    pub(super) fn call<T>(&self, request: Request<T>) -> Result<Call<T>, Status> {
        let leader = leader_of(&request)?;
        let (_, mut extensions, message) = request.into_parts();
        let caller = extensions.remove().ok_or_else(|| Status::unauthenticated("this call needs a user's token"))?;
        Ok(Call { leader, caller, message })
    }
}

impl<T> Call<T> {
    pub fn tenant(&self) -> &str {
        self.caller.tenant.as_str()
    }

    pub fn user(&self) -> &str {
        self.caller.user.as_str()
    }

    fn key(&self, id: String, message: &[u8]) -> RequestKey {
        let content = [self.caller.method.path.as_bytes(), self.tenant().as_bytes(), message].concat();
        RequestKey {
            user_id: self.user().to_owned(),
            id,
            fingerprint: sha256(&content)[..8].to_vec(),
            token_id: self.caller.token.to_string(),
            tenant_id: self.tenant().to_owned(),
        }
    }

    /// Puts a call that changes nothing into the audit trail, before it is served. Each attempt counts.
    pub async fn witness(&self, happening: Happening) -> Result<(), Status> {
        let request = self.key(hex::encode(self.leader.ambient.entropy()), &[]);
        self.leader.commit(Some(request), Action::Witness(happening)).await.map(drop)
    }

    pub fn reply<R>(&self, read: impl FnOnce(&State) -> Result<R, Status>) -> Reply<R> {
        self.leader.read(read).map(Response::new)
    }

    /// Streams what `read` returns, now and whenever that changes, until it returns `None`. It goes on after another
    /// controller has taken the lead, and fails once this one is out of touch.
    pub fn watch<R>(
        &self,
        topic: Topic,
        read: impl Fn(&State) -> Option<R> + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<R, Status>>
    where
        R: Clone + PartialEq + Send + 'static,
    {
        let start = (self.leader.core.clone(), self.leader.replica.subscribe(topic), read, None);
        Box::pin(stream::try_unfold(start, |(core, mut changes, read, sent)| async move {
            loop {
                let Some(current) = core.read(&read) else { return Ok(None) };
                if sent.as_ref() != Some(&current) {
                    return Ok(Some((current.clone(), (core, changes, read, Some(current)))));
                }
                tokio::select! {
                    () = changes.changed() => {}
                    failure = core.out_of_touch() => return Err(failure),
                }
            }
        }))
    }
}

impl<T: Message> Call<T> {
    /// Commits the action that `plan` returns, unless this request was carried out before. Returns its object's id.
    pub async fn commit(&self, plan: impl FnOnce(&State) -> Result<Action, Status>) -> Result<String, Status> {
        self.once(|request| async move { self.leader.commit(request, self.leader.read(plan)?).await }).await
    }

    /// Like [`commit`](Self::commit), for work that commits by itself.
    pub async fn once<F>(&self, work: impl FnOnce(Option<RequestKey>) -> F) -> Result<String, Status>
    where
        F: Future<Output = Result<String, Status>>,
    {
        let Some(id) = self.caller.request_id.clone() else { return work(None).await };
        let request = self.key(id, &self.message.encode_to_vec());
        let earlier = || self.leader.read(|state| state.access.receipts.find(&request));
        if let Some(object_id) = earlier()? {
            return Ok(object_id);
        }
        let committed = work(Some(request.clone())).await.inspect(|_| self.caller.proof.give());
        match committed {
            // Otherwise the earlier attempt could arrive late, and do what the caller was told was refused.
            Err(refusal) if self.caller.is_retry && refusal.code() != Code::Unavailable => {
                let refusal = Refusal { code: refusal.code().into(), message: refusal.message().to_owned() };
                self.leader.commit(Some(request), Action::Refuse(refusal)).await
            }
            // It can fail because a concurrent attempt at the same request has just succeeded.
            committed => committed.or_else(|error| earlier()?.ok_or(error)),
        }
    }
}

/// One page, and the next one's token. `from` lists the items in the order of their keys, starting at a given key.
pub fn paginate<T, I: Iterator<Item = T>>(
    page: &Option<Page>,
    from: impl FnOnce(&str) -> I,
    key: impl Fn(&T) -> String,
) -> (Vec<T>, String) {
    let mut items = from(page.as_ref().map_or("", |page| &page.token));
    (items.by_ref().take(page_size(page)).collect(), items.next().map(|next| key(&next)).unwrap_or_default())
}

pub fn page_size(page: &Option<Page>) -> usize {
    page.as_ref().filter(|page| page.size > 0).map_or(DEFAULT_PAGE_SIZE, |page| MAX_PAGE_SIZE.min(page.size as usize))
}

/// The name that the user gave, checked, or else `prefix` with some of the new object's id.
pub fn name_or_made_up(noun: &str, given: &str, prefix: &str, entropy: [u8; 8]) -> Result<String, Status> {
    if given.is_empty() {
        // With four bytes, one tenant in four that has 50,000 VMs would meet a name twice.
        return Ok(format!("{prefix}-{}", hex::encode(&entropy[..6])));
    }
    gpucloud_common::ids::check_name(noun, given)?;
    Ok(given.to_owned())
}

/// For a list that is worked out whole for each page.
pub fn paginate_by_position<T>(page: &Option<Page>, items: impl IntoIterator<Item = T>) -> (Vec<T>, String) {
    let from = |first: &str| items.into_iter().enumerate().skip(first.parse().unwrap_or(0));
    let (items, token) = paginate(page, from, |(position, _)| position.to_string());
    (items.into_iter().map(|(_, item)| item).collect(), token)
}

/// Free text that others will see.
pub fn short_text(flag: &str, given: &str) -> Result<String, Status> {
    match printable(given).trim() {
        long if long.chars().count() > MAX_TEXT_CHARS => {
            Err(Status::invalid_argument(format!("{flag} can have {MAX_TEXT_CHARS} characters at most")))
        }
        text => Ok(text.to_owned()),
    }
}
