//! Reads the ledger from Raft's history on disk, a page at a time, and as it was at one moment.
//!
//! A charge is *posted* once it is in the ledger. What a running meter has counted since its last posting is *open*.

use std::ops::{ControlFlow, Range};

use gpucloud_api::unix_ms;
use gpucloud_state::proto::LedgerRow;
use gpucloud_state::{CLOUD, DEFAULT_POOL, Meter, decode_ledger_row, ledger_key};
use tonic::Status;

use crate::leader::Leader;
use crate::services::request::bad_page_token;

const ROWS_PER_READ: usize = 512;

/// Where a reader stands. A page token is these three numbers, joined by dots.
#[derive(Clone, Copy)]
struct Position {
    /// The ledger's last entry when the first page was read. Later entries are left out, so that all pages agree.
    last_number: u64,
    next_time_ms: i64,
    next_number: u64,
}

impl Position {
    fn from_token(token: &str) -> Option<Self> {
        let numbers: Vec<u64> = token.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?;
        let [last_number, next_time_ms, next_number] = numbers.try_into().ok()?;
        Some(Self { last_number, next_time_ms: next_time_ms.try_into().ok()?, next_number })
    }

    fn to_token(self) -> String {
        format!("{}.{}.{}", self.last_number, self.next_time_ms, self.next_number)
    }
}

pub struct LedgerReader<'a> {
    leader: &'a Leader,
    /// The id of a tenant or a pool, or [`CLOUD`].
    scope: &'a str,
    period: Range<i64>,
    start: Position,
    /// The open charges. They belong to the first page, so a reader that starts from a page token has none.
    pub open_rows: Vec<LedgerRow>,
}

impl<'a> LedgerReader<'a> {
    /// Starts at the beginning of the period.
    pub fn new(leader: &'a Leader, scope: &'a str, period: Range<i64>) -> Self {
        let is_in_scope = |meter: &&Meter| scope == CLOUD || meter.charge.tenant_id == scope || meter.pool_id == scope;
        let (last_number, open_rows) = leader.read(|state| {
            let clock = leader.clock(state);
            let open_rows = state.market.meters.all().filter(is_in_scope).flat_map(|meter| meter.open_rows(clock));
            let in_period = open_rows.filter(|row| period.contains(&time_ms_of(row))).collect();
            (state.ledger_totals().last_entry_number, in_period)
        });
        let start = Position { last_number, next_time_ms: period.start, next_number: 0 };
        Self { leader, scope, period, start, open_rows }
    }

    /// Starts at a page token. An empty token stands for the first page.
    pub fn at_page(leader: &'a Leader, scope: &'a str, period: Range<i64>, token: &str) -> Result<Self, Status> {
        if token.is_empty() {
            return Ok(Self::new(leader, scope, period));
        }
        match Position::from_token(token) {
            Some(start) if period.contains(&start.next_time_ms) => {
                Ok(Self { leader, scope, period, start, open_rows: Vec::new() })
            }
            _ => Err(bad_page_token()),
        }
    }

    /// Gives `visit` each posted row until it breaks off. Returns the token of a page that begins with the row at which
    /// it broke off, or an empty token if it has seen all rows.
    pub async fn visit_posted(&self, mut visit: impl FnMut(LedgerRow) -> ControlFlow<()>) -> Result<String, Status> {
        // The operator's pool has no rows under its own key, so its rows are picked from those of the whole cloud.
        let is_operators_pool = self.scope == DEFAULT_POOL;
        let key_scope = if is_operators_pool { CLOUD } else { self.scope };
        let end_key = ledger_key(key_scope, self.period.end, 0);
        let mut position = self.start;
        loop {
            let start_key = ledger_key(key_scope, position.next_time_ms, position.next_number);
            let stored_rows = self.leader.replica.history.forwards(&start_key, &end_key, ROWS_PER_READ);
            let stored_rows = stored_rows.map_err(|cause| self.leader.unavailable(cause))?;
            for stored in &stored_rows {
                let row = decode_ledger_row(&stored.key, &stored.value).ok_or_else(|| {
                    Status::data_loss("an entry of the ledger cannot be read; please report this to the operator")
                })?;
                position.next_time_ms = time_ms_of(&row);
                position.next_number = row.entry().number;
                let is_wanted = position.next_number <= position.last_number
                    && position.next_time_ms < self.period.end
                    && (!is_operators_pool || row.pool_id == DEFAULT_POOL);
                if is_wanted && visit(row).is_break() {
                    return Ok(position.to_token());
                }
                position.next_number += 1;
            }
            if stored_rows.len() < ROWS_PER_READ {
                return Ok(String::new());
            }
            tokio::task::yield_now().await;
        }
    }

    /// Gives `visit` all posted rows, and then the open rows.
    pub async fn visit_all(self, mut visit: impl FnMut(LedgerRow)) -> Result<(), Status> {
        self.visit_posted(|row| {
            visit(row);
            ControlFlow::Continue(())
        })
        .await?;
        self.open_rows.into_iter().for_each(visit);
        Ok(())
    }
}

fn time_ms_of(row: &LedgerRow) -> i64 {
    row.entry().time.map_or(0, unix_ms)
}
