//! The scrub VM and MIG, with a stand-in for the vendor's driver. The card claims 17 MiB, one more than its BAR has.

use gpucloud_integration::{Rig, eventually};
use serde_json::json;

use super::SMALL;
use crate::passthrough::FIRST_WORD;

#[test]
fn a_scrub_vm_clears_a_card_whose_bar_is_too_small() {
    let rig = Rig::with_image(&Rig::cards(1), "stand-in");
    rig.sh("sed -i \"s/rigcard/a100-rig/; s/vram_mib = 16/vram_mib = 17, generation = 'Rig'/\" cloud.toml").ok();
    rig.up("--gpus all");
    let vm = rig.json(&format!("vm create tenant --gpu a100-rig --mig 3g.20gb,1g.5gb {SMALL}"));
    assert_eq!(json!([vm["image"], vm["warnings"]]), json!(["stand-in", []]));
    let facts = format!(
        "cat /run/nvidia-smi.log; grep -c /dev/nvidia0 /run/cdi/nvidia.yaml; {FIRST_WORD} 0xC0FFEE42; {FIRST_WORD}"
    );
    assert_eq!(rig.ssh("tenant", &facts), "-mig 1\nmig -cgi 3g.20gb,1g.5gb -C\n3\n0xC0FFEE42");

    rig.ctl("vm stop tenant --force --no-wait").ok();
    eventually("a scrub VM runs", || rig.sh("test -S data/host/scrubs/*/console.sock").succeeded());
    assert_eq!(
        json!([rig.json("gpu get 01:00.0")["state"], rig.json("vm get tenant")["state"]]),
        json!(["SCRUBBING", "STOPPING"])
    );
    // The next daemon ends that one, and begins again.
    rig.up("");
    let gpu = rig.await_gpu("01:00.0", "FREE");
    let reason = "a scrub VM overwrote and read back 16M of 17M; its driver keeps the rest";
    assert_eq!(json!([gpu["cleaned"], gpu["reason"]]), json!(["SCRUBBED", reason]));
    assert_eq!(rig.sh("ls data/host/scrubs; pgrep -c qemu || true").ok(), "0");
    rig.ctl("gpu reclaim 01:00.0").ok();
    assert_eq!(rig.sh(FIRST_WORD).ok(), "0x00000000");
}
