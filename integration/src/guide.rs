//! Types the commands of a page in docs/guides into shells, one for each machine.
//!
//! `# On NAME:` changes the machine, and `# exits with N` ends a command that must fail. `TOKEN` is the last one printed.
//! A `--service` runs as that machine's daemon in the foreground, and `sudo` gives the operator's config.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::io::Write;
use std::process::{ChildStdin, Stdio};

use crate::{Background, Cluster, eventually, program};

const SUDO: &str = r#"sudo() { GCLOUDCTL_CONFIG=$TOP/data/admin.toml "$@"; }"#;
const DONE: &str = "exit-code-of-the-step:";

#[derive(Clone)]
struct Step {
    machine: String,
    command: String,
}

struct Shell {
    keys: ChildStdin,
    screen: Box<dyn Iterator<Item = String>>,
    _process: Background,
}

pub struct Guide {
    steps: VecDeque<Step>,
    shells: BTreeMap<String, Shell>,
    token: String,
    pub cluster: Cluster,
}

fn steps(page: &str) -> VecDeque<Step> {
    let mut lines = page.split("```").filter_map(|block| block.strip_prefix("sh\n")).flat_map(str::lines);
    let (mut steps, mut machine) = (VecDeque::new(), "laptop");
    while let Some(line) = lines.next() {
        if let Some(name) = line.strip_prefix("# On ") {
            machine = name.trim_end_matches(':');
            continue;
        }
        let mut command = line.to_owned();
        if let Some((_, end)) = [("; do", "done"), ("<<'END'", "END")].iter().find(|(start, _)| line.ends_with(start)) {
            command.extend(lines.by_ref().take_while(|line| line != end).chain([*end]).flat_map(|line| ["\n", line]));
        }
        steps.push_back(Step { machine: machine.to_owned(), command });
    }
    steps
}

impl Guide {
    /// `swaps` replace texts that the page must have, such as real GPUs. Each machine is at NAME.example.
    pub fn open(mut cluster: Cluster, name: &str, swaps: &[(&str, &str)]) -> Self {
        let mut page = fs::read_to_string(format!("{}/../docs/guides/{name}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
        for (old, new) in swaps {
            assert!(page.contains(old), "the guide lacks {old:?}");
            page = page.replace(old, new);
        }
        let steps = steps(&page);
        let names = steps.iter().map(|step| format!("{} {}.example\n", cluster.address(&step.machine), step.machine));
        let names: String = ["127.0.0.1 localhost\n".to_owned()].into_iter().chain(names).collect();
        cluster.write("etc-hosts", names);
        cluster.sh("mount --bind etc-hosts /etc/hosts");
        Self { steps, shells: BTreeMap::new(), token: String::new(), cluster }
    }

    pub fn with_token(self, token: String) -> Self {
        Self { token, ..self }
    }

    /// Its home is `home/MACHINE`.
    fn shell(&mut self, machine: &str) -> &mut Shell {
        let cluster = &mut self.cluster;
        self.shells.entry(machine.to_owned()).or_insert_with(|| {
            let home = cluster.path("home").join(machine);
            fs::create_dir_all(&home).unwrap();
            let mut bash = cluster.program_on(machine, "bash".as_ref());
            let ours = program("gcloudctl").with_file_name("");
            let path =
                format!("{}:{}:{}", cluster.path("bin").display(), ours.display(), std::env::var("PATH").unwrap());
            bash.env("TOP", cluster.home()).env("HOME", &home).env("PATH", path).env("CHECKPOINT_DISABLE", "1");
            let (mut process, screen) = Background::reading(bash.current_dir(home).stdin(Stdio::piped()));
            let mut keys = process.0.stdin.take().unwrap();
            writeln!(keys, "exec 2>&1; {SUDO}").unwrap();
            Shell { keys, screen: Box::new(screen), _process: process }
        })
    }

    /// Returns whether it ended as the page says, and all that it printed.
    fn run(&mut self, Step { machine, command }: &Step) -> (bool, String) {
        println!("{machine}$ {command}");
        let (command, code) = command.split_once(" # exits with ").unwrap_or((command, "0"));
        let command =
            command.replace(" TOKEN", &format!(" {}", self.token)).replace("=TOKEN", &format!("={}", self.token));
        if let Some(arguments) = command.strip_prefix("sudo gpucloudd ").filter(|it| it.contains(" --service")) {
            self.cluster.start(machine, &arguments.replace(" --service", ""));
            return (true, String::new());
        }
        // Only a further shell may read what is typed after it.
        let typed = if command.ends_with(" bash") { command } else { format!("{{ {command}\n}} </dev/null") };
        let (shell, mut shown) = (self.shell(machine), String::new());
        writeln!(shell.keys, "{typed}\necho {DONE}$?").ok();
        let is_as_said = loop {
            let line = shell.screen.next().unwrap_or_else(|| panic!("the shell has ended:\n{shown}"));
            match line.split_once(DONE) {
                Some((_, found)) => break found == code,
                None => shown += &format!("{line}\n"),
            }
        };
        println!("{}", shown.trim_end());
        if let Some(token) = shown.lines().find(|line| line.starts_with("gpc") && !line.contains(' ')) {
            self.token = token.to_owned();
        }
        (is_as_said, shown)
    }

    /// Runs the steps before the next one that has this text, and takes that one out.
    #[track_caller]
    fn advance_to(&mut self, text: &str) -> Step {
        loop {
            let step = self.steps.pop_front().unwrap_or_else(|| panic!("no further step has {text:?}"));
            if step.command.contains(text) {
                return step;
            }
            assert!(self.run(&step).0, "{} did not end as the guide says", step.command);
        }
    }

    /// Goes on through the next step that has this text, and returns what that printed.
    #[track_caller]
    pub fn through(&mut self, text: &str) -> String {
        let step = self.advance_to(text);
        let (is_as_said, shown) = self.run(&step);
        assert!(is_as_said, "{} did not end as the guide says", step.command);
        shown
    }

    /// Likewise, but repeats that step as a reader would, until it shows what is wanted.
    #[track_caller]
    pub fn repeat(&mut self, text: &str, is_wanted: impl Fn(&str) -> bool) {
        let step = self.advance_to(text);
        eventually(&format!("{text} shows what is wanted"), || {
            let (is_as_said, shown) = self.run(&step);
            is_as_said && is_wanted(&shown)
        });
    }

    /// Asserts that no step is left.
    #[track_caller]
    pub fn close(self) {
        assert_eq!(self.steps.front().map(|step| &step.command), None);
    }
}
