//! `gcloudctl console`.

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
    /// Print the link, which works once within five minutes, and open no browser
    #[arg(long)]
    print_url: bool,
}

/// On loopback if this cloud answers there, since that needs no certificate.
async fn origin(Session { client, context, .. }: &Session) -> Result<String> {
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
    let url = format!("{}{SIGN_IN_LINK_PATH}?code={}{tenant}", origin(session).await?, link.token);
    session.output.json_or(&json!({"url": url}), || output::write(format!("{url}\n").as_bytes()))?;
    if print_url {
        return Ok(());
    }
    let usual = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let browser = gpucloud_client::variable("BROWSER").unwrap_or(usual.to_owned());
    if Command::new(&browser).arg(&url).stdin(Stdio::null()).stdout(Stdio::null()).spawn().is_err() {
        eprintln!("There is no {browser} to open it with. The link works once, within five minutes.");
    }
    Ok(())
}
