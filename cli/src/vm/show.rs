use gpucloud_api::v1::{Port, Vm};
use gpucloud_common::money::decimal;
use gpucloud_common::units::format_mib;

use crate::output::{self, Fields, Show};
use crate::{gpu, limits, market};

fn held(vm: &Vm) -> String {
    gpu::summary(vm.gpus.iter().map(|gpu| (gpu.model.as_str(), gpu.kind())))
}

impl Show for Vm {
    fn row(&self) -> Fields {
        vec![
            ("Name", self.name.clone()),
            (
                "State",
                format!("{}{}", self.state().as_str_name(), if self.warnings.is_empty() { "" } else { " (warning)" }),
            ),
            ("GPUs", held(self)),
            ("Spot", if self.spot { "yes" } else { "no" }.to_owned()),
            ("vCPUs", self.vcpus.to_string()),
            ("Memory", format_mib(self.memory_mib)),
            ("Disk", format_mib(self.disk_mib)),
            ("Host", self.host.clone()),
            ("Owner", self.owner.clone()),
            ("Age", output::age(self.create_time)),
        ]
    }

    fn details(&self) -> Fields {
        let on_preempt = if self.spot { self.on_preempt().as_str_name().to_lowercase() } else { String::new() };
        let more = vec![
            ("Id", self.id.clone()),
            ("GPU request", self.gpu_request.clone().unwrap_or_default().to_string()),
            ("Pool", self.pool.clone()),
            ("Price", market::hourly(&self.terms)),
            ("Terms", market::rates(&self.terms)),
            ("Max price", self.max_price_micros.map(decimal).unwrap_or_default()),
            ("Rental ends", output::time(self.terms.as_ref().and_then(|terms| terms.end_time))),
            ("Disk is deleted", output::time(self.delete_time)),
            ("On preempt", on_preempt),
            ("Notice ends", output::time(self.preempt_time)),
            ("Image", self.image.clone()),
            ("Image digest", self.image_digest.clone()),
            ("MIG", self.mig.join(", ")),
            ("Job", self.job.clone()),
            ("Cluster", self.cluster.clone()),
            ("Address", self.ip_address.clone()),
            ("LAN address", self.lan_address.clone()),
            ("Limits", limits::describe(self.limits)),
            ("Labels", self.labels.join(", ")),
            ("Priority", if self.priority == 0 { String::new() } else { self.priority.to_string() }),
            ("Is stopped after", limits::describe_timeouts(self.timeouts)),
            ("Ends", output::time(self.end_time)),
            ("Reason", self.reason.clone()),
            ("Last move", self.move_error.clone()),
            ("Warning", self.warnings.join("; ")),
        ];
        let published = |port: &Port| {
            let from =
                if port.sources.is_empty() { String::new() } else { format!(", from {}", port.sources.join(", ")) };
            let address = if self.host_address.is_empty() { "localhost" } else { &self.host_address };
            ("Published", format!("{}/{} at {address}:{}{from}", port.port, port.protocol_name(), port.host_port))
        };
        let volumes = self.volumes.iter().map(|it| ("Volume", format!("{}:{}", it.volume, it.path)));
        let mode = |read_only| if read_only { ":ro" } else { "" };
        let shares = self.shares.iter().map(|it| ("Share", format!("{}:{}{}", it.share, it.path, mode(it.read_only))));
        [self.row(), more, self.ports.iter().map(published).chain(volumes).chain(shares).collect()].concat()
    }
}
