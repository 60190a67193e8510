//! `gcloudctl console`, which opens the web console with a link that signs the user in.

use std::process::{Command, Stdio};

use gpucloud_api::SIGN_IN_LINK_PATH;
use gpucloud_api::v1::CreateSessionRequest;
use gpucloud_api::v1::token_service_client::TokenServiceClient;
use gpucloud_client::{Client, Context, Purpose, call, is_loopback};
use serde_json::json;

use crate::error::Result;
use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// Only print the sign-in link, which works once within five minutes; do not open a browser
    #[arg(long)]
    print_url: bool,
}

/// Returns the console's origin. Plain HTTP on loopback is preferred, because the browser then needs no certificate.
async fn find_origin(Session { client, context, .. }: &Session) -> Result<String> {
    let endpoint = client.channel().await?.endpoint().to_owned();
    if is_loopback(&endpoint) {
        return Ok(format!("http://{endpoint}"));
    }
    let local = format!("127.0.0.1:{}", endpoint.rsplit(':').next().unwrap_or_default());
    let probe = Client::new(&Context { endpoint: Some(local.clone()), ..context.clone() })?;
    let is_local = context.endpoint.is_none() && probe.dialer.connect(Purpose::Calls).await.is_ok();
    Ok(if is_local { format!("http://{local}") } else { format!("https://{endpoint}") })
}

pub async fn run(Args { print_url }: Args, session: &Session) -> Result {
    let link = call!(session.client, TokenServiceClient.create_session, CreateSessionRequest { as_link: true }).await?;
    let tenant = session.context.tenant.as_ref().map(|name| format!("&tenant={}", name.trim())).unwrap_or_default();
    let url = format!("{}{SIGN_IN_LINK_PATH}?code={}{tenant}", find_origin(session).await?, link.token);
    session.output.print_json_or(&json!({"url": url}), || output::write(format!("{url}\n").as_bytes()))?;
    if print_url {
        return Ok(());
    }
    let default_browser = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let browser = gpucloud_client::read_env_var("BROWSER").unwrap_or(default_browser.to_owned());
    if Command::new(&browser).arg(&url).stdin(Stdio::null()).stdout(Stdio::null()).spawn().is_err() {
        eprintln!(
            "Cannot run {browser}, so open the link in a browser yourself. The link works once, within five minutes."
        );
    }
    Ok(())
}
