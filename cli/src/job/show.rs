//! The tables for jobs.

use gpucloud_api::v1::{Job, JobArray, JobDependency};

use crate::output::{self, Fields, Show};

const MAX_COMMAND_CHARS: usize = 50;

fn format_command(job: &Job) -> String {
    let quote = |word: &String| {
        if word.is_empty() || word.contains(char::is_whitespace) { format!("{word:?}") } else { word.clone() }
    };
    job.command.iter().map(quote).collect::<Vec<_>>().join(" ")
}

/// Counts an array's tasks by their states, as in "12 succeeded, 2 running, 6 waiting".
pub fn describe_tasks(array: &JobArray) -> String {
    let counts = [
        (array.succeeded, "succeeded"),
        (array.failed, "failed"),
        (array.cancelled, "cancelled"),
        (array.running, "running"),
        (array.waiting, "waiting"),
    ];
    let present = counts.into_iter().filter(|(count, _)| *count > 0);
    present.map(|(count, state)| format!("{count} {state}")).collect::<Vec<_>>().join(", ")
}

fn describe_dependency(earlier: &JobDependency) -> String {
    format!("{}:{}", earlier.job, earlier.condition().as_str_name().to_lowercase())
}

impl Show for Job {
    fn row(&self) -> Fields {
        let command = format_command(self);
        let shortened = command.char_indices().nth(MAX_COMMAND_CHARS).map(|(end, _)| format!("{}...", &command[..end]));
        vec![
            ("Name", self.name.clone()),
            ("State", self.state().as_str_name().to_owned()),
            ("Exit", self.exit_code.map(|code| code.to_string()).unwrap_or_default()),
            ("GPUs", self.gpu_request.clone().unwrap_or_default().to_string()),
            ("Nodes", self.count.max(self.nodes.len() as u32).to_string()),
            ("Tasks", self.array.as_ref().map(describe_tasks).unwrap_or_default()),
            ("Spot", output::yes_or_no(self.spot)),
            ("Run", self.run.to_string()),
            ("Owner", self.owner.clone()),
            ("Age", output::format_age(self.create_time)),
            ("Command", shortened.unwrap_or(command)),
        ]
    }

    fn details(&self) -> Fields {
        let more = [
            ("Command", format_command(self)),
            ("Container", self.container.clone()),
            ("Id", self.id.clone()),
            ("VMs", self.nodes.join(", ")),
            ("Indexes", self.array.as_ref().map(|array| array.indexes.clone()).unwrap_or_default()),
            ("Task of", self.task_of.clone()),
            ("After", self.after.iter().map(describe_dependency).collect::<Vec<_>>().join(", ")),
            ("Retries", if self.retries == 0 { String::new() } else { self.retries.to_string() }),
            ("Tags", self.tags.join(", ")),
            ("Allowed users", self.allowed_users.join(", ")),
            ("Reason", self.reason.clone()),
            ("Starts by", output::format_estimate(&self.start_estimate)),
            ("Ended", output::format_time(self.end_time)),
            ("Kept until", output::format_time(self.expire_time)),
            ("Warning", self.warnings.join("; ")),
        ];
        // The full command replaces the row's shortened command.
        self.row().into_iter().filter(|(label, _)| *label != "Command").chain(more).collect()
    }
}
