//! The tables for jobs.

use gpucloud_api::v1::Job;

use crate::output::{self, Fields, Show};

const MAX_COMMAND_CHARS: usize = 50;

fn format_command(job: &Job) -> String {
    let quote = |word: &String| {
        if word.is_empty() || word.contains(char::is_whitespace) { format!("{word:?}") } else { word.clone() }
    };
    job.command.iter().map(quote).collect::<Vec<_>>().join(" ")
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
            ("Nodes", self.nodes.len().to_string()),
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
            ("Reason", self.reason.clone()),
            ("Ended", output::format_time(self.end_time)),
            ("Kept until", output::format_time(self.expire_time)),
            ("Warning", self.warnings.join("; ")),
        ];
        // The full command replaces the row's shortened command.
        self.row().into_iter().filter(|(label, _)| *label != "Command").chain(more).collect()
    }
}
