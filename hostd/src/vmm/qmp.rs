//! A client for QEMU's machine protocol, QMP. It is written here because the back end needs only a few commands.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::sandbox::Sandbox;

pub const SOCKET: &str = "qmp.sock";
const MAX_REPLY_BYTES: u64 = 1 << 20;

/// Runs one command and returns its result. Each call connects anew, so that there is no session to lose.
///
/// There is no timeout: QEMU answers only once it has built the VM, which may take minutes while memory is pinned.
pub async fn execute(sandbox: &Sandbox, command: &str, arguments: Value) -> Result<Value> {
    let exchange = async {
        let mut stream = sandbox.wait_for_socket(SOCKET).await;
        let request = json!({"execute": command, "arguments": arguments, "id": command});
        stream.write_all(format!("{}\n{request}\n", json!({"execute": "qmp_capabilities"})).as_bytes()).await?;
        let mut lines = BufReader::new(stream.take(MAX_REPLY_BYTES)).lines();
        // Skip the greeting, the reply to `qmp_capabilities`, and any events.
        while let Some(line) = lines.next_line().await? {
            let reply: Value = serde_json::from_str(&line)?;
            if reply["id"] == command {
                return result_of(reply);
            }
        }
        bail!("QEMU closed the connection")
    };
    exchange.await.with_context(|| format!("QEMU did not carry out {command}"))
}

/// Returns what a reply says that the command has returned, or the reply's error.
pub fn result_of(mut reply: Value) -> Result<Value> {
    reply.get_mut("return").map(Value::take).with_context(|| reply["error"]["desc"].to_string())
}
