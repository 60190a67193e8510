//! Reads the ledger, a page at a time and all as of one moment.

use std::ops::{ControlFlow, Range};

use gpucloud_api::unix_ms;
use gpucloud_state::store::{Entry, Meter};
use gpucloud_state::{CLOUD, DEFAULT_POOL, entry_in, entry_key};
use tonic::Status;

use super::Leader;

const PAGE_ROWS: usize = 512;

/// Where a reading stands: the last entry that it may show, and the time and the number of the next one.
#[derive(Clone, Copy)]
struct Position {
    last_number: u64,
    next: (i64, u64),
}

pub struct Reading<'a> {
    leader: &'a Leader,
    /// The id of a tenant or a pool, or the cloud.
    scope: &'a str,
    period: Range<i64>,
    position: Position,
    /// What the meters have not posted yet. A reading that goes on from a token has none.
    pub open: Vec<Entry>,
}

impl<'a> Reading<'a> {
    pub fn begin(leader: &'a Leader, scope: &'a str, period: Range<i64>, token: &str) -> Result<Self, Status> {
        let parse = || {
            let numbers = token.split('.').map(|number| number.parse().ok()).collect::<Option<Vec<u64>>>()?;
            let [last_number, time_ms, number] = numbers.try_into().ok()?;
            Some(Position { last_number, next: (time_ms.try_into().ok()?, number) })
        };
        if !token.is_empty() {
            let position = parse().filter(|position| period.contains(&position.next.0));
            let position = position.ok_or_else(|| Status::invalid_argument("that is not a page token of this list"))?;
            return Ok(Self { leader, scope, period, position, open: Vec::new() });
        }
        let (last_number, open) = leader.read(|state| {
            let is_in_scope = |meter: &&Meter| [CLOUD, &meter.charge().tenant_id, meter.pool_id()].contains(&scope);
            let clock = leader.clock(state);
            let open = state.market.meters.all().filter(is_in_scope).flat_map(|meter| meter.open_entries(clock));
            let open = open.filter(|open| period.contains(&open.entry().time.map_or(0, unix_ms)));
            (state.books().last_entry_number, open.collect())
        });
        Ok(Self { leader, scope, position: Position { last_number, next: (period.start, 0) }, period, open })
    }

    /// Shows `visit` the posted entries until it breaks off. Returns the token that goes on with that very entry.
    pub async fn posted(&self, mut visit: impl FnMut(Entry) -> ControlFlow<()>) -> Result<String, Status> {
        // The operator's pool has no rows of its own.
        let (scope, only_pool) =
            if self.scope == DEFAULT_POOL { (CLOUD, Some(DEFAULT_POOL)) } else { (self.scope, None) };
        let (Position { last_number, mut next }, end) = (self.position, entry_key(scope, self.period.end, 0));
        loop {
            let rows = self.leader.replica.history.forwards(&entry_key(scope, next.0, next.1), &end, PAGE_ROWS);
            let rows = rows.map_err(|cause| self.leader.unavailable(cause))?;
            for row in &rows {
                let row = entry_in(&row.key, &row.value)
                    .ok_or_else(|| Status::data_loss("an entry of the ledger cannot be read"))?;
                let (time_ms, number) = (row.entry().time.map_or(0, unix_ms), row.entry().number);
                let counts =
                    number <= last_number && time_ms < self.period.end && only_pool.is_none_or(|id| id == row.pool_id);
                if counts && visit(row).is_break() {
                    return Ok(format!("{last_number}.{time_ms}.{number}"));
                }
                next = (time_ms, number + 1);
            }
            if rows.len() < PAGE_ROWS {
                return Ok(String::new());
            }
            tokio::task::yield_now().await;
        }
    }

    /// The open ones too.
    pub async fn all(mut self, mut visit: impl FnMut(Entry)) -> Result<(), Status> {
        let each = |entry| {
            visit(entry);
            ControlFlow::Continue(())
        };
        self.posted(each).await?;
        self.open.drain(..).for_each(visit);
        Ok(())
    }
}
