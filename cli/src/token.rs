use clap::Subcommand;
use gpucloud_api::v1::api_token::Kind;
use gpucloud_api::v1::token_service_client::TokenServiceClient;
use gpucloud_api::v1::{ApiToken, CreateTokenRequest, ListTokensRequest, RevokeTokenRequest};
use gpucloud_client::{call, list};
use gpucloud_common::text::printable;
use gpucloud_common::units::parse_duration;
use gpucloud_common::{Invalid, invalid};

use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// Print a new token, which is all that `gcloudctl login` needs
    Create {
        /// Whose it is [default: yours]
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
        /// How long it works, or never for no end [default: 90d]
        #[arg(long, value_name = "DURATION", value_parser = parse_ttl)]
        ttl: Option<u32>,
        /// What it is for
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
        /// For Prometheus: it reads /metrics, and nothing else
        #[arg(long)]
        metrics_only: bool,
    },
    /// List your tokens, and as an admin those of the tenant's users
    #[command(visible_alias = "ls")]
    List,
    /// Make a token stop working, at once
    #[command(visible_aliases = ["rm", "delete"])]
    Revoke { id: String },
}

fn parse_ttl(text: &str) -> std::result::Result<u32, Invalid> {
    if text.trim().eq_ignore_ascii_case("never") {
        return Ok(0);
    }
    let seconds = parse_duration(text)?.as_secs() as u32;
    (seconds > 0).then_some(seconds).ok_or_else(|| invalid!("give at least 1s, or never"))
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create { user, ttl, note, metrics_only } => {
            let (user, note) = (user.unwrap_or_default(), note.unwrap_or_default());
            let request = CreateTokenRequest { user, ttl_s: ttl, note, metrics_only };
            let token = call!(client, TokenServiceClient.create_token, request).await?;
            token.warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
            output.json_or(&token, || output::write(format!("{}\n", token.token).as_bytes()))
        }
        Command::List => {
            let tokens = list!(client, TokenServiceClient.list_tokens, ListTokensRequest, tokens).await?;
            output.list(&tokens, "There is no token. Make one: gcloudctl token create --user NAME")
        }
        Command::Revoke { id } => {
            output.confirm("revoke that token")?;
            let revoked = call!(client, TokenServiceClient.revoke_token, RevokeTokenRequest { token: id }).await?;
            output.json_or(&revoked, || Ok(()))
        }
    }
}

impl Show for ApiToken {
    fn row(&self) -> Fields {
        vec![
            ("Id", format!("{}{}", self.id, if self.current { " (in use)" } else { "" })),
            ("User", self.user.clone()),
            ("Age", output::age(self.create_time)),
            ("Expires", if self.expire_time.is_some() { output::time(self.expire_time) } else { "never".into() }),
            ("Note", format!("{}{}", if self.kind() == Kind::Metrics { "(metrics only) " } else { "" }, self.note)),
        ]
    }
}
