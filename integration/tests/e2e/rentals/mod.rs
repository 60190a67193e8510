//! Pools, offers and the books, through the command line.

mod books;
mod consent;
mod offers;
mod pools;
mod real;
mod restores;

use std::ops::{Deref, DerefMut};

use gpucloud_integration::{Cluster, Run, run};
use serde_json::Value;

const HEADER: &str = "name,gpu_model,gpus,vcpus,memory_mib";

/// A cloud in which `lab` has the public pool `night`, and `ann` and `bob` have 100 of credit each.
struct Market {
    cluster: Cluster,
    /// Of an admin of each of [`Market::TENANTS`].
    tokens: [String; 3],
}

impl Deref for Market {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for Market {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

impl Market {
    const TENANTS: [&str; 3] = ["lab", "ann", "bob"];

    fn within(cluster: Cluster) -> Self {
        let tokens = Self::TENANTS.map(|tenant| {
            cluster.ctl(&format!("tenant create {tenant}")).ok();
            cluster.add_user(&format!("{tenant}-admin"), tenant, "admin")
        });
        let market = Self { cluster, tokens };
        market.by("lab", "pool create night --public").ok();
        for renter in ["ann", "bob"] {
            market.ctl(&format!("credit add 100 --tenant {renter} --key first")).ok();
        }
        market
    }

    /// With the operator's host `own`, and in `night` the host `rig`, which has two A6000s.
    fn simulated(flags: &str) -> Self {
        let mut cluster = Cluster::on_loopback();
        cluster.write("own.csv", format!("{HEADER}\nown,t4,2,16,65536"));
        cluster.start("c1", &format!("up --simulate own.csv --allow-test-offers {flags}"));
        Self::within(cluster).with_rig()
    }

    fn with_rig(mut self) -> Self {
        self.add_hosts("rig", &format!("{HEADER}\nrig,a6000,2,16,65536"));
        self
    }

    fn add_hosts(&mut self, machine: &str, csv: &str) {
        self.write(&format!("{machine}.csv"), csv);
        let token = self.by("lab", "join-token create --role host --pool night").ok();
        self.start(machine, &format!("host --simulate {machine}.csv --join {token}"));
    }

    /// An argument in single quotes may have spaces.
    fn by(&self, tenant: &str, arguments: &str) -> Run {
        let token = &self.tokens[Self::TENANTS.iter().position(|name| *name == tenant).unwrap()];
        let mut command = self.gcloudctl_as(token, "");
        for (position, part) in arguments.split('\'').enumerate() {
            command.args(if position % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
        }
        run(&mut command)
    }

    #[track_caller]
    fn get(&self, tenant: &str, arguments: &str) -> Value {
        self.by(tenant, &format!("{arguments} -o json")).json()
    }

    /// Of the A6000s in `night`. Returns its id.
    #[track_caller]
    fn offer(&self, terms: &str) -> String {
        text(&self.get("lab", &format!("offer create --pool night --gpu a6000 {terms}"))["id"])
    }
}

#[track_caller]
fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text")).to_owned()
}

/// JSON has 64-bit numbers as text.
#[track_caller]
fn number(value: &Value) -> i64 {
    value.as_i64().unwrap_or_else(|| text(value).parse().unwrap())
}
