//! `gcloudctl token`, which manages the API tokens that sign users in.

use clap::Subcommand;
use gpucloud_api::v1::api_token::Kind;
use gpucloud_api::v1::token_service_client::TokenServiceClient;
use gpucloud_api::v1::{ApiToken, CreateTokenRequest, ListTokensRequest, RevokeTokenRequest};
use gpucloud_client::{call, list};
use gpucloud_common::units::parse_duration;
use gpucloud_common::{Invalid, invalid};

use crate::error::Result;
use crate::output::{self, Fields, Show};
use crate::session::Session;

#[derive(Subcommand)]
pub enum Command {
    /// Create and print a token, which is all that `gcloudctl login` needs
    Create {
        /// The user that the token signs in [default: you]
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
        /// How long the token works, or `never` for no expiry [default: 90d]
        #[arg(long, value_name = "DURATION", value_parser = parse_ttl)]
        ttl: Option<u32>,
        /// A note that says what the token is for
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
        /// Let the token read /metrics and nothing else, for Prometheus
        #[arg(long)]
        metrics_only: bool,
    },
    /// List your tokens; an admin also sees those of the tenant's users
    #[command(visible_alias = "ls")]
    List,
    /// Make a token stop working immediately
    #[command(visible_aliases = ["rm", "delete"])]
    Revoke {
        /// The token's id, from `gcloudctl token list`
        id: String,
    },
}

/// Parses --ttl into seconds. The API takes 0 for a token that never expires.
fn parse_ttl(text: &str) -> std::result::Result<u32, Invalid> {
    if text.trim().eq_ignore_ascii_case("never") {
        return Ok(0);
    }
    match parse_duration(text)?.as_secs() as u32 {
        0 => Err(invalid!("give at least 1s, or never")),
        seconds => Ok(seconds),
    }
}

pub async fn run(command: Command, Session { client, output, .. }: &Session) -> Result {
    match command {
        Command::Create { user, ttl, note, metrics_only } => {
            let user = user.unwrap_or_default();
            let note = note.unwrap_or_default();
            let request = CreateTokenRequest { user, ttl_s: ttl, note, metrics_only };
            let token = call!(client, TokenServiceClient.create_token, request).await?;
            output::print_warnings(&token.warnings);
            output.print_json_or(&token, || output::write(format!("{}\n", token.token).as_bytes()))
        }
        Command::List => {
            let tokens = list!(client, TokenServiceClient.list_tokens, ListTokensRequest, tokens).await?;
            output.print_list(&tokens, "There is no token. Make one: gcloudctl token create --user NAME")
        }
        Command::Revoke { id } => {
            // The prompt does not repeat the argument, which could be a whole token.
            output.confirm("revoke that token")?;
            let revoked = call!(client, TokenServiceClient.revoke_token, RevokeTokenRequest { token: id }).await?;
            output.print_if_json(&revoked)
        }
    }
}

impl Show for ApiToken {
    fn row(&self) -> Fields {
        vec![
            ("Id", format!("{}{}", self.id, if self.current { " (in use)" } else { "" })),
            ("User", self.user.clone()),
            ("Age", output::format_age(self.create_time)),
            (
                "Expires",
                if self.expire_time.is_some() { output::format_time(self.expire_time) } else { "never".into() },
            ),
            ("Note", format!("{}{}", if self.kind() == Kind::Metrics { "(metrics only) " } else { "" }, self.note)),
        ]
    }
}
