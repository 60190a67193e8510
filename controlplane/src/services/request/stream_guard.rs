//! Ends a user's stream of replies when the user's token ends, or when the user's role becomes weaker.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use gpucloud_state::Topic;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;

use crate::leader::Core;
use crate::leader::caller::Caller;
use crate::leader::throttle::StreamPermit;

/// The wall clock may jump, so even a token whose expiry is far off is checked this often.
const MAX_CHECK_INTERVAL_MS: i64 = 60_000;

pub struct StreamGuard {
    pub core: Arc<Core>,
    pub caller: Caller,
    /// Counts the stream against its tenant's limit. An operator's stream has no permit.
    pub permit: Option<StreamPermit>,
}

impl StreamGuard {
    /// Passes the replies on until the caller loses access, and then ends the stream with the reason.
    pub fn wrap(self, replies: Body) -> Body {
        let access_loss = Box::pin(self.wait_for_access_loss());
        let frames = stream::unfold(Some((replies, access_loss)), |open_stream| async {
            let (mut replies, mut access_loss) = open_stream?;
            tokio::select! {
                biased;
                refusal = &mut access_loss => Some((status_trailers(&refusal), None)),
                frame = replies.frame() => Some((frame?, Some((replies, access_loss)))),
            }
        });
        Body::new(StreamBody::new(frames.boxed()))
    }

    async fn wait_for_access_loss(self) -> Status {
        let Self { core, caller, permit: _permit } = self;
        let mut changes = core.replica.subscribe(Topic::Access(caller.user.clone()));
        loop {
            let now_ms = core.now_ms();
            let wait_ms = match core.read(|state| caller.check_still_allowed(state, now_ms)) {
                Ok(Some(expire_time_ms)) => MAX_CHECK_INTERVAL_MS.min(expire_time_ms - now_ms),
                Ok(None) => MAX_CHECK_INTERVAL_MS,
                Err(refusal) => return refusal,
            };
            timeout(Duration::from_millis(wait_ms as u64), changes.changed()).await.ok();
        }
    }
}

/// Makes the frame that ends a gRPC stream with `status`.
pub fn status_trailers<T>(status: &Status) -> Result<Frame<T>, Status> {
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers)?;
    Ok(Frame::trailers(trailers))
}
