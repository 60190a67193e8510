//! A stream lasts only as long as its caller's access does.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use gpucloud_state::Topic;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tonic::Status;
use tonic::body::Body;

use crate::leader::Core;
use crate::leader::caller::Caller;
use crate::leader::throttle::Permit;

/// The clock may jump, so an expiry that is far off is looked at again.
const LONGEST_WAIT_MS: i64 = 60_000;

pub struct Lease {
    pub core: Arc<Core>,
    pub caller: Caller,
    pub permit: Permit,
}

impl Lease {
    async fn end(self) -> Status {
        let Self { core, caller, permit: _held } = self;
        let mut changes = core.replica.subscribe(Topic::Access(caller.user.clone()));
        loop {
            let now_ms = core.ambient.now_ms();
            let left_ms = match core.read(|state| caller.check_again(state, now_ms)) {
                Ok(0) => LONGEST_WAIT_MS,
                Ok(expire_time_ms) => LONGEST_WAIT_MS.min(expire_time_ms - now_ms),
                Err(refusal) => return refusal,
            };
            tokio::time::timeout(Duration::from_millis(left_ms as u64), changes.changed()).await.ok();
        }
    }

    pub fn bound(self, replies: Body) -> Body {
        let frames = stream::unfold(Some((replies, Box::pin(self.end()))), |open| async {
            let (mut replies, mut end) = open?;
            tokio::select! {
                biased;
                refusal = &mut end => Some((trailers(&refusal), None)),
                frame = replies.frame() => Some((frame?, Some((replies, end)))),
            }
        });
        Body::new(StreamBody::new(frames.boxed()))
    }
}

pub fn trailers<T>(status: &Status) -> Result<Frame<T>, Status> {
    let mut trailers = http::HeaderMap::new();
    status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
}
