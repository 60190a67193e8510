//! Gets past another program's firewall on the host.
//!
//! A packet must be accepted by every table, so ours cannot overrule the DROP policy that Docker and ufw set through
//! iptables. Rules with our name go at the end of such a chain, where they come after all of the operator's.

use anyhow::Result;
use serde_json::Value;

use super::tools::{run_tool, tool_command};

async fn iptables(arguments: &str) -> Result<String> {
    let arguments: Vec<_> = ["-w"].into_iter().chain(arguments.split_whitespace()).collect();
    run_tool("iptables", &arguments, None, "").await
}

/// What the host's firewall was at one moment.
#[derive(Default)]
pub struct Firewall {
    /// As `iptables -S` prints them.
    lines: Vec<String>,
    chains: Vec<Value>,
}

impl Firewall {
    pub async fn read() -> Result<Self> {
        let listed = run_tool("nft", &["-j", "list", "chains"], None, "").await?;
        let mut listed: Value = serde_json::from_str(&listed)?;
        let chains = listed["nftables"].as_array_mut().into_iter().flatten().map(|item| item["chain"].take()).collect();
        // It fails where the kernel lacks its back end, and then it has no rules either.
        let rules =
            if tool_command("iptables").is_ok() { iptables("-S").await.unwrap_or_default() } else { String::new() };
        Ok(Self { lines: rules.lines().map(String::from).collect(), chains })
    }

    pub fn has_table(&self, name: &str) -> bool {
        self.chains.iter().any(|chain| chain["table"] == name)
    }

    /// Makes the rules that carry `name` equal to those of `wanted` whose chains drop. Each is a chain and a match, in
    /// the order in which iptables prints its options.
    pub async fn ensure_accept_rules(&self, name: &str, wanted: &[(&str, String)]) -> Result<()> {
        let signature = format!("-m comment --comment {name} -j ACCEPT");
        let drops = |chain: &str| self.lines.contains(&format!("-P {chain} DROP"));
        let wanted = wanted.iter().filter(|(chain, _)| drops(chain));
        let wanted: Vec<_> = wanted.map(|(chain, matches)| format!("-A {chain} {matches} {signature}")).collect();
        for stale in self.lines.iter().filter(|line| line.ends_with(&signature) && !wanted.contains(line)) {
            iptables(&stale.replacen("-A", "-D", 1)).await?;
        }
        for missing in wanted.iter().filter(|rule| !self.lines.contains(rule)) {
            iptables(missing).await?;
        }
        Ok(())
    }

    /// A chain of nftables itself that drops forwarded packets by default. Only its owner can know whether it lets ours by.
    pub fn find_foreign_drop_chain(&self) -> Option<String> {
        let is_foreign = |chain: &&Value| chain["family"] != "ip6" && chain["name"] != "FORWARD";
        let chain =
            self.chains.iter().filter(is_foreign).find(|it| it["hook"] == "forward" && it["policy"] == "drop")?;
        Some(["family", "table", "name"].map(|key| chain[key].as_str().unwrap_or_default()).join(" "))
    }
}
