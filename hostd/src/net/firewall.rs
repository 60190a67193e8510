//! Lets tenants' packets through a firewall that another program has set up on the host.
//!
//! Every nftables table must accept a packet, so our tables cannot overrule the DROP policy that Docker and ufw set
//! through iptables. The host therefore appends its own rules to such a chain, where they come after all of the
//! operator's rules.

use anyhow::Result;
use serde_json::Value;

use super::tools::{run_tool, tool_command};

async fn iptables(arguments: &str) -> Result<String> {
    let arguments: Vec<_> = ["-w"].into_iter().chain(arguments.split_whitespace()).collect();
    run_tool("iptables", &arguments, None, "").await
}

/// A snapshot of the host's firewall.
#[derive(Default)]
pub struct Firewall {
    /// The iptables rules, as `iptables -S` prints them.
    lines: Vec<String>,
    /// The nftables chains, as `nft -j` prints them.
    chains: Vec<Value>,
}

impl Firewall {
    pub async fn read() -> Result<Self> {
        let listed = run_tool("nft", &["-j", "list", "chains"], None, "").await?;
        let mut listed: Value = serde_json::from_str(&listed)?;
        let chains = listed["nftables"].as_array_mut().into_iter().flatten().map(|item| item["chain"].take()).collect();
        // iptables fails where the kernel lacks its back end, and then it has no rules either.
        let rules =
            if tool_command("iptables").is_ok() { iptables("-S").await.unwrap_or_default() } else { String::new() };
        Ok(Self { lines: rules.lines().map(String::from).collect(), chains })
    }

    pub fn has_table(&self, name: &str) -> bool {
        self.chains.iter().any(|chain| chain["table"] == name)
    }

    /// Makes the iptables rules that are tagged with `name` equal to `wanted`. Only chains whose policy is DROP get
    /// rules.
    ///
    /// Each wanted rule is a chain and a match. The match's options must be in the order in which iptables prints them.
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

    /// Names a native nftables chain that drops forwarded packets by default. Only that chain's owner can know whether
    /// it lets tenants' packets through.
    pub fn find_foreign_drop_chain(&self) -> Option<String> {
        let is_foreign = |chain: &&Value| chain["family"] != "ip6" && chain["name"] != "FORWARD";
        let chain = self
            .chains
            .iter()
            .filter(is_foreign)
            .find(|chain| chain["hook"] == "forward" && chain["policy"] == "drop")?;
        Some(["family", "table", "name"].map(|key| chain[key].as_str().unwrap_or_default()).join(" "))
    }
}
