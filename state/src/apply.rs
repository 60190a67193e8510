//! Applies one command: routes it to its part of the state, keeps its receipt, and writes its audit events.

use std::ops::ControlFlow;

use gpucloud_common::{Rejection, RejectionKind};

use crate::audit::changes;
use crate::store::command::Action;
use crate::store::{self, Command, Happening, HistoryRow, Outcome};
use crate::{Applied, CLOUD, State, Topic};

/// How one part of the state handles its commands. Each part has both functions in its `commands.rs`.
struct Part {
    apply: fn(&mut State, Action) -> ControlFlow<Applied, Action>,
    /// It runs before the command is applied, while what that deletes still has a name.
    describe: fn(&State, &Action, &str) -> Option<Happening>,
}

const PARTS: [Part; 8] = [
    Part { apply: State::apply_to_compute, describe: State::describe_in_compute },
    Part { apply: State::apply_to_access, describe: State::describe_in_access },
    Part { apply: State::apply_to_fleet, describe: State::describe_in_fleet },
    Part { apply: State::apply_to_storage, describe: State::describe_in_storage },
    Part { apply: State::apply_to_market, describe: State::describe_in_market },
    Part { apply: State::apply_to_kubernetes, describe: State::describe_in_kubernetes },
    Part { apply: State::apply_to_audit, describe: State::describe_in_audit },
    Part { apply: State::apply_to_cloud, describe: State::describe_in_cloud },
];

impl Outcome {
    /// The id of the object that the command acted on, or why the command was rejected.
    pub fn into_result(self) -> Result<String, Rejection> {
        match self.code {
            0 => Ok(self.object_id),
            code => Err(Rejection::new(RejectionKind::from_number(code), self.message)),
        }
    }
}

impl State {
    pub fn apply(&mut self, command: Command) -> Outcome {
        self.now_ms = command.time_ms;
        self.cloud.revision += 1;
        match self.apply_once(command) {
            Ok(object_id) => Outcome { object_id, ..Outcome::default() },
            Err(Rejection { kind, message }) => Outcome { code: kind as i32, message, ..Outcome::default() },
        }
    }

    /// The topics that commands have touched since the last call.
    pub fn take_changes(&mut self) -> Vec<Topic> {
        std::mem::take(&mut self.changes)
    }

    /// The audit events and ledger entries that commands have written since the last call.
    pub fn take_history(&mut self) -> Vec<HistoryRow> {
        std::mem::take(&mut self.audit.journal)
    }

    fn apply_once(&mut self, command: Command) -> Applied {
        if let Some(object_id) = command.request.as_ref().map(|it| self.access.receipts.find(it)).transpose()?.flatten()
        {
            return Ok(object_id);
        }
        self.wind_clock(&command);
        let Some(request) = command.request else { return self.dispatch_and_audit(command.action, None) };
        let refusal = if let Some(Action::Refuse(refusal)) = &command.action { Some(refusal.clone()) } else { None };
        let outcome = self.dispatch_and_audit(command.action, Some(&request));
        if outcome.is_ok() || refusal.is_some() {
            let object_id = outcome.clone().unwrap_or_default();
            let (tenant_id, clock_ms) =
                if self.runs_protocol(2) { (request.tenant_id, self.clock().now_ms) } else { Default::default() };
            let request = Some(store::RequestKey { token_id: String::new(), tenant_id, ..request });
            self.access.receipts.add(store::Receipt { request, object_id, refusal, time_ms: self.now_ms, clock_ms });
        }
        outcome
    }

    fn dispatch_and_audit(&mut self, action: Option<Action>, by: Option<&store::RequestKey>) -> Applied {
        let tenant_id = by.map_or(CLOUD, |request| &request.tenant_id);
        let happening =
            action.as_ref().and_then(|action| PARTS.iter().find_map(|part| (part.describe)(self, action, tenant_id)));
        let happening = happening.map(|happening| self.signed(happening, by));
        let subject = action.as_ref().filter(|_| self.runs_protocol(2)).and_then(changes::Subject::of);
        let before = subject.as_ref().and_then(|subject| self.settings_of(subject));
        let outcome = self.dispatch(action);
        let after = subject.as_ref().and_then(|subject| self.settings_of(subject));
        let happening = match before.zip(after).and_then(|(before, after)| changes::difference(&before, &after)) {
            Some(difference) => happening.map(|happening| happening.because(difference)),
            None => happening,
        };
        self.start_those_stirred();
        while let Some(id) = self.compute.stirred_jobs.pop_first() {
            self.tend_job(&id);
            self.start_those_stirred();
        }
        self.tend_meters();
        self.audit.happenings.splice(..0, happening.filter(|_| outcome.is_ok()));
        self.file_happenings();
        outcome
    }

    fn dispatch(&mut self, action: Option<Action>) -> Applied {
        let applied = action
            .and_then(|action| PARTS.iter().try_fold(action, |action, part| (part.apply)(self, action)).break_value());
        applied.unwrap_or_else(|| Err(Rejection::unsupported("this controller does not know the command")))
    }
}
