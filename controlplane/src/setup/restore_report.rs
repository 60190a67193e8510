//! What a restore brings back, for the operator to check against what has happened since.

use gpucloud_common::money::format_money;
use gpucloud_state::{CLOUD, Object, State};
use jiff::Timestamp;

pub fn restore_report(state: &State) -> String {
    let as_of = Timestamp::from_millisecond(state.clock().wall_ms).ok().filter(|_| state.clock().wall_ms != 0);
    let as_of = as_of.map(|time| format!(", as of {time:.0}")).unwrap_or_default();
    let names = |mut names: Vec<&str>| {
        names.sort();
        if names.is_empty() { "none".to_owned() } else { names.join(", ") }
    };
    let mut lines = vec![
        format!("This is what comes back{as_of}."),
        format!(
            "Operators: {}",
            names(state.access.users.all().filter(|user| user.operator).map(Object::name).collect())
        ),
        format!("Hosts: {}", names(state.fleet.hosts.in_scope(CLOUD, "").map(Object::name).collect())),
    ];
    for tenant in state.access.tenants.in_scope(CLOUD, "") {
        let account = state.account(&tenant.id);
        let [credit, earnings] =
            [account.credit_micros, account.earnings_micros].map(|sum| format_money(sum, state.currency()));
        let payments = account.payments;
        lines.push(format!(
            "Tenant {}: credit {credit}, unpaid earnings {earnings}, payments so far: {payments}",
            tenant.name
        ));
        for user in state.access.users.members(&tenant.id, "") {
            let role = user.role_in(&tenant.id).unwrap_or_default().as_str_name().to_lowercase();
            lines.push(format!("  {}: {role}, SSH keys: {}", user.name, state.keys_of(&user.id, &tenant.id).count()));
        }
    }
    lines.join("\n")
}
