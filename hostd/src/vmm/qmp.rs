//! One command over QEMU's machine protocol.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::sandbox::Sandbox;

pub const SOCKET: &str = "qmp.sock";
const MAX_REPLY_BYTES: u64 = 1 << 20;

/// Connects anew each time, so that there is no session to lose. QEMU answers only once it has made the machine,
/// which may take minutes as memory is pinned.
pub async fn execute(sandbox: &Sandbox, command: &str, arguments: Value) -> Result<Value> {
    let exchange = async {
        let mut stream = sandbox.wait_for_socket(SOCKET).await;
        let request = json!({"execute": command, "arguments": arguments, "id": command});
        stream.write_all(format!("{}\n{request}\n", json!({"execute": "qmp_capabilities"})).as_bytes()).await?;
        let mut lines = BufReader::new(stream.take(MAX_REPLY_BYTES)).lines();
        // Skips the greeting, the first reply and any events.
        while let Some(line) = lines.next_line().await? {
            let mut reply: Value = serde_json::from_str(&line)?;
            if reply["id"] == command {
                return reply.get_mut("return").map(Value::take).with_context(|| reply["error"]["desc"].to_string());
            }
        }
        bail!("it closed the connection")
    };
    exchange.await.with_context(|| format!("QEMU did not carry out {command}"))
}
